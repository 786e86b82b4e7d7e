"""The sites of attention, the convolution, feed-forward layers and routers, against their equations."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jssm
from jssm import analysis
from jssm.analysis import Edit, run
from tests import oracle
from tests.oracle import assert_close, assert_same


def everything(model, warm, tokens):
    """Record all sites, by the program that test_running.py compiles."""
    edits = [Edit(site, lambda value, _: value) for site in analysis.SITES]
    return jax.device_get(run(model, warm, tokens, record=analysis.SITES, edit=edits).traces)


def times(linear, x):
    scale = 1 if linear.scale is None else np.asarray(linear.scale)
    return scale * x.reshape(len(x), -1) @ np.asarray(linear.weight.to_array()).T


@pytest.mark.parametrize("shape", ["falcon-h1"])
def test_both_branches_of_a_parallel_block_and_the_units(model, warm, tokens):
    traces, block = everything(model, warm, tokens), model.blocks[0].mixer
    first = {site: values[0] for site, values in traces.items() if 0 in values}
    assert_close(first["attention_output"] + first["ssm_output"], first["output"])
    assert_close(times(block.first.out_proj, first["heads"]), first["attention_output"], 2e-4)
    assert_close(times(model.blocks[1].mixer.down, traces["units"][1]), traces["output"][1], 2e-4)

    conv, history = block.second.conv, np.concatenate(warm[0][1].conv, axis=1)
    convolved = oracle.conv(np.asarray(conv.taps), history, first["conv_input"])[1] + np.asarray(conv.bias)
    assert_close(first["conv_output"], oracle.silu(convolved))
    assert_same(first["conv_output"][:, :64], first["x"].reshape(20, 64))

    # The state has read 20 tokens, which are the pattern's first columns.
    earlier = warm[0][0].values[:, :20].swapaxes(0, 1)
    values = np.repeat(np.concatenate([earlier, first["v"]]), 2, axis=1)
    assert_close(np.einsum("thj,jhd->thd", first["pattern"][..., :40], values), first["heads"])
    assert not first["pattern"][..., 40:].any()


@pytest.mark.parametrize("shape", ["nemotron-moe"])
def test_the_routers_sites(model, warm, tokens):
    traces, layer = everything(model, warm, tokens), model.blocks[1].mixer
    logits, chosen, weights, units, shared = (
        traces[site][1] for site in ("router", "experts", "expert_weights", "expert_units", "units")
    )
    assert_close(weights, 2.5 * np.take_along_axis(jax.nn.sigmoid(logits), chosen, axis=1))
    down = np.asarray(layer.routed.down.weight.to_array() * layer.routed.down.scale[:, None, None])
    routed = np.einsum("tk,tkmf,tkf->tm", weights, down[chosen], units)
    assert_close(
        times(layer.from_latent, routed) + times(layer.shared.down, shared), traces["output"][1], 2e-4
    )
    assert [analysis.layers_with(model, site) for site in ("state", "router", "q")] == [[0], [1], [2]]


@pytest.mark.parametrize("shape", ["falcon-h1", "nemotron-moe"])
def test_an_edit_of_each_site_reaches_the_logits(model, tokens):
    model = dataclasses.replace(model, blocks=model.blocks[:2])
    sites = [site for site in analysis.SITES if analysis.layers_with(model, site)]
    sites = [
        site for site in sites if site not in ("state", "y", "dt", "decay")
    ]  # which test_running.py edits

    def logits(chosen):
        def reverse(i):
            return lambda value, _: jnp.where(chosen == i, jnp.flip(value), value)

        return run(model, None, tokens, edit=[Edit(site, reverse(i)) for i, site in enumerate(sites)]).logits

    *edited, plain = map(jax.jit(logits), range(len(sites) + 1))
    assert [site for site, each in zip(sites, edited, strict=True) if oracle.error(each, plain) < 1e-4] == []


@pytest.mark.parametrize("window", [0, 5])
def test_a_pattern_goes_by_position_across_chunks_documents_and_a_window(tiny, tokens, window):
    whole = jssm.load(tiny("falcon-h1"), sliding_window=window)
    model, width = dataclasses.replace(whole, blocks=whole.blocks[:1], chunk=8), window + 1 if window else 20
    ids, positions = np.arange(20) // 13, np.arange(20) % 13

    def read_previous(pattern, position):
        previous = jax.nn.one_hot(jnp.maximum(position % 13 - 1, 0) % width, width)
        return pattern.at[0].set(previous)

    edit, sites = Edit("pattern", read_previous), ["q", "k", "v", "pattern", "heads"]
    traces = run(model, None, tokens, segment_ids=ids, record=sites, edit=edit).traces
    q, k, v, pattern, heads = (np.asarray(traces[site][0]) for site in sites)
    assert_close(heads[:, 0], v[np.arange(20) - (positions > 0), 0])

    expected = np.zeros((20, width))
    for t in range(20):
        seen = np.arange(t - min(positions[t], window or t), t + 1)
        shares = np.exp(k[seen, 1] @ q[t, 3] / np.sqrt(8))
        expected[t, positions[seen] % width] = shares / shares.sum()
    assert_close(pattern[:, 3], expected)
