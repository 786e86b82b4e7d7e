"""Files with random weights, for benchmarks and as the start of training."""

import itertools
import math
import re
import string
import zlib

import gguf
import numpy as np

from jssm.architectures import compute_dtype_for, with_placeholders
from jssm.formats.configs import Config
from jssm.formats.gguf.checkpoint import Checkpoint
from jssm.formats.gguf.mixtures import mixed_type
from jssm.formats.gguf.placing import Placement
from jssm.formats.gguf.reader import Tensor
from jssm.formats.gguf.writer import require_writable, write_gguf
from jssm.formats.meshes import MeshSource, find_mesh
from jssm.formats.sources import Source
from jssm.kernels import Matrix
from jssm.model import Model
from jssm.text.byte_pairs import ALPHABET


class RandomCheckpoint(Checkpoint):
    """A file that has whatever tensor it is asked for."""

    def __init__(self, config: Config, matrix_type: str, merges: list[str] | None = None) -> None:
        self.invented: dict[str, Tensor] = {}
        vocabulary = byte_pair_keys(_filler_merges(config.vocabulary_size) if merges is None else merges)
        super().__init__(config.metadata().updated(vocabulary), self.invented)
        self._optional, self._matrix_type = config.has, matrix_type

    def has(self, name: str) -> bool:
        return name in self._optional or re.sub(r"^blk\.\d+\.", "", name) in self._optional

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.invented.setdefault(name, Tensor("F32", shape))
        return super()._tensor(name, shape)

    def matrix(self, name: str, *shape: int, sensitive: bool = False) -> Matrix:
        self.invented[name] = Tensor(mixed_type(self, self._matrix_type, name, shape[-1]), shape)
        return super().matrix(name, *shape)


def write_random(
    path: Source, config: Config, matrix_type: str = "F32", merges: list[str] | None = None, seed: int = 0
) -> None:
    """Write a model of this shape, initialised as Mamba is for training. `merges` define its vocabulary."""
    require_writable(matrix_type)
    checkpoint = RandomCheckpoint(config, matrix_type, merges)
    with_placeholders(checkpoint)

    def contents(name: str) -> np.ndarray:
        tensor, random = checkpoint.invented[name], np.random.default_rng([seed, zlib.crc32(name.encode())])
        weights = _initial(name, tensor.shape, random).astype(np.float32)
        return gguf.quantize(weights, gguf.GGMLQuantizationType[tensor.type])

    write_gguf(path, checkpoint.metadata, checkpoint.invented, contents)


def abstract_model(
    config: Config, matrix_type: str, mesh: MeshSource | None = None, precision: str = "float32"
) -> Model:
    """Give the shapes and shardings that `load` would give on this mesh."""
    file, devices = RandomCheckpoint(config, matrix_type), None if mesh is None else find_mesh(mesh)
    file.compute_dtype = compute_dtype_for([matrix_type], precision, devices)
    return Placement(devices, abstract=True).fill(with_placeholders(file))


def byte_pair_keys(merges: list[str]) -> dict[str, object]:
    """Give the keys of a vocabulary with an end token, every byte, and a token for each merge."""
    tokens = ["<|endoftext|>", *ALPHABET.values(), *(merge.replace(" ", "") for merge in merges)]
    types = [gguf.TokenType.CONTROL.value] + [gguf.TokenType.NORMAL.value] * (len(tokens) - 1)
    keys = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "token_type": types, "merges": merges}
    special = {"bos_token_id": 0, "eos_token_id": 0, "add_bos_token": False}
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | special).items()}


def _filler_merges(vocabulary_size: int) -> list[str]:
    words = (
        word for size in itertools.count(2) for word in itertools.product(string.ascii_lowercase, repeat=size)
    )
    return [f"{''.join(word[:-1])} {word[-1]}" for word in itertools.islice(words, vocabulary_size - 257)]


def _initial(name: str, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if "norm" in name or name.endswith("ssm_d"):
        return random.uniform(0.9, 1.1, shape)
    if name.endswith((".scale", "rope_freqs.weight")):
        return random.uniform(0.5, 2, shape)
    if name.endswith("ssm_a"):
        return -random.uniform(1, 16, shape)
    if name.endswith("ssm_dt.bias"):
        return np.log(np.expm1(np.exp(random.uniform(math.log(1e-3), math.log(1e-1), shape))))
    return (random.random(shape, np.float32) - 0.5) * math.sqrt(12 / shape[-1])
