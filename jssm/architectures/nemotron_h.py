"""`nemotron_h` and `nemotron_h_moe`: each layer is one of Mamba-2, attention and feed-forward."""

import functools

from jssm.architectures import mamba2, parts
from jssm.architectures.parts import attention, feed_forward
from jssm.formats.gguf.checkpoint import Checkpoint
from jssm.layers.base import Mixer
from jssm.layers.experts import Experts
from jssm.model import Model

_network = functools.partial(feed_forward.network, gated=False, activation="squared_relu")


def build(file: Checkpoint) -> Model:
    file.epsilon_keys += ("attention.layer_norm_epsilon",)
    file.ignore("attention.layer_norm_epsilon")
    if drafts := file.size("nextn_predict_layers", 0, least=0):
        file.require("nextn_predict_layers", drafts < file.layer_count, "less than block_count")
        file.keep_layers(file.layer_count - drafts)
        file.rewrite({"nextn_predict_layers": None})
    file.leave_out("mtp.")  # the draft layers, as Ollama names them
    layers = enumerate(parts.layers(file))
    return parts.model(
        file, [parts.block(file, at + "attn_norm.weight", _mixer(file, i, at)) for i, at in layers]
    )


def _mixer(file: Checkpoint, i: int, layer: str) -> Mixer:
    if hidden := file.per_layer("feed_forward_length")[i]:
        routed = file.size("expert_count", 0, least=0) and not file.has(layer + "ffn_up.weight")
        return _experts(file, i, layer, hidden) if routed else _network(file, layer, hidden)
    return (
        attention.mixer(file, i)
        if attention.num_kv_heads(file, i)
        else mamba2.mixer(file, layer, hybrid=True)
    )


def _experts(file: Checkpoint, i: int, layer: str, hidden: int) -> Experts:
    width, found = parts.width(file), file.tensors.get(layer + "ffn_gate_inp.weight")
    # The count of experts may vary by layer.
    count = found.shape[0] if found and len(found.shape) == 2 else file.size("expert_count")
    router = feed_forward.router(
        file,
        i,
        count,
        sigmoid=True,
        bias=file.array(layer + "exp_probs_b.bias", count),
        renormalise=file.key("expert_weights_norm", bool, False),
        scale=file.factor("expert_weights_scale"),
    )
    hidden = file.per_layer("expert_feed_forward_length", 0)[i] or hidden // router.used
    shared, latent = (
        file.size(key, 0, least=0) for key in ("expert_shared_feed_forward_length", "moe_latent_size")
    )
    if renamed := file.tensors.get(layer + "ffn_latent_in.weight"):  # by Ollama, which also omits their size
        file.rename(layer + "ffn_latent_in.weight", layer + "ffn_latent_down.weight")
        file.rename(layer + "ffn_latent_out.weight", layer + "ffn_latent_up.weight")
        file.rewrite({"moe_latent_size": latent or (*renamed.shape, 0)[0]})
        latent = file.size("moe_latent_size")
    narrows = latent not in (0, width) or file.has(layer + "ffn_latent_down.weight")
    return Experts(
        router,
        _network(file, layer, hidden, "_exps", experts=count, width=latent),
        _network(file, layer, shared, "_shexp") if shared else None,
        file.linear(layer + "ffn_latent_down", latent or width, width) if narrows else None,
        file.linear(layer + "ffn_latent_up", width, latent or width) if narrows else None,
    )
