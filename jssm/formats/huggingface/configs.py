"""The `config.json` of a loaded model, whichever kind of file it came from."""

import json
from typing import Any

from jssm.errors import ModelError
from jssm.formats.gguf.keys import Keys
from jssm.formats.gguf.origin import origin_of
from jssm.formats.gguf.reader import blaming
from jssm.formats.huggingface import families
from jssm.formats.huggingface.families.parts import Links
from jssm.layers.attention import Attention
from jssm.layers.mamba1 import Mamba1
from jssm.model import Model
from jssm.pytree import nodes_of


def source_config(model: Model) -> dict[str, Any] | None:
    """Give the config of the folder that the model was loaded or converted from, if it was."""
    if not (text := origin_of(model).vouched(families.SOURCE_CONFIG).get(families.SOURCE_CONFIG, str, "")):
        return None
    with blaming(f"key {families.SOURCE_CONFIG}"):
        if not isinstance(config := json.loads(text), dict):
            raise ModelError("it is not a JSON object")
        return config


def described_config(model: Model) -> dict[str, Any]:
    """Give the nearest config to the model's GGUF keys, with the facts that loading added to them."""
    origin = origin_of(model)
    metadata = origin.vouched(*origin.arithmetic_keys)
    architecture = metadata.get("general.architecture", str)
    keys = Keys(metadata, f"{architecture}.").keys
    keys |= {"vocab_size": model.vocabulary_size, "logit_scale": model.logit_divisor}
    keys["attention.sliding_window"] = max((x.window or 0 for x in nodes_of(model, Attention)), default=0)
    keys["ssm.dt_b_c_rms_epsilon"] = next((x.norms[0].eps for x in nodes_of(model, Mamba1) if x.norms), None)
    return families.describe(architecture, keys, {each.name for each in origin.placeholders})


def adapted_config(model: Model) -> dict[str, Any]:
    """Give the config of the checkpoint to which PEFT applies this model's adapters."""
    if source := source_config(model):
        return source
    if (described := described_config(model))["model_type"] == "falcon_h1":
        raise ModelError(
            "a PEFT adapter of a Falcon-H1 depends on multipliers that this GGUF file has lost: "
            "load the model's folder, or a file that `jssm convert` made from it"
        )
    return described


def links_of(model: Model) -> Links:
    return families.translate(adapted_config(model)).links
