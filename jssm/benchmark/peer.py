"""llama.cpp, through llama-cpp-python. These functions run in a process of their own, without JAX."""

import ctypes
import functools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from jssm.benchmark.workloads import STRIDE, Workload

MAX_BATCH = 2048


def follow_parent() -> None:
    """End when the benchmark does, however it ends."""

    def watch(parent: Any) -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=watch, args=[multiprocessing.parent_process()], daemon=True).start()


@functools.cache
def _llama() -> Any:
    import llama_cpp

    llama_cpp.llama_backend_init()
    llama_cpp.silence = llama_cpp.llama_log_callback(lambda *_: None)  # kept alive with the module
    llama_cpp.llama_log_set(llama_cpp.silence, None)
    return llama_cpp


def quantize(source: str, target: str, file_type: str) -> None:
    llama = _llama()
    settings = llama.llama_model_quantize_default_params()
    settings.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{file_type}", None) or -1
    if llama.llama_model_quantize(source.encode(), target.encode(), ctypes.byref(settings)):
        raise ValueError(f"llama.cpp cannot quantize to {file_type}")


@functools.cache
def _model(path: str) -> Any:
    model = _llama().llama_model_load_from_file(path.encode(), _llama().llama_model_default_params())
    if not model:
        raise ValueError(f"llama.cpp cannot load {path}")
    return model


def _decode(context: Any, entries: list[tuple[int, int, int, bool]]) -> None:
    """Each entry is a token, its sequence, its position, and whether its logits are wanted."""
    llama = _llama()
    batch = llama.llama_batch_init(len(entries), 0, 1)
    batch.n_tokens = len(entries)
    for i, entry in enumerate(entries):
        batch.token[i], batch.seq_id[i][0], batch.pos[i], batch.logits[i] = entry
        batch.n_seq_id[i] = 1
    failed = llama.llama_decode(context, batch)
    llama.llama_synchronize(context)
    llama.llama_batch_free(batch)
    if failed:
        raise ValueError(f"llama.cpp failed on a batch of {len(entries)} tokens")


def _feed(context: Any, work: Workload, start: int, length: int) -> None:
    entries = [
        ((STRIDE * row + position) % 256, row, position, work.all_logits or position == start + length - 1)
        for row in range(work.sequences)
        for position in range(start, start + length)
    ]
    for first in range(0, len(entries), MAX_BATCH):
        _decode(context, entries[first : first + MAX_BATCH])


def _context(path: str, sequences: int, capacity: int, threads: int) -> Any:
    llama = _llama()
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = sequences * (capacity + 256), sequences
    settings.n_threads = settings.n_threads_batch = threads
    return llama.llama_init_from_model(_model(path), settings)


def serve(path: str, requests: list[tuple[list[int], int]], sequences: int, threads: int) -> float:
    """Seconds to give each prompt so many greedy tokens, refilling sequences as llama.cpp's server does."""
    llama, waiting = _llama(), requests[::-1]
    context = _context(path, sequences, max(len(prompt) + count for prompt, count in requests), threads)
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(_model(path)))
    rows: dict[int, tuple[list[int], int, int]] = {}  # its tokens, how many are fed, and its final length
    started = time.perf_counter()
    while waiting or rows:
        entries: list[tuple[int, int, int, bool]] = []
        for row in range(sequences):
            if row not in rows and waiting:
                prompt, count = waiting.pop()
                rows[row] = list(prompt), 0, len(prompt) + count
            if row in rows:
                tokens, fed, total = rows[row]
                end = min(len(tokens), fed + MAX_BATCH - len(entries) - (sequences - row - 1))
                entries += [(tokens[i], row, i, i == len(tokens) - 1) for i in range(fed, end)]
                rows[row] = tokens, end, total
        _decode(context, entries)
        for i, (_, row, _, wanted) in enumerate(entries):
            if wanted:
                tokens, _, total = rows[row]
                tokens.append(
                    int(np.ctypeslib.as_array(llama.llama_get_logits_ith(context, i), (size,)).argmax())
                )
                if len(tokens) == total:
                    del rows[row]
                    llama.llama_memory_seq_rm(llama.llama_get_memory(context), row, -1, -1)
    elapsed = time.perf_counter() - started
    llama.llama_free(context)
    return elapsed


def _runs(path: str, work: Workload, threads: int) -> Iterator[float]:
    llama, context = _llama(), _context(path, work.sequences, work.capacity, threads)
    try:
        _feed(context, work, 0, work.context)
        saved = (ctypes.c_uint8 * llama.llama_state_get_size(context))()
        llama.llama_state_get_data(context, saved, len(saved))
        while True:
            llama.llama_memory_clear(llama.llama_get_memory(context), True)
            llama.llama_state_set_data(context, saved, len(saved))
            started = time.perf_counter()
            for call in range(work.calls):
                _feed(context, work, work.context + call * work.length, work.length)
            yield time.perf_counter() - started
    finally:
        llama.llama_free(context)


_latest_runs = functools.lru_cache(maxsize=1)(_runs)


def seconds(path: str, work: Workload, threads: int) -> float:
    """Time one more run of a workload."""
    return next(_latest_runs(path, work, threads))
