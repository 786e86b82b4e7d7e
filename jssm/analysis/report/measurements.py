"""The arrays behind a report."""

import functools
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jssm import analysis
from jssm.analysis import Record
from jssm.analysis.attention import attention_rows
from jssm.analysis.attribution import mean_baseline
from jssm.analysis.memory import half_lives_from, head_norms
from jssm.analysis.running import rates
from jssm.machine import to_host
from jssm.model import Model
from jssm.programs import kept

MOST_TOKENS = 4096
INTEGRATION_STEPS = 16, 64, 256  # until the attributions add up
ATTENTION_TOKENS, ATTENTION_LAYERS = 128, 3
LENS_TOKENS, LENS_LAYERS = 12, 8


def measure(model: Model, tokens: list[int], target: int | None = None) -> dict[str, np.ndarray]:
    """Attribution is of `target`'s log-probability after the text; by default, of the likeliest token's."""
    if not 2 <= len(tokens) <= MOST_TOKENS:
        raise ValueError(
            f"a report takes from 2 to {MOST_TOKENS:,} tokens, and this text has {len(tokens):,}"
        )
    if not analysis.recurrent_layers(model):
        raise ValueError("this model has only attention layers, so there is no recurrent state to report on")
    arrays = to_host(_read(model, ids := np.array(tokens, np.int32)))
    logprobs, baseline_logprobs = arrays.pop("logprobs"), arrays.pop("baseline_logprobs")
    if not np.isfinite(logprobs).all():
        raise ValueError("the model gave logits that are not finite: its weights are probably damaged")
    target = int(logprobs.argmax()) if target is None else target
    logprob, baseline_logprob = logprobs[target], baseline_logprobs[target]
    for steps in INTEGRATION_STEPS:
        attribution = np.asarray(_attribute(model, ids, np.int32(target), steps=steps))
        if abs(attribution.sum() - (logprob - baseline_logprob)) < 0.02 * np.abs(attribution).sum():
            break
    arrays |= {"tokens": tokens, "target": target, "attribution": attribution}
    arrays |= {"logprob": float(logprob), "baseline_logprob": float(baseline_logprob)}
    return {name: np.asarray(value) for name, value in arrays.items()}


def is_archive(path: Path) -> bool:
    """Say whether this file holds the arrays of a report."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {"attribution.npy", "half_life.npy", "baseline_logprob.npy"} <= set(archive.namelist())
    except zipfile.BadZipFile:
        return False


def _program(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jit a function of a model. On a CPU, a later command then finds it lowered."""

    @functools.partial(jax.jit, static_argnames="steps")
    def program(model: Model, *args: Array, **options: int) -> Any:
        return (function if model.embedding.weight.planes else kept(function))(model, *args, **options)

    return program


@_program
def _attribute(model: Model, tokens: Array, target: Array, steps: int) -> Array:
    return analysis.integrated_gradients(model, None, tokens, target, steps=steps)


@_program
def _read(model: Model, tokens: Array) -> dict[str, Any]:
    """Take all that needs no gradient from one run of the text, and one of the baseline."""
    layers, embeddings = analysis.recurrent_layers(model), analysis.embed(model, tokens)
    shown = [layers[i] for i in _spread(len(layers), ATTENTION_LAYERS)]
    lens_layers = _spread(len(model.blocks), LENS_LAYERS)
    records = [
        Record("dt"),
        Record("state", reduce=head_norms),
        Record("B", shown),
        Record("C", shown),
        Record("residual", lens_layers, at=np.arange(len(tokens))[-LENS_TOKENS:]),  # type: ignore[arg-type]
    ]
    result, a = analysis.run(model, None, embeddings, record=records), rates(model)
    traces = result.traces

    def attention(layer: int) -> Array:
        terms = (traces[site][layer][:ATTENTION_TOKENS] for site in ("dt", "B", "C"))
        return attention_rows(jax.tree_util.Partial(_mean_share), (a[layer], *terms))

    lens = jax.nn.softmax(model.logits(_stacked(traces["residual"])))
    return {
        "logprobs": jax.nn.log_softmax(result.logits),
        "baseline_logprobs": jax.nn.log_softmax(analysis.run(model, None, mean_baseline(embeddings)).logits),
        "loss": analysis.token_losses(model, result.hidden[:-1], tokens[1:]),
        "layers": jnp.array(layers),
        "half_life": _stacked(half_lives_from(model, traces["dt"])),
        "dt": _stacked(traces["dt"]),
        "state_norm": _stacked(traces["state"]),
        "attention_layers": jnp.array(shown),
        "attention": jnp.stack(list(map(attention, shown))),
        "lens_layers": jnp.array(lens_layers),
        "lens_tokens": lens.argmax(axis=2),
        "lens_probs": lens.max(axis=2),
    }


def _spread(count: int, most: int) -> list[int]:
    """Choose evenly among `count` indices, with the first and the last."""
    return sorted({round(i) for i in np.linspace(0, count - 1, most)})


def _stacked(by_layer: dict[int, Array]) -> Array:
    return jnp.stack(jax.tree.leaves(by_layer))


def _mean_share(row: Float[Array, "H T"]) -> Float[Array, " T"]:
    """Give the shares of |M| in each head's row, averaged over the heads."""
    weights = jnp.abs(row)
    return (weights / jnp.maximum(weights.sum(axis=1, keepdims=True), 1e-30)).mean(axis=0)
