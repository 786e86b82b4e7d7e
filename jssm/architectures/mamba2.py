"""`mamba2`: Mamba-2 and Codestral Mamba."""

import functools

from jssm.architectures import parts
from jssm.formats.gguf.checkpoint import Checkpoint
from jssm.layers.limited import LimitedMamba2
from jssm.layers.mamba2 import Mamba2
from jssm.model import Model


def build(file: Checkpoint) -> Model:
    return parts.pure_model(file, mixer)


def mixer(file: Checkpoint, layer: str, *, hybrid: bool = False) -> Mamba2:
    """In a `hybrid`, the convolution's bias is optional."""
    file.require("ssm.dt_b_c_rms", not file.key("ssm.dt_b_c_rms", bool, False), "false for Mamba-2 layers")
    width, sizes = parts.width(file), parts.scan_sizes(file, has_heads=True)
    heads, groups = sizes.rank, file.size("ssm.group_count")
    file.require("ssm.group_count", heads % groups == 0, f"a divisor of the {heads} heads")
    convolved, norm = (sizes.inner, groups * sizes.state, groups * sizes.state), layer + "ssm_norm.weight"
    has_bias = not hybrid or file.has(layer + "ssm_conv1d.bias")
    limits = file.factor("ssm.time_step_min", 0.0), file.factor("ssm.time_step_max", 0.0) or None
    file.require("ssm.time_step_max", not limits[1] or limits[0] <= limits[1], "ssm.time_step_min or more")
    kind = functools.partial(LimitedMamba2, dt_limits=limits) if any(limits) else Mamba2
    return kind(
        in_proj=file.fused(layer + "ssm_in", (sizes.inner, *convolved, heads), width),
        conv=parts.conv(file, layer, convolved, sizes.taps, bias=has_bias),
        ssm=parts.ssm(file, layer, sizes, (heads,), groups, stored=(heads, 1)),
        norm=parts.norm(file, norm, groups, sizes.inner // groups) if file.has(norm) else None,
        out_proj=file.linear(layer + "ssm_out", width, sizes.inner),
    )
