"""`plamo2`: Mamba or attention, then a feed-forward layer, each between two norms."""

from jssm.architectures import parts
from jssm.formats.checkpoint import Checkpoint
from jssm.formats.configs import configs
from jssm.layers.attention import Attention, Rotary
from jssm.layers.feed_forward import SwiGLU
from jssm.layers.plamo2 import Plamo2Mamba
from jssm.model import Block, Model

IDENTIFYING_KEYS = (
    "block_count",
    "embedding_length",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
)


def build(file: Checkpoint) -> Model:
    file.require("ssm.group_count", file.key("ssm.group_count", int, 0) == 0, "0 in plamo2")
    width, window, heads = parts.width(file), _window(file), file.per_layer("attention.head_count")
    key_heads, hidden = file.per_layer("attention.head_count_kv"), file.per_layer("feed_forward_length")
    file.require("feed_forward_length", all(hidden), "at least 1")
    file.ignore(*parts.ATTENTION_KEYS)

    if len(counts := set(heads) - {0}) == 1:  # for `save`: llama.cpp fails on a list that starts with 0
        file.metadata = file.metadata.updated({"plamo2.attention.head_count": counts.pop()})

    blocks: list[Block] = []
    for i, layer in enumerate(parts.layers(file)):
        mixer = (
            _attention(file, layer, heads[i], key_heads[i], window) if key_heads[i] else _mamba(file, layer)
        )
        feed_forward = SwiGLU(
            file.matrix(layer + "ffn_up.weight", 2 * hidden[i], width),
            file.matrix(layer + "ffn_down.weight", width, hidden[i]),
        )
        names = "attn_norm.weight", "post_attention_norm", "ffn_norm.weight", "post_ffw_norm"
        norms = [parts.norm(file, layer + name, width) for name in names]
        blocks += Block(norms[0], mixer, norms[1]), Block(norms[2], feed_forward, norms[3])
    return parts.model(file, blocks)


def _mamba(file: Checkpoint, layer: str) -> Plamo2Mamba:
    width, sizes = parts.width(file), parts.scan_sizes(file, has_heads=True, least_taps=2)
    heads, rank = sizes.rank, max(64, width // 16)  # the file does not store dt's rank
    return Plamo2Mamba(
        in_proj=file.matrix(layer + "ssm_in.weight", 2 * sizes.inner, width),
        taps=file.array(layer + "ssm_conv1d.weight", sizes.inner, sizes.taps),
        x_proj=file.matrix(layer + "ssm_x.weight", 2 * sizes.state + rank, sizes.inner, sensitive=True),
        b_norm=parts.norm(file, layer + "ssm_b_norm", sizes.state),
        c_norm=parts.norm(file, layer + "ssm_c_norm", sizes.state),
        dt_norm=parts.norm(file, layer + "ssm_dt_norm", rank),
        dt_proj=file.matrix(layer + "ssm_dt.weight", heads, rank, sensitive=True),
        dt_bias=file.array(layer + "ssm_dt.bias", heads),
        a=file.array(layer + "ssm_a", heads),
        skip=file.array(layer + "ssm_d", heads),
        out_proj=file.matrix(layer + "ssm_out.weight", width, sizes.inner),
    )


def _attention(file: Checkpoint, layer: str, heads: int, key_heads: int, window: int | None) -> Attention:
    width = parts.width(file)
    file.require(
        "attention.head_count", heads and heads % key_heads == 0, f"a multiple of {key_heads} key heads"
    )
    size = file.size("attention.key_length", width // heads)
    file.require(
        "attention.value_length", file.size("attention.value_length", size) == size, f"{size}, as for keys"
    )
    return Attention(
        qkv_proj=file.matrix(layer + "attn_qkv.weight", (heads + 2 * key_heads) * size, width),
        q_norm=parts.norm(file, layer + "attn_q_norm.weight", heads, size),
        k_norm=parts.norm(file, layer + "attn_k_norm.weight", key_heads, size),
        out_proj=file.matrix(layer + "attn_output.weight", width, heads * size),
        rotary=_rotary(file, size),
        heads=heads,
        key_heads=key_heads,
        window=window,
    )


def _rotary(file: Checkpoint, head_width: int) -> Rotary:
    turned, scaling = (
        file.size("rope.dimension_count", head_width),
        file.key("rope.scaling.type", str, "linear"),
    )
    file.require(
        "rope.dimension_count", turned % 2 == 0 and turned <= head_width, f"even, and {head_width} at most"
    )
    file.require("rope.scaling.type", scaling in ("none", "linear"), "none or linear")
    stretch = file.key("rope.scaling.factor", float, 0) and file.positive("rope.scaling.factor")
    return Rotary(
        turned, file.positive("rope.freq_base", 10000.0), stretch if stretch and scaling == "linear" else 1.0
    )


def _window(file: Checkpoint) -> int | None:
    """Converters leave the training window out, so a checkpoint is also recognised by its sizes."""
    window, source = None, "none given, and not a checkpoint in configs/"
    if file.key("attention.sliding_window", int, None) is not None:
        window, source = (
            file.size("attention.sliding_window", least=0) or None,
            "from attention.sliding_window",
        )
    else:
        for config in configs().values():
            same = config.architecture == "plamo2" and config.vocabulary_size == parts.vocabulary_size(file)
            if same and all(config.keys[key] == file.key(key, int, None) for key in IDENTIFYING_KEYS):
                window, source = config.sliding_window, f"from configs/{config.name}.toml"
    seen = f"{window:,} earlier tokens and the current one" if window else "all earlier tokens"
    file.notes["attention window"] = f"{seen} ({source})"
    return window
