"""Time the loading of a BF16 checkpoint of random weights, and take the process's peak memory.

python scripts/benchmark_loading.py mamba2-2.7b FOLDER [MATRIX_TYPE]

The first run writes FOLDER. Later ones load it, from the page cache.
"""

import resource
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jssm
from jssm.architectures import with_placeholders
from jssm.architectures.synthetic import RandomCheckpoint
from jssm.formats.configs import configs
from jssm.formats.gguf.origin import origin_of
from jssm.formats.gguf.reader import Tensor
from jssm.formats.huggingface.configs import described_config
from jssm.formats.huggingface.families import translate
from jssm.formats.huggingface.saving import write_json
from jssm.formats.huggingface.tensors import write_tensors
from jssm.text import Tokenizer
from jssm.text.huggingface.writing import write_tokenizer

MULTIPLIERS = {
    **{f"{name}_multiplier": 0.3 for name in ("embedding", "lm_head", "key", "attention_out", "ssm_out")},
    **{"ssm_multipliers": [0.35, 0.25, 0.18, 0.5, 0.35], "mlp_multipliers": [0.35, 0.08]},
}
"""A Falcon-H1 has these, and loading folds them into its matrices."""


def write(shape: str, folder: Path) -> None:
    model = with_placeholders(file := RandomCheckpoint(configs()[shape], "BF16"))
    config = described_config(model) | (MULTIPLIERS if file.architecture == "falcon-h1" else {})
    links = translate(config).links
    tensors: dict[str, Tensor] = {}
    for each in origin_of(model).placeholders:
        tensor = Tensor("BF16", links[each.name].stored_shape(each.shape))
        tensors |= dict.fromkeys(links[each.name].names(each.shape), tensor)
    weights = np.random.default_rng(0).normal(0, 0.02, 1 << 20).astype(jnp.bfloat16)
    folder.mkdir()
    write_tensors(folder / "model.safetensors", tensors, lambda name: np.resize(weights, tensors[name].shape))
    write_json(folder / "config.json", config)
    write_tokenizer(folder, Tokenizer(file.metadata))


def measure(folder: Path, matrix_type: str | None = None) -> None:
    load, size = jssm.load, (folder / "model.safetensors").stat().st_size
    jax.devices()  # so that importing and starting JAX are not timed
    started = time.perf_counter()
    jax.block_until_ready(load(folder, matrix_type=matrix_type))
    seconds, peak = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{size / 1e9:.2f} GB in {seconds:.2f} s, {size / seconds / 1e9:.2f} GB/s; peak {peak / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    if (folder := Path(sys.argv[2])).exists():
        measure(folder, *sys.argv[3:4])
    else:
        write(sys.argv[1], folder)
