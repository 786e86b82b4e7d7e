import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jssm
from jssm import analysis
from jssm.analysis import Edit, Record
from tests.oracle import assert_close

LENGTHS = 3, 20, 2, 2, 2, 3, 16, 9  # within a chunk, across three, and ending on an edge


@pytest.fixture
def model(tiny):
    whole = jssm.load(tiny("falcon-h1"))
    return dataclasses.replace(whole, blocks=whole.blocks[:1], chunk=8)


def test_each_text_gets_what_it_would_alone(model):
    random = np.random.default_rng(0)
    texts = [random.integers(301, size=length) for length in LENGTHS]
    records = [Record("residual", -1), Record("state", at=[-1, 0, 1]), Record("heads", at=1, reduce=jnp.sum)]
    records.append(Record("pattern", at=-1))
    edit = Edit("x", lambda x, position: x * (position + 1))
    results = list(analysis.run_texts(model, iter(texts), records, edit=edit))
    for text, traces in zip(texts, results, strict=True):
        alone = analysis.run(model, None, np.resize(text, 20), len(text), record=records, edit=edit).traces
        alone = jax.device_get(alone)
        alone["residual"][-1] = alone["residual"][-1][: len(text)]
        alone["pattern"][0] = alone["pattern"][0][..., : len(text)]
        assert_close(traces, alone, 1e-4)


def test_every_text_is_checked_before_any_is_run(model, monkeypatch):
    assert list(analysis.run_texts(model, [], "dt")) == []
    with pytest.raises(ValueError, match="text 1 is empty"):
        analysis.run_texts(model, [[1], []], "dt")
    with pytest.raises(ValueError, match=r"text 2 .* id 301 is outside"):
        analysis.run_texts(model, [[1], [2], [301]], "dt")
    with pytest.raises(TypeError, match=r"text 0 .* encode it with the tokenizer"):
        analysis.run_texts(model, ["It was"], "dt")
    with pytest.raises(TypeError, match="so one text is"):
        analysis.run_texts(model, [1, 2], "dt")
    with pytest.raises(TypeError, match="not a slice"):
        Record("dt", at=slice(-3, None))
    assert Record("dt", at=range(-3, 0)).at.tolist() == [-3, -2, -1]
    with pytest.raises(ValueError, match="not all among the 2 tokens of text 1"):
        analysis.run_texts(model, [[1, 2, 3], [1, 2]], Record("dt", at=2))
    monkeypatch.setattr("jssm.machine.free_memory", lambda: 10**8)
    with pytest.raises(ValueError, match="these records would take"):
        analysis.run_texts(model, [np.zeros(10**5, int)], "state")
