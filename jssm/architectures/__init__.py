"""One file for each GGUF architecture, whose `build` turns its keys and tensors into a `Model`."""

import dataclasses
import operator
from collections.abc import Callable, Iterable

import jax
from jax.sharding import Mesh

from jssm.architectures import falcon_h1, granite_hybrid, jamba, mamba, mamba2, nemotron_h, plamo2
from jssm.architectures.folders import read_folder
from jssm.errors import ModelError
from jssm.forks import require_own_runtime
from jssm.formats.gguf.adapters import Lora, with_adapters
from jssm.formats.gguf.checkpoint import Checkpoint
from jssm.formats.gguf.origin import Origin
from jssm.formats.gguf.placing import Placement, uses_planes
from jssm.formats.gguf.reader import Header
from jssm.formats.gguf.splits import read_model_header
from jssm.formats.gguf.writer import require_writable
from jssm.formats.meshes import MeshSource, find_mesh
from jssm.formats.sources import Locator, Source
from jssm.kernels.shapes import THREE_PASSES
from jssm.machine import bytes_on_one_device, default_device, require_memory
from jssm.model import Model

BUILDERS: dict[str, Callable[[Checkpoint], Model]] = {
    "mamba": mamba.build,
    "mamba2": mamba2.build,
    "plamo2": plamo2.build,
    "jamba": jamba.build,
    "granitehybrid": granite_hybrid.build,
    "falcon-h1": falcon_h1.build,
    "nemotron_h": nemotron_h.build,
    "nemotron_h_moe": nemotron_h.build,
}

ADVICE = {
    "nemotron_h_omni": "Ollama packed a vision model into this file. Use a GGUF file of the language model "
    "alone, as llama.cpp's convert_hf_to_gguf.py makes it",
}


def with_placeholders(file: Checkpoint) -> Model:
    """Give the model with placeholders for its weights, after every check on the file."""
    if file.architecture not in BUILDERS:
        advice = ADVICE.get(file.architecture, f"jssm runs {', '.join(BUILDERS)}")
        raise ModelError(f"architecture {file.architecture!r} is not supported: {advice}")
    model = BUILDERS[file.architecture](file)
    file.finish()
    return dataclasses.replace(model, origin=Origin.of(model, file))


def read_model(source: Source, locator: Locator | None = None) -> Header:
    """Give the keys and tensors of a GGUF model, or of a Hugging Face checkpoint in GGUF's terms."""
    folder = (locator := locator or Locator()).folder(source)
    return read_folder(folder, with_placeholders) if folder else read_model_header(source, locator)


def open_checkpoint(
    header: Header,
    sliding_window: int | None = None,
    activation_bits: int = 16,
) -> Checkpoint:
    if activation_bits not in (8, 16):
        raise ValueError(f"activation_bits must be 8 or 16, not {activation_bits}")
    if header.metadata.get("general.type", str, "model") == "adapter":
        raise ModelError(f"{header.path} is an adapter: give it as lora, beside the model that it adapts")
    if not header.tensors:
        raise ModelError(
            f"{header.path} holds only a vocabulary, for load_tokenizer: use the model's own file"
        )
    file = Checkpoint(header.metadata, header.tensors, activation_bits)
    if sliding_window is not None:
        file.rewrite({"attention.sliding_window": operator.index(sliding_window)})
    return file


def compute_dtype_for(tensor_types: Iterable[str], precision: str, mesh: Mesh | None) -> str | None:
    """Choose the quickest matmul that keeps the bound on such a file's error, or that the user asked for."""
    if precision != "float32" and uses_planes(mesh):
        return precision
    return None if set(tensor_types) == {"F32"} else THREE_PASSES


def load(
    source: Source,
    lora: Source | Iterable[Lora] = (),
    mesh: MeshSource | None = None,
    *,
    sliding_window: int | None = None,
    logit_scale: float | None = None,
    activation_bits: int = 16,
    matrix_type: str | None = None,
    dense: str | None = None,
    precision: str = "float32",
    abstract: bool = False,
) -> Model:
    """Read a model from a GGUF file, or from a Hugging Face folder with config.json and safetensors.

    On the hub they are `owner/repo:Q4_K_M` or `hf://owner/repo/file.gguf`, and `owner/repo`.
    A split model opens from any of its parts.
    `lora` lists adapters, each a GGUF file or a PEFT folder, alone or in a pair with its scale.
    `mesh` shards the model over devices. It has the axes "data" and "model", or is their sizes, as "2x4".
    `sliding_window` is how many earlier tokens attention sees, 0 meaning all; it overrides the file.
    `logit_scale` divides the logits of a Falcon-H1 or a Granite; it overrides the file too.
    `activation_bits=8` rounds the inputs of large quantized matmuls as coarsely as llama.cpp does, which
    makes prompts and batches faster on a CPU.
    `matrix_type` ("Q8_0", say) rounds the matrices to that type as they are read.
    `dense` expands the matrices to "float32" or "bfloat16", which makes all of them differentiable.
    `precision="bfloat16"` rounds the factors of matmuls on an accelerator, as its matrix units like them.
    `abstract=True` gives only shapes and shardings, and reads no weights; the mesh may be compile-only.
    """
    require_own_runtime()
    for name, value in (("dense", dense or "float32"), ("precision", precision)):
        if value not in ("float32", "bfloat16"):
            raise ValueError(f'{name} must be "float32" or "bfloat16", not {value!r}')
    if matrix_type:
        require_writable(matrix_type)
        if dense:
            raise ValueError("matrix_type and dense each set the type of the matrices: give only one")
    locator, devices = Locator(), None if mesh is None else find_mesh(mesh)
    file = open_checkpoint(read_model(source, locator), sliding_window, activation_bits)
    file.matrix_type = matrix_type
    types = ["F32"] if dense == "float32" else [matrix_type or each.type for each in file.tensors.values()]
    file.compute_dtype = compute_dtype_for(types, precision, devices)
    if logit_scale is not None:
        file.rewrite({"logit_scale": float(logit_scale)})
    model = with_adapters(with_placeholders(file), lora, locator)
    shapes = Placement(devices, dense, abstract=True).fill(model)
    if abstract:
        return shapes
    advice = (
        "use a smaller model or quantization"
        + ", or more devices in the mesh's model axis" * uses_planes(devices)
    )
    try:
        with jax.default_device(devices.local_devices[0] if devices else default_device()):
            require_memory(bytes_on_one_device(shapes), "this model", advice)
    except ValueError as error:
        raise ModelError(str(error)) from None
    return Placement(devices, dense).fill(model)
