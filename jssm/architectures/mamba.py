"""`mamba`: Mamba and FalconMamba."""

from jssm.architectures import parts, published
from jssm.formats.gguf.checkpoint import Checkpoint
from jssm.layers.base import Norm
from jssm.layers.mamba1 import Mamba1
from jssm.model import Model


def build(file: Checkpoint) -> Model:
    return parts.pure_model(file, mixer)


def mixer(file: Checkpoint, layer: str, *, hybrid: bool = False) -> Mamba1:
    """In a `hybrid`, the norms are required and the convolution's bias is not."""
    file.require("ssm.group_count", file.key("ssm.group_count", int, 0) in (0, 1), "0 or 1")
    width, sizes = parts.width(file), parts.scan_sizes(file, has_heads=False)
    has_bias = not hybrid or file.has(layer + "ssm_conv1d.bias")
    return Mamba1(
        in_proj=file.fused(layer + "ssm_in", (sizes.inner, sizes.inner), width),
        conv=parts.conv(file, layer, (sizes.inner,), sizes.taps, bias=has_bias),
        x_proj=file.fused(
            layer + "ssm_x", (sizes.rank, sizes.state, sizes.state), sizes.inner, sensitive=True
        ),
        norms=_norms(file, layer, sizes, required=hybrid),
        dt_proj=file.linear(layer + "ssm_dt", sizes.inner, sizes.rank, sensitive=True),
        ssm=parts.ssm(file, layer, sizes, (sizes.inner, sizes.state)),
        out_proj=file.linear(layer + "ssm_out", width, sizes.inner),
    )


def _norms(file: Checkpoint, layer: str, sizes: parts.ScanSizes, required: bool) -> tuple[Norm, ...] | None:
    """The norms are weighted if the layer has their tensors, else weightless if the file says so."""
    weightless = file.key("ssm.dt_b_c_rms", bool, False)
    widths = {
        f"{layer}ssm_{part}_norm": sizes.rank if part == "dt" else sizes.state for part in ("dt", "b", "c")
    }
    if required or any(file.has(name + suffix) for name in widths for suffix in ("", ".weight")):
        return tuple(parts.norm(file, f"{name}.weight", width) for name, width in widths.items())
    known = published.recognise(file)
    eps = known.mixer_eps if known and known.mixer_eps else parts.eps(file)
    return (Norm(None, file.positive("ssm.dt_b_c_rms_epsilon", eps)),) * 3 if weightless else None
