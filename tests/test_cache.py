"""The cache of compiled code: whatever happens to its files costs only time."""

import concurrent.futures
import os
import pty
import subprocess
import sys

import pytest

import jssm
from jssm import cache
from jssm.benchmark import compare
from jssm.formats.gguf.reader import read_header
from tests.files import ROOT, SHAPES, run_python

PROGRAM = """
import numpy as np
from jssm.cache import keep_compiled_programs
from jssm.kernels import Matrix
keep_compiled_programs()
print(Matrix.from_array(np.eye(2, dtype="f4")) @ np.float32([[1, -1]]))
"""
DAMAGES = [
    lambda data: b"",
    lambda data: data[:40],
    lambda data: data[: len(data) // 4] + bytes(len(data) // 2) + data[len(data) // 4 + len(data) // 2 :],
]


def entries(folder):
    """Each file's inode, which changes when the entry is compiled and written again."""
    return {path: path.stat().st_ino for path in folder.rglob("*") if path.is_file()}


def run_on_a_terminal(folder):
    """What the program says on its standard error."""
    reader, terminal = pty.openpty()
    environment = os.environ | {"JSSM_CACHE_DIR": str(folder)}
    command = [sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, stderr=terminal, env=environment, cwd=ROOT) == b"[[ 1. -1.]]\n"
    os.write(terminal, b".")
    said = os.read(reader, 4096).decode().removesuffix(".")
    os.close(reader)
    os.close(terminal)
    return said


def test_processes_share_a_cache_and_damage_costs_one_compilation(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert "is compiling" in "".join(threads.map(run_on_a_terminal, [tmp_path] * 2))
    assert {path.parent.name for path in entries(tmp_path)} == {"kernels", "xla"}
    for i, path in enumerate(entries(tmp_path)):
        path.write_bytes(DAMAGES[i % 3](path.read_bytes()))
    assert run_on_a_terminal(tmp_path).count("is compiling") == 1
    healed = entries(tmp_path)
    assert (run_on_a_terminal(tmp_path), entries(tmp_path)) == ("", healed)


def test_a_cache_that_cannot_be_made_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    result = run_python("-c", PROGRAM, JSSM_CACHE_DIR=str(tmp_path / "file"))
    assert (result.stdout, result.stderr) == ("[[ 1. -1.]]\n", "")


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_entry_is_absent(tmp_path, damage):
    entries = cache.DiskCache(tmp_path)
    entries.put("key", b"code" * 50)
    (tmp_path / "key").write_bytes(damage((tmp_path / "key").read_bytes()))
    assert entries.get("key") is None


def test_a_read_only_cache_is_read(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    cache.DiskCache(tmp_path).put("old", b"code")
    for name in ("os.utime", "os.mkdir", "pathlib.Path.write_bytes"):
        monkeypatch.setattr(name, refuse)
    entries = cache.DiskCache(tmp_path)
    entries.put("new", b"more")
    assert (entries.get("old"), entries.get("new")) == (b"code", None)


def test_the_least_recently_used_entries_make_room(tmp_path):
    entries = cache.DiskCache(tmp_path, most_bytes=3500)
    for age, key in enumerate("abc"):
        entries.put(key, bytes(1000))
        os.utime(tmp_path / key, (age, age))
    entries.get("a")
    entries.put("d", bytes(1000))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c", "d"]


def test_a_kernel_outside_the_package_is_compiled_again_when_it_changes(tmp_path):
    source = """
import jax.numpy as jnp
from jssm.kernels.cpu.runtime.ffi import Launch, launch
from jssm.kernels.cpu.simd.vectors import load, store
def scale():
    def task(index, buffers):
        store(buffers[1], (0, 0), load(buffers[0], (0, 0), 1, 4) * FACTOR)
    return task
print(launch(scale, Launch(1, 1, [jnp.ones((1, 4))]), jnp.ones((1, 4)))[0][0, 0])
"""
    for factor in ("2.0", "3.0"):
        (tmp_path / "kernel.py").write_text(source.replace("FACTOR", factor))
        assert run_python(tmp_path / "kernel.py").stdout.strip() == factor


def test_a_benchmark_leaves_only_its_file_and_makes_a_damaged_one_again(tmp_path, monkeypatch):
    monkeypatch.setenv("JSSM_CACHE_DIR", str(tmp_path))
    compare.random_file(SHAPES["mamba2"], "Q8_0").write_bytes(b"")
    path = compare.random_file(SHAPES["mamba2"], "Q8_0")
    assert list(entries(tmp_path)) == [path]
    assert read_header(path).tensors["token_embd.weight"].type == "Q8_0"


COMMAND = """
import sys, jssm.cli, jssm.model
mix = jssm.model.Model.mix
jssm.model.Model.mix = lambda *args: print("traced", file=sys.stderr) or mix(*args)
jssm.cli.main(["generate", "It was", "-n", "12", "--temperature", "0"], standalone_mode=False)
print(*{"numba"} & sys.modules.keys(), file=sys.stderr)
"""


def test_a_later_command_does_not_trace_the_model_unless_a_setting_differs(tmp_path):
    shared = cache.cache_folder("")
    for kind in ("kernels", "xla"):  # only to save time
        (shared / kind).mkdir(parents=True, exist_ok=True)
        (tmp_path / kind).symlink_to(shared / kind)
    settings = {}, {}, {"JAX_NUMPY_RANK_PROMOTION": "raise"}
    runs = [run_python("-c", COMMAND, JSSM_CACHE_DIR=str(tmp_path), **each) for each in settings]
    (expected,) = jssm.Engine(jssm.DEMO).generate(["It was"], 12, temperature=0)
    assert [run.stdout for run in runs] == [f"It was{expected.text}\n"] * 3
    assert ["traced" in run.stderr for run in runs] == [True, False, True]
    assert "numba" not in runs[1].stderr


def test_a_kept_program_whose_kernels_have_left_the_cache_is_made_again(tmp_path):
    source = """
import jax, numpy as np
from jssm import kernels, programs
with programs.keep_lowered_programs():
    print(jax.jit(programs.kept(lambda x: kernels.rms_norm(x, x, 0.0)))(np.full(16, 2, "f4"))[0])
"""
    for _ in range(2):
        assert run_python("-c", source, JSSM_CACHE_DIR=str(tmp_path)).stdout == "2.0\n"
        (program,) = (tmp_path / "programs").iterdir()
        for kernel in (tmp_path / "kernels").iterdir():
            if kernel.name.encode() in program.read_bytes():
                kernel.unlink()
        assert len(entries(tmp_path / "kernels")) == 2  # the handler and the pool's helper
