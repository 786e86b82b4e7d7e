import concurrent.futures
import dataclasses
import json
import os
import socket

import jax
import pytest

import jssm
from jssm import DEMO, machine
from jssm.cli.processes import join_processes
from jssm.formats.gguf.placing import uses_planes
from jssm.formats.meshes import arrange, mesh_sizes
from tests.files import run_python


@dataclasses.dataclass(frozen=True)
class Gpu:
    id: int
    process_index: int = 0
    slice_index: int = 0
    platform: str = "gpu"
    device_kind: str = "NVIDIA H100"

    def memory_stats(self):
        return {"bytes_limit": 10, "bytes_in_use": 3}


def hosts(*counts):
    """Number each GPU by its host and its place there, as 12 for the third of the second host."""
    return [Gpu(10 * host + i, host, host) for host, count in enumerate(counts) for i in range(count)]


def test_two_processes_give_one_processs_result(tmp_path):
    (tmp_path / "in.txt").write_text("It was\nMr. Darcy\n")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def join(rank):
        files = tmp_path / "in.txt", "-o", tmp_path / "out"
        options = "-n", 6, "-t", 0, "--mesh", "2x2", "--distributed", f"{address},2,{rank}"
        return run_python("-m", "jssm", "batch", *files, *options, JAX_NUM_CPU_DEVICES="2")

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        list(threads.map(join, range(2)))
    texts = [json.loads(line)["text"] for line in (tmp_path / "out").read_text().splitlines()]
    assert texts == [
        each.text for each in jssm.Engine(DEMO).generate(["It was", "Mr. Darcy"], 6, temperature=0)
    ]


def test_naming_a_mesh(tmp_path):
    (tmp_path / "mine.toml").write_text("\ufeffmodel = 3\r\n", "utf-8")
    assert [mesh_sizes(str(name)) for name in ("8x1", "two-replicas", tmp_path / "mine.toml")] == [
        (8, 1),
        (2, 4),
        (1, 3),
    ]
    for name, message in [("2by4", "there is no mesh '2by4'"), ("64x64", "needs more than the")]:
        with pytest.raises(ValueError, match=message):
            jssm.load(DEMO, mesh=name)


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (hosts(4), [[0, 1]]),
        (hosts(4, 4), [[0, 1, 2, 3], [10, 11, 12, 13]]),
        (hosts(4, 4), [[0, 1], [2, 3], [10, 11], [12, 13]]),
        (hosts(4, 4), [[0, 1, 2], [10, 11, 12]]),
        (hosts(2, 2, 2, 2), [[0, 1, 10, 11], [20, 21, 30, 31]]),
        (hosts(3, 3), [[0, 1], [2, 10], [11, 12]]),
        (hosts(4, 2), [[0, 1], [2, 3], [10, 11]]),
        ([Gpu(i, process_index=i, slice_index=i % 2) for i in range(4)], [[0, 2], [1, 3]]),
    ],
)
def test_the_model_axis_stays_within_a_host(gpus, expected):
    mesh = arrange((len(expected), len(expected[0])), gpus)
    assert [[gpu.id for gpu in row] for row in mesh] == expected


def test_a_mesh_leaves_no_process_out():
    with pytest.raises(ValueError, match="as many from each of 2 processes"):
        arrange((1, 3), hosts(4, 4))


@pytest.mark.parametrize("text", ["auto", "127.0.0.1:1,2,0"])
@pytest.mark.parametrize(
    ("variables", "takes_all"),
    [
        ("", False),
        ("SLURM_NTASKS=2 SLURM_STEP_NUM_NODES=2", True),
        ("SLURM_NTASKS=16 SLURM_STEP_NUM_NODES=2", False),
        ("SLURM_NTASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_GPUS_PER_TASK=4", True),
        ("SLURM_NTASKS=2 SLURM_STEP_NUM_NODES=2 JAX_LOCAL_DEVICE_IDS=1", False),
        ("SLURM_NTASKS=2 SLURM_STEP_NUM_NODES=2 OMPI_COMM_WORLD_LOCAL_SIZE=8", False),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=1", True),
    ],
)
def test_a_process_takes_every_gpu_that_is_its_own(monkeypatch, text, variables, takes_all):
    limits = []
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", dict(each.split("=") for each in variables.split()))
        patch.setattr(jax.distributed, "initialize", lambda *_, **given: limits.append(given))
        join_processes(text)
    assert limits == [{"local_device_ids": [] if takes_all else None}]


@pytest.mark.parametrize("by_name", [True, False])
def test_a_cpu_as_the_default_device_of_a_gpu_machine(monkeypatch, by_name):
    cpus = jax.devices()
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: cpus if backend == "cpu" else [Gpu(0)])
    assert uses_planes(None)
    assert machine.free_memory() == 7
    with jax.default_device("cpu" if by_name else cpus[0]):
        weights = jssm.load(DEMO).embedding.weight
    assert not weights.planes
    assert weights.panels.committed  # or a later call would move it to the GPU


@pytest.mark.parametrize("forms", ["tuned", "accelerator"])
def test_weights_go_to_the_default_device_and_states_follow(tiny, tmp_path, forms):
    path, device = tiny("mamba2", "Q8_0"), jax.devices()[3]
    with jax.default_device(device), jssm.kernels.forms(forms):
        model, shapes = jssm.Engine(path).model, jssm.load(path, abstract=True)
    jssm.save_state(tmp_path / "state", model, state := jssm.init_state(model))
    arrays = jax.tree.leaves((model, shapes, state, jssm.load_state(tmp_path / "state", model)))
    assert {each for array in arrays for each in array.sharding.device_set} == {device}
