"""Both sides in turn, round after round, so that a busy machine slows them alike."""

import concurrent.futures
import contextlib
import dataclasses
import importlib.util
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax

from jssm.architectures.synthetic import write_random
from jssm.benchmark import arithmetic, bandwidth, ours, peer
from jssm.benchmark.workloads import Workload
from jssm.cache import cache_folder, mark_used, trim
from jssm.engine.engine import Engine
from jssm.errors import ModelError
from jssm.formats.configs import Config
from jssm.formats.gguf.reader import read_header
from jssm.machine import default_device, thread_count

SETTLE_SECONDS = 0.05  # lets the other side's threads stop spinning
MOST_FILE_BYTES = 8 << 30  # of random files in the cache folder


@dataclasses.dataclass(frozen=True)
class Result:
    """Medians over the rounds."""

    workload: str
    tokens_per_second: float
    peer_tokens_per_second: float | None
    operations_per_second: float
    bandwidth: float | None  # bytes per second; measured for one-sequence decode
    bandwidth_share: float | None
    peak_operations_per_second: float | None  # of a bare loop of the dot instruction; measured for prefill

    @property
    def ratio(self) -> float | None:
        return self.peer_tokens_per_second and self.tokens_per_second / self.peer_tokens_per_second


def has_peer() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


def peer_process() -> concurrent.futures.Executor:
    return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), peer.follow_parent)


def random_file(shape: Config, file_type: str) -> Path:
    """Give a file of random weights, made once and kept in the cache folder."""
    path = cache_folder("benchmark") / f"{shape.name}-{file_type}.gguf"
    with contextlib.suppress(ModelError):  # it is absent or damaged
        read_header(path)
        mark_used(path)
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        made = f"{folder}/made"
        if has_peer() and file_type not in ("F32", "F16"):  # for the mix of types that real files have
            write_random(f"{folder}/halves", shape, "F16")
            with peer_process() as process:
                process.submit(peer.quantize, f"{folder}/halves", made, file_type).result()
        else:
            write_random(made, shape, file_type)
        os.replace(made, path)
    trim(path.parent, MOST_FILE_BYTES)
    return path


def compare(
    path: Path,
    workloads: Mapping[str, Workload],
    rounds: int,
    activation_bits: int = 16,
    with_peer: bool = True,
) -> Iterator[Result]:
    # llama.cpp knows no sliding window, so neither side has one.
    engine = Engine(path, activation_bits=activation_bits, sliding_window=0)
    token_bytes, on_cpu = ours.bytes_read_per_token(engine.model), default_device().platform == "cpu"
    with peer_process() as process:
        for name, work in workloads.items():
            sides = {"ours": ours.runs(engine, work)}
            if with_peer:
                arguments = str(path), work, thread_count()
                sides["peer"] = (
                    process.submit(peer.seconds, *each).result() for each in itertools.repeat(arguments)
                )
            if on_cpu and work.sequences == 1 < work.calls:
                sides["memory"] = bandwidth.runs(token_bytes)
            if on_cpu and work.length > 1:
                sides["arithmetic"] = arithmetic.runs(activation_bits)
            medians = in_turn(sides, rounds)
            speed, memory = work.tokens / medians["ours"], medians.get("memory")
            operations = ours.operations_per_token(
                engine.model, with_head=work.all_logits or work.length == 1
            )
            peer_speed = work.tokens / medians["peer"] if with_peer else None
            share, peak = memory and speed * token_bytes / memory, medians.get("arithmetic")
            yield Result(name, speed, peer_speed, speed * operations, memory, share, peak)


def timed(work: Callable[..., object], *arguments: object, **options: object) -> Iterator[float]:
    """Give the seconds of one call after another."""
    while True:
        started = time.perf_counter()
        jax.block_until_ready(work(*arguments, **options))
        yield time.perf_counter() - started


def in_turn(sides: Mapping[str, Iterator[float]], rounds: int) -> dict[str, float]:
    figures: dict[str, list[float]] = {name: [] for name in sides}
    for _, name in itertools.product(range(1 + rounds), sides):
        time.sleep(SETTLE_SECONDS)
        figures[name].append(next(sides[name]))
    return {name: statistics.median(each[1:]) for name, each in figures.items()}
