"""`plamo2`: Mamba or attention, then a feed-forward layer, each between two norms."""

import dataclasses

from jssm.architectures import parts, published
from jssm.architectures.parts import attention, feed_forward
from jssm.formats.gguf.checkpoint import Checkpoint
from jssm.layers.attention import Attention
from jssm.layers.feed_forward import FeedForward
from jssm.layers.plamo2 import Plamo2Mamba
from jssm.model import Block, Model


def build(file: Checkpoint) -> Model:
    file.require("ssm.group_count", file.key("ssm.group_count", int, 0) == 0, "0 in plamo2")
    width, (window, max_length) = parts.width(file), _window(file)
    if len(counts := set(file.per_layer("attention.head_count")) - {0}) == 1:
        file.rewrite({"attention.head_count": counts.pop()})  # llama.cpp fails on a list that starts with 0

    blocks: list[Block] = []
    for i, layer in enumerate(parts.layers(file)):
        mixer = _attention(file, i, layer, window) if attention.num_kv_heads(file, i) else _mamba(file, layer)
        hidden = feed_forward.hidden_width(file, i)
        swiglu = FeedForward(
            gate=None,
            up=file.fused(layer + "ffn_up", (hidden, hidden), width),
            down=file.linear(layer + "ffn_down", width, hidden),
        )
        names = "attn_norm.weight", "post_attention_norm", "ffn_norm.weight", "post_ffw_norm"
        norms = [parts.norm(file, layer + name, width) for name in names]
        blocks += Block(norms[0], mixer, norms[1]), Block(norms[2], swiglu, norms[3])
    return parts.model(file, blocks, max_length=max_length)


def _mamba(file: Checkpoint, layer: str) -> Plamo2Mamba:
    width, sizes = parts.width(file), parts.scan_sizes(file, has_heads=True, least_taps=2)
    heads, rank = sizes.rank, max(64, width // 16)  # the file does not store dt's rank
    projected = {"b": sizes.state, "c": sizes.state, "dt": rank}
    return Plamo2Mamba(
        in_proj=file.linear(layer + "ssm_in", 2 * sizes.inner, width),
        conv=parts.conv(file, layer, (sizes.inner,), sizes.taps, bias=False),
        x_proj=file.fused(layer + "ssm_x", tuple(projected.values()), sizes.inner, sensitive=True),
        norms=tuple(parts.norm(file, f"{layer}ssm_{part}_norm", size) for part, size in projected.items()),
        dt_proj=file.linear(layer + "ssm_dt", heads, rank, sensitive=True),
        ssm=parts.ssm(file, layer, sizes, (heads,)),
        out_proj=file.linear(layer + "ssm_out", width, sizes.inner),
    )


def _attention(file: Checkpoint, i: int, layer: str, window: int | None) -> Attention:
    plain = attention.mixer(file, i, rotary=attention.rotary, fused=True, window=window)
    eps = file.positive("attention.qk_norm_epsilon", parts.eps(file))
    q_norm, k_norm = (
        dataclasses.replace(parts.norm(file, f"{layer}attn_{x}_norm.weight", heads, plain.head_dim), eps=eps)
        for x, heads in (("q", plain.num_heads), ("k", plain.num_kv_heads))
    )
    if file.per_layer("attention.is_global", 0)[i]:
        assert plain.rotary
        rotary = dataclasses.replace(plain.rotary, base=file.positive("attention.global_freq_base"))
        plain = dataclasses.replace(plain, window=None, rotary=rotary)
    return dataclasses.replace(plain, q_norm=q_norm, k_norm=k_norm)


def _window(file: Checkpoint) -> tuple[int | None, int | None]:
    """Give the window, which converters leave out, or else the tokens that it cannot bear on."""
    if known := published.recognise(file):
        return attention.window_of(file, known.sliding_window, f"as {known.name} was trained"), None
    if "attention.sliding_window" in file.keys:
        return attention.window_of(file), None
    most = published.SMALLEST_WINDOW + 1
    file.notes["attention window"] = f"unknown, so more than {most:,} tokens need --sliding-window"
    return None, most
