"""Between a GGUF tensor's bytes and the panels of a `Matrix`, without loss."""

import functools
import itertools
from collections.abc import Iterator

import gguf
import jax.numpy as jnp
import numpy as np

from jssm.formats.gguf.tensor_types import TENSOR_TYPES
from jssm.formats.gguf.transcoding import TRANSCODINGS
from jssm.kernels.layouts import LAYOUTS, PANEL, WIDENED, Layout

FLOATS: dict[str, np.dtype] = {
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(jnp.bfloat16),
}

HELD_AS = {"F8_E4M3": "BF16"}
"""Float types that an accelerator and a saved file hold in a wider one, which has each of their values."""

PANEL_FLOATS = FLOATS | {"F8_E4M3": np.dtype(jnp.float8_e4m3fn)}

READABLE = FLOATS.keys() | HELD_AS.keys() | LAYOUTS.keys() - {WIDENED} | TRANSCODINGS.keys()

_F8_E4M3_VALUES = np.arange(256, dtype=np.uint8).view(jnp.float8_e4m3fn).astype(np.float32)


def layout_of(tensor_type: str) -> str | None:
    if tensor_type in PANEL_FLOATS:
        return None
    return TRANSCODINGS[tensor_type].layout_name if tensor_type in TRANSCODINGS else tensor_type


def fitting_type(name: str, tensor_type: str, columns: int) -> str:
    """Give the type itself if rows are whole blocks of it; else F16.

    Routers stay F32. All as in llama.cpp.
    """
    if name.endswith("ffn_gate_inp.weight"):
        return "F32"
    return "F16" if columns % TENSOR_TYPES[tensor_type].block_weights else tensor_type


def in_layout(tensor_type: str, rows: np.ndarray) -> tuple[str, np.ndarray]:
    """Give the name of the layout that holds a type, and the rows in it."""
    if not (transcode := TRANSCODINGS.get(tensor_type)):
        return tensor_type, rows
    blocks = rows.reshape(-1, TENSOR_TYPES[tensor_type].block_bytes)
    return transcode.layout_name, transcode(blocks).reshape(len(rows), -1)


def row_bytes(tensor_type: str, columns: int) -> int:
    return columns // TENSOR_TYPES[tensor_type].block_weights * TENSOR_TYPES[tensor_type].block_bytes


def pack(tensor_type: str, rows: np.ndarray, panels: np.ndarray) -> None:
    """Fill `panels` from `rows`, the (rows, bytes) of a tensor."""
    tensor_type, rows = in_layout(tensor_type, rows)
    # Rows that lie a multiple of 2 KiB apart evict each other from the cache, so they get a gap between them.
    width, gap = rows.shape[1], 0 if rows.shape[1] % 2048 else 64
    if len(rows) % PANEL or gap:
        rows = np.pad(rows, ((0, -len(rows) % PANEL), (0, gap)))[:, :width]
    for in_rows, in_panels in _matching_words(tensor_type, rows, panels):
        in_panels[...] = in_rows


def unpack(tensor_type: str, panels: np.ndarray, count: int) -> np.ndarray:
    """Give the (rows, bytes) that `pack` was given."""
    rows = np.empty((len(panels) * PANEL, panels[0].nbytes // PANEL), np.uint8)
    for in_rows, in_panels in _matching_words(tensor_type, rows, panels):
        in_rows[...] = in_panels
    return rows[:count]


def dequantize(tensor_type: str, rows: np.ndarray) -> np.ndarray:
    if tensor_type == "F8_E4M3":
        return _F8_E4M3_VALUES[rows]
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[tensor_type])


def quantize(tensor_type: str, floats: np.ndarray) -> np.ndarray:
    """Give the bytes of these weights, rounded to a type."""
    if tensor_type in FLOATS:
        return np.ascontiguousarray(floats, FLOATS[tensor_type]).view(np.uint8)
    return gguf.quantize(np.asarray(floats, np.float32), gguf.GGMLQuantizationType[tensor_type])


def converted(tensor_type: str, rows: np.ndarray, new_type: str) -> np.ndarray:
    """Give the bytes of the same weights in another type."""
    if tensor_type == "F8_E4M3" and new_type in FLOATS and rows.shape[1] % 2 == 0:
        return _pairs_of_f8(new_type).take(rows.view(np.uint16)).view(np.uint8)
    return quantize(new_type, dequantize(tensor_type, rows))


@functools.cache
def _pairs_of_f8(float_type: str) -> np.ndarray:
    """Tabulate every two neighbouring weights, which halves the lookups."""
    pairs = _F8_E4M3_VALUES[np.arange(1 << 16, dtype=np.uint16).view(np.uint8)].astype(FLOATS[float_type])
    return pairs.view(f"u{2 * pairs.itemsize}")


def is_finite(tensor_type: str, data: np.ndarray) -> bool:
    """Say whether a tensor's bytes hold only finite weights. For a block, that is so if its scales are."""
    if tensor_type in FLOATS:
        return bool(np.isfinite(data.view(FLOATS[tensor_type])).all())
    layout = LAYOUTS[tensor_type]
    blocks, floats = data.reshape(-1, layout.size), filter(None, (layout.scale, layout.offset))
    return all(np.isfinite(blocks[:, x.byte : x.byte + x.size].view(f"f{x.size}")).all() for x in floats)


def _matching_words(
    tensor_type: str, rows: np.ndarray, panels: np.ndarray
) -> Iterator[tuple[np.ndarray, ...]]:
    """Views of the same words in both arrangements."""
    size = LAYOUTS[tensor_type].size if tensor_type in LAYOUTS else PANEL_FLOATS[tensor_type].itemsize
    blocks = rows.reshape(len(panels), PANEL, -1, size)
    interleaved = panels.view(np.uint8)
    for start, stop, width in (
        _runs_of_words(LAYOUTS[tensor_type]) if tensor_type in LAYOUTS else [(0, size, size)]
    ):
        in_panels = interleaved[..., PANEL * start : PANEL * stop].view(f"u{width}")
        in_rows = blocks[..., start:stop].view(f"u{width}").transpose(0, 2, 3, 1)
        yield in_rows, in_panels.reshape(in_rows.shape)


def _runs_of_words(layout: Layout) -> list[tuple[int, int, int]]:
    runs = [(width, list(words)) for width, words in itertools.groupby(layout.words, len)]
    return [(words[0].start, words[-1].stop, width) for width, words in runs]
