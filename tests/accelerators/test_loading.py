"""Reading weights for accelerators, and getting their bytes back."""

import pytest

from jssm.architectures import with_placeholders
from jssm.architectures.synthetic import RandomCheckpoint, abstract_model
from jssm.formats.configs import configs
from tests import files


def types_in(shape, mixture):
    with_placeholders(file := RandomCheckpoint(configs()[shape], mixture))
    return {name.removesuffix(".weight"): tensor.type for name, tensor in file.invented.items()}


def test_a_mixture_has_llama_cpps_types(tmp_path):
    types = types_in("jamba-reasoning-3b", "Q4_K_M")
    downs = [f"blk.{i}.ffn_down" for i in (0, 1, 2, 5, 8, 11, 14, 17, 20, 23, 24, 25, 26, 27)]
    assert {name for name in types if types[name] == "Q6_K"} == {"token_embd", "blk.21.attn_v", *downs}
    assert (types["blk.0.ssm_in"], types["blk.0.ssm_dt"]) == ("Q4_K", "Q5_0")  # of 2,560 and 160 columns
    types = types_in("nemotron-h-4b", "Q5_K_M")
    assert (types["token_embd"], types["output"]) == ("Q5_K", "Q6_K")
    assert abstract_model(files.SHAPES["mamba2"], "Q6_K").embedding.weight.layout == "Q8_0"
    with pytest.raises(ValueError, match="there is no matrix type Q9"):
        abstract_model(files.SHAPES["mamba2"], "Q9")
    with pytest.raises(ValueError, match="cannot write matrices as Q4_K_M"):
        files.write_random(tmp_path / "model", files.SHAPES["mamba2"], "Q4_K_M")
