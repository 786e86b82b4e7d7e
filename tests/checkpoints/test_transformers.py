"""Against transformers and PEFT themselves. These skip without PyTorch, which no extra installs."""

import dataclasses

import jax
import numpy as np
import pytest

import jssm
from jssm.kernels import Matrix
from jssm.layers.linear import Adapter
from jssm.pytree import map_nodes
from tests.folders import CONFIGS
from tests.oracle import assert_close

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

FAMILIES = [name for name in CONFIGS if name != "plamo2"]
TOKENS = np.random.default_rng(0).integers(300, size=30)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MODULES = {
    "mamba": ["in_proj", "x_proj", "embeddings"],
    "mamba2": ["in_proj"],
    "jamba": ["in_proj", "out_proj", "x_proj", "lm_head", *ATTENTION],
    "granitemoehybrid": ["in_proj", "out_proj", "input_linear", "output_linear", *ATTENTION],
    "falcon_h1": ["in_proj", "embed_tokens", "gate_proj", "up_proj", "down_proj", *ATTENTION],
    "nemotron_h": ["in_proj", "fc1_latent_proj", *ATTENTION],
}


def ours(model):
    return jssm.forward(model, jssm.init_state(model, capacity=32), TOKENS)[1]


def theirs(model):
    with torch.no_grad():
        return model.eval()(torch.tensor(TOKENS)[None]).logits[0].numpy()


def pretrained(folder):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_what_transformers_saves_gives_its_logits(folder_of, tmp_path, family):
    (peer := pretrained(folder_of(family))).save_pretrained(tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_close(ours(jssm.load(tmp_path)), theirs(peer), 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_bfloat16_checkpoint(folder_of, family):
    folder = folder_of(family, jax.numpy.bfloat16)
    assert_close(ours(jssm.load(folder)), theirs(pretrained(folder)), 2e-3 if family == "falcon_h1" else 1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_loads_a_changed_model(folder_of, tmp_path, family):
    jssm.save_pretrained(tmp_path, model := jax.tree.map(lambda x: 1.1 * x, jssm.load(folder_of(family))))
    assert_close(ours(model), theirs(pretrained(tmp_path)), 1e-4)


@pytest.mark.parametrize(
    "shape", ["mamba", "mamba-weightless-norms", "mamba2", "jamba", "granite-moe", "falcon-h1"]
)
def test_transformers_loads_a_model_from_gguf(tiny, tmp_path, shape):
    jssm.save_pretrained(tmp_path, model := jssm.load(tiny(shape)))
    assert_close(ours(model), theirs(pretrained(tmp_path)), 1e-4)


def test_transformers_continues_a_text_as_the_demo_does(tmp_path):
    jssm.save_pretrained(tmp_path, jssm.load(jssm.DEMO))
    pipeline = transformers.pipeline("text-generation", str(tmp_path))
    (result,) = pipeline("It was", max_new_tokens=8, do_sample=False, return_full_text=False)
    (completion,) = jssm.Engine(jssm.DEMO).generate(["It was"], 8, temperature=0)
    assert result["generated_text"] == completion.text


@pytest.mark.parametrize("family", MODULES)
def test_adapters_go_from_peft_and_back(folder_of, tmp_path, family):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    patterns = {"rank_pattern": {"in_proj": 2}, "alpha_pattern": {r"layers\.1\..*_proj": 3}}
    options = {"r": 4, "use_rslora": family != "mamba", "init_lora_weights": False} | patterns
    peer = peft.get_peft_model(
        pretrained(folder_of(family)), peft.LoraConfig(target_modules=MODULES[family], **options)
    )
    peer.save_pretrained(tmp_path / "theirs")
    model = jssm.load(folder_of(family), lora=tmp_path / "theirs")
    assert_close(ours(model), theirs(peer), 1e-4)

    def changed(adapter):
        return dataclasses.replace(adapter, a=Matrix.from_array(random.normal(size=adapter.a.shape) / 20))

    random = np.random.default_rng(0)
    jssm.save_peft_adapter(tmp_path / "ours", model := map_nodes(changed, model, Adapter))
    peer = peft.PeftModel.from_pretrained(pretrained(folder_of(family)), tmp_path / "ours")
    assert_close(ours(model), theirs(peer), 1e-4)
