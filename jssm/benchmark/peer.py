"""llama.cpp, through llama-cpp-python. These functions run in a process of their own, without JAX."""

import ctypes
import functools
import time
from collections.abc import Iterator
from typing import Any

from jssm.benchmark.workloads import STRIDE, Workload

MAX_BATCH = 2048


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


def _feed(context: Any, work: Workload, start: int, length: int) -> None:
    llama = _llama()
    entries = [(row, position) for row in range(work.sequences) for position in range(start, start + length)]
    for first in range(0, len(entries), MAX_BATCH):
        part = entries[first : first + MAX_BATCH]
        batch = llama.llama_batch_init(len(part), 0, 1)
        batch.n_tokens = len(part)
        for i, (row, position) in enumerate(part):
            batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0] = (
                (STRIDE * row + position) % 256,
                position,
                1,
                row,
            )
            batch.logits[i] = work.all_logits or position == start + length - 1
        failed = llama.llama_decode(context, batch)
        llama.llama_synchronize(context)
        llama.llama_batch_free(batch)
        if failed:
            raise ValueError(f"llama.cpp failed on {work}")


def _runs(path: str, work: Workload, threads: int) -> Iterator[float]:
    llama = _llama()
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = work.sequences * (work.capacity + 256), work.sequences
    settings.n_threads = settings.n_threads_batch = threads
    context = llama.llama_init_from_model(_model(path), settings)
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
