import re

import jax
import pytest

import jssm
from tests.files import split
from tests.oracle import assert_same


@pytest.fixture
def parts(tiny, tmp_path):
    return split(tiny("jamba", "Q8_0"), tmp_path, 10, small_first_shard=True)


def test_any_part_opens_the_model_and_it_saves_as_one_file(tiny, tmp_path, parts):
    whole = jssm.load(tiny("jamba", "Q8_0"))
    for part in parts:
        assert_same(jssm.load(part), whole)
        assert len(jssm.load_tokenizer(part)) == 301
    jssm.save(tmp_path / "saved", jssm.load(parts[1]))
    assert jax.tree.structure(jssm.load(tmp_path / "saved")) == jax.tree.structure(whole)


def test_a_missing_part_is_named(parts):
    parts[2].unlink()
    with pytest.raises(jssm.ModelError, match=rf"part 3 of 4 .* {re.escape(str(parts[2]))}"):
        jssm.load(parts[0])


def test_a_misnamed_part(parts, tmp_path):
    parts[1].replace(parts[2])
    with pytest.raises(jssm.ModelError, match="its name must end in -00001-of-00004"):
        jssm.load(parts[0].replace(tmp_path / "renamed.gguf"))
    (tmp_path / "renamed.gguf").replace(parts[0])
    parts[3].replace(parts[1])
    with pytest.raises(jssm.ModelError, match="holds part 4 of 4, not 2 of 4"):
        jssm.load(parts[0])
