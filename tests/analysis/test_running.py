import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jssm
from jssm import analysis
from jssm.analysis import Edit, Record, run
from jssm.analysis.algebra import scans_of
from tests import oracle
from tests.oracle import assert_close, assert_same

every_mixer = pytest.mark.parametrize("shape", ["mamba", "plamo2", "falcon-h1", "nemotron-moe"])
mamba2 = pytest.mark.parametrize("shape", ["mamba2"])


@every_mixer
def test_edits_that_change_nothing_change_no_bit_and_traces_obey_the_recurrence(model, warm, tokens):
    edits = [Edit(site, lambda value, _: value) for site in analysis.SITES]
    result = run(model, warm, tokens, record=analysis.SITES, edit=edits)
    assert_same((result.state, result.logits), jax.jit(jssm.prefill)(model, warm, tokens))

    x, dt, decay, b, states = (
        np.asarray(result.traces[site][0]) for site in ("x", "dt", "decay", "B", "state")
    )
    before = np.concatenate([scans_of(warm)[0][None], states[:-1]])
    written = (dt[..., None] * x)[..., None] * np.repeat(b, x.shape[1] // b.shape[1], axis=1)[:, :, None]
    assert_close(states, decay.reshape(*dt.shape, 1, -1) * before + written)
    assert_close(result.traces["residual"][len(model.blocks) - 1], result.hidden)


@mamba2
def test_records_across_chunks_with_padding(model):
    tokens, at = np.arange(300), [3, 151, 152, 3, -1, -20]
    records = [
        Record("state", 1, at=at),
        Record("state", 1, reduce=jnp.sum, name="sum"),
        Record("dt", at=at),
        "dt",
    ]
    records[2] = dataclasses.replace(records[2], name="some")
    result = run(model, None, tokens, 281, record=records)
    states, sums = result.traces["state"][1], result.traces["sum"][1]
    assert_close(states[4], result.state[1].scan)
    assert_close(states.sum(axis=(1, 2, 3)), sums[np.array(at) % 281])
    assert_same(result.traces["some"][0], result.traces["dt"][0][np.array(at) % 281])
    assert not sums[281:].any()


@mamba2
def test_what_cannot_be_done_is_refused(model, tokens, monkeypatch):
    monkeypatch.setattr("jssm.machine.free_memory", lambda: 10**9)
    with pytest.raises(ValueError, match=r"these records would take 12\.3 GB"):
        run(model, None, np.zeros(10**6, int), record="state")
    with pytest.raises(ValueError, match="layer 2 has no site dt"):
        run(model, None, tokens, record=Record("dt", 2))
    with pytest.raises(ValueError, match="layer -3 has no site dt"):
        run(model, None, tokens, record=Record("dt", -3))
    with pytest.raises(ValueError, match="this model has no site heads: choose from conv_input"):
        run(model, None, tokens, edit=Edit("heads", lambda y, _: y))
    with pytest.raises(ValueError, match="not all among the 20 tokens"):
        run(model, None, tokens, record=Record("dt", at=[20]))
    with pytest.raises(ValueError, match=r"an edit of dt must give shape \(6,\)"):
        run(model, None, tokens, edit=Edit("dt", lambda dt, _: dt[1:]))


@pytest.mark.parametrize("shape", ["mamba", "falcon-h1"])
def test_a_state_edit_carries_forward_in_prefill_and_in_generation(model, tokens):
    wipe = Edit("state", lambda state, position: jnp.where(position == 6, 0, state))
    cut = run(model, jssm.init_state(model, capacity=64), tokens, 7).state
    expected = run(model, analysis.forget(cut), np.roll(tokens, -7), 13)
    assert (
        oracle.error(run(model, jssm.init_state(model, capacity=64), tokens).logits, expected.logits) > 1e-2
    )
    assert_close(run(model, None, tokens, edit=wipe).logits, expected.logits, 2e-4)
    no_decay = Edit("decay", lambda decay, position: jnp.where(position == 7, 0, decay))
    assert_close(run(model, None, tokens, edit=no_decay).logits, expected.logits, 2e-4)

    (completion,) = jssm.Engine(analysis.edited(model, wipe)).generate([tokens[:4]], 17, logprobs=True)
    text = np.array([*tokens[:4], *completion.tokens])
    logits = model.logits(run(model, None, text[:-1], edit=wipe).hidden)
    assert_close(np.array(completion.logprobs), jax.nn.log_softmax(logits)[np.arange(3, 20), text[4:]], 2e-4)


@mamba2
def test_dt_of_zero_freezes_the_state_under_vmap(model, warm, tokens):
    def frozen(since):
        return (
            run(model, warm, tokens, edit=Edit("dt", lambda dt, position: dt * (position < since), 0))
            .state[0]
            .scan
        )

    states = jax.vmap(frozen)(np.array([0, 9]))
    assert_close(list(states), [warm[0].scan, run(model, warm, tokens, 9).state[0].scan])


@pytest.mark.parametrize(("shape", "count"), [("mamba", 1), ("plamo2", 3), ("granite-moe", 3)])
def test_derivatives_match_float64_differences_and_chain(model, warm, tokens, count):
    model = dataclasses.replace(model, blocks=model.blocks[:count])  # one of each kind; Granite's is Mamba-2
    floats, rest = jssm.partition(warm[:count])

    def loss(point, model, cuts=()):
        state = jssm.combine(point[0], rest)
        for piece in jnp.split(point[1], cuts):
            result = run(model, state, piece)
            state = result.state
        return jnp.sin(result.logits).sum()

    point, random = (floats, analysis.embed(model, tokens)), np.random.default_rng(1)
    direction = jax.tree.map(lambda x: 0.1 * random.standard_normal(x.shape, np.float32), point)
    along = lambda tree: sum(map(np.vdot, jax.tree.leaves(tree), jax.tree.leaves(direction)))  # noqa: E731
    gradient, curved = jax.jit(lambda m, p, d: jax.jvp(lambda p: jax.grad(loss)(p, m), (p,), (d,)))(
        model, point, direction
    )
    with jax.enable_x64():
        moved = (
            jax.tree.map(lambda x, d, e=e: np.float64(x) + e * np.float64(d), point, direction)
            for e in (-1e-4, 0, 1e-4)
        )
        behind, here, ahead = (float(jax.jit(loss)(each, model)) for each in moved)
    assert along(gradient) == pytest.approx((ahead - behind) / 2e-4, rel=2e-3)
    assert along(curved) == pytest.approx((ahead - 2 * here + behind) / 1e-8, rel=2e-3)
    assert_close(jax.jit(jax.grad(loss), static_argnums=2)(point, model, (10,)), gradient, 2e-3)


@pytest.mark.parametrize("shape", ["mamba", "falcon-h1"])
def test_state_algebra(model, warm, tokens):
    whole, second = run(model, warm, tokens).state, run(model, analysis.forget(warm), tokens).state
    joined = analysis.join(warm, second, analysis.retention(model, analysis.forget(warm), tokens))
    assert_close(joined[0], whole[0])
    assert_same(analysis.index(analysis.stack([warm, whole]), 1), whole)
    with pytest.raises(IndexError):
        analysis.index(analysis.stack([warm, whole]), 2)
    mixed = analysis.mix([whole, warm], [0.25, 0.75])
    assert_close(scans_of(mixed)[0], 0.25 * scans_of(whole)[0] + 0.75 * scans_of(warm)[0])
