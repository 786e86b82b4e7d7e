"""Reading weights for accelerators, and getting their bytes back."""

import concurrent.futures
import dataclasses
import json
import socket
import tracemalloc

import jax
import numpy as np
import psutil
import pytest

import jssm
from jssm.architectures import with_placeholders
from jssm.architectures.synthetic import RandomCheckpoint, abstract_model
from jssm.formats.configs import configs
from jssm.formats.gguf import packing
from jssm.formats.gguf.checkpoint import Placeholder
from jssm.formats.gguf.fingerprint import fingerprint
from jssm.formats.gguf.placing import Placement
from jssm.formats.gguf.planes import to_planes
from jssm.formats.gguf.reader import Tensor
from jssm.formats.gguf.weights import LEAST_GAP, read_rows
from jssm.formats.gguf.writer import stored_bytes
from jssm.formats.meshes import find_mesh
from jssm.kernels import Matrix
from jssm.layers.linear import Linear
from jssm.machine import borrow_on_host
from jssm.pytree import pytree
from tests import files

counts_reads = pytest.mark.skipif(not psutil.LINUX, reason="only Linux counts the bytes that a process reads")

ONE_OF_TWO_PROCESSES = """
import json, sys, jax, jssm, psutil
from jssm.formats.gguf.fingerprint import fingerprint
path, address, rank = sys.argv[1:]
jax.distributed.initialize(address, 2, int(rank), cluster_detection_method="deactivate")
def load(**options):
    before = psutil.Process().io_counters().read_chars
    return jssm.load(path, mesh="1x2", **options), psutil.Process().io_counters().read_chars - before
load()  # which imports what it needs
(_, header), (model, whole) = load(abstract=True), load()
print(json.dumps([whole - header, fingerprint(model)]))
"""


@pytest.fixture
def small_slabs(monkeypatch):
    for module in ("shards", "weights", "writer"):
        monkeypatch.setattr(f"jssm.formats.gguf.{module}.SLAB", 3 * 1024)


def placeholder_for(path, tensor_type, rows, columns):
    """Write a tensor alone in a file, and give its bytes too."""
    data, shape = files.random_rows(tensor_type, rows, columns), (rows, columns)
    path.write_bytes(data)
    return Placeholder("tensor", Tensor(tensor_type, shape, path=path, offset=0), shape, shape), data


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


@pytest.mark.parametrize("mesh", ["2x4", "1x8"])  # on the second, a shard has half of a block of 256
@pytest.mark.parametrize("names", [("channels",), (None, "channels")], ids=["rows", "columns"])
@pytest.mark.parametrize("tensor_type", ["BF16", "Q5_0", "Q4_K"])
def test_shards_make_up_the_matrix(tmp_path, small_slabs, tensor_type, names, mesh):
    @pytree
    class Layer:
        linear: Linear = dataclasses.field(metadata={"axes": names})

    placeholder, data = placeholder_for(tmp_path / "tensor", tensor_type, 16, 1024)
    layer = Layer(Linear(Matrix(placeholder, placeholder.shape, packing.layout_of(tensor_type))))
    matrix = Placement(find_mesh(mesh)).fill(layer).linear.weight
    assert matrix.planes[0].codes.sharding.spec[len(names) - 1] == "model"
    for found, expected in zip(*map(jax.tree.leaves, (matrix, to_planes(tensor_type, data))), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    assert stored_bytes(borrow_on_host(matrix), tensor_type).tobytes() == data.tobytes()


@counts_reads
def test_columns_are_skipped_in_long_rows(tmp_path):
    placeholder, data = placeholder_for(tmp_path / "tensor", "F16", 8, LEAST_GAP)
    for columns, share in [(range(LEAST_GAP // 2, LEAST_GAP), 0.5), (range(8, LEAST_GAP - 8), 1)]:
        before = psutil.Process().io_counters().read_chars
        rows = read_rows(placeholder, 2, 7, columns)
        count = psutil.Process().io_counters().read_chars - before
        assert count == pytest.approx(share * data[2:7].nbytes, abs=1000)  # asking reads a little too
        np.testing.assert_array_equal(rows, data[2:7, 2 * columns.start : 2 * columns.stop])


@counts_reads
def test_each_process_reads_its_own_rows_and_all_agree_on_the_fingerprint(tmp_path):
    shape = dataclasses.replace(files.SHAPES["mamba2"], vocabulary_size=10_000)  # nearly all is the embedding
    files.write_random(path := tmp_path / "model", shape, "Q4_0")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def join(rank):
        result = files.run_python("-c", ONE_OF_TWO_PROCESSES, path, address, rank, JAX_NUM_CPU_DEVICES="1")
        return json.loads(result.stdout.splitlines()[-1])

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        counts, digests = zip(*threads.map(join, range(2)), strict=True)
    model = jssm.load(path)
    size = sum(each.tensor.nbytes for each in model.origin.placeholders)
    assert all(0.5 * size < count < 0.6 * size for count in counts)
    assert set(digests) == {fingerprint(model)}


@pytest.mark.parametrize("mesh", [None, "1x2"])
def test_the_fingerprint_is_of_the_weights_and_not_the_file(tiny, tmp_path, small_slabs, mesh):
    (path := tmp_path / "model").write_bytes(tiny("granite-moe", "Q4_0").read_bytes())
    expected, model = fingerprint(jssm.load(path)), jssm.load(path, mesh=mesh)
    path.unlink()
    assert fingerprint(model) == expected

    def first_byte_changed(array):
        array = np.array(array)
        array.view(np.uint8).flat[0] ^= 1
        return array

    embedding = jax.tree.map(first_byte_changed, model.embedding)
    assert fingerprint(dataclasses.replace(model, embedding=embedding)) != expected


def test_the_fingerprint_holds_no_copy_of_the_model(tmp_path):
    shape = files.SHAPES["mamba2"]
    keys = shape.keys | {"block_count": 16, "embedding_length": 256}
    files.write_random(path := tmp_path / "model", dataclasses.replace(shape, keys=keys))
    model = jssm.load(path, mesh="1x2")
    tracemalloc.start()
    try:
        fingerprint(model)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4
