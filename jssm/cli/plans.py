"""The jobs that a row of `batch` asks for, and the record that their results make."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from jssm.cli.batches.columns import Fields, OpenAIRow
from jssm.engine.engine import Engine
from jssm.engine.outputs import NOT_FINITE
from jssm.engine.requests import Completion, Job, joined
from jssm.openai import responses
from jssm.openai.requests import EMBEDDINGS, read_call


class Plan(NamedTuple):
    jobs: list[Job]
    record: Callable[[list[Any]], Fields]  # from the completions of each job in turn, or from their vectors


def of_job(job: Job) -> Plan:
    def record(samples: list[Completion]) -> Fields:
        if cause := _first_error(samples):
            return {"error": cause}
        names = "text", "tokens", "stopped", "logprobs", "top_logprobs"
        fields = [
            {name: value for name in names if (value := getattr(each, name)) is not None} for each in samples
        ]
        return (fields[0] if len(fields) == 1 else {"samples": fields}) | {"prompt_tokens": len(job.tokens)}

    return Plan([job], record)


def of_openai_row(engine: Engine, row: OpenAIRow, defaults: Mapping[str, Any]) -> Plan:
    if not isinstance(row.custom_id, str):
        raise ValueError(f"custom_id must be a string, not {row.custom_id!r:.40}")
    if row.strays:
        raise ValueError(f"the line has a field {row.strays[0]!r:.40}: a parameter belongs in its body")
    if row.method not in ("POST", None):
        raise ValueError(f'method must be "POST", not {row.method!r:.40}')
    call = read_call(engine, row.url, row.body, defaults)
    embeds = call.url == EMBEDDINGS

    def record(results: list[Any]) -> Fields:
        if cause := (None if np.isfinite(results).all() else NOT_FINITE) if embeds else _first_error(results):
            return failure(row, cause, "server_error")
        body = (
            responses.of_embeddings(call, results)
            if embeds
            else responses.of_completions(call, results, engine.detokenizer)
        )
        response = {"status_code": 200, "request_id": responses.unique_id("req_"), "body": body}
        return {"id": responses.unique_id("batch_req_"), "response": response, "error": None}

    return Plan(call.jobs, record)


def failure(prompt: object, cause: str, code: str = "invalid_request") -> Fields:
    """Give the record of a row that failed, in the row's own protocol."""
    if not isinstance(prompt, OpenAIRow):
        return {"error": cause}
    return {
        "id": responses.unique_id("batch_req_"),
        "response": None,
        "error": {"code": code, "message": cause},
    }


def _first_error(completions: Iterable[Completion]) -> str | None:
    return next((each.error for each in completions if each.error), None)


def run(engine: Engine, plans: Iterable[Plan]) -> Iterator[tuple[int, Fields | None]]:
    """Give each plan's index with its record, and with None now and then while it runs."""
    owners: dict[int, tuple[int, Plan]] = {}  # of each running job
    # By plan, and then by job and sample.
    results: dict[int, dict[tuple[int, int], object]] = collections.defaultdict(dict)
    numbers = itertools.count()

    def jobs() -> Iterator[Job]:
        for index, plan in enumerate(plans):
            for job in plan.jobs:
                owners[next(numbers)] = index, plan
                yield job

    for number, result in joined(engine.run_jobs(jobs())):
        index, plan = owners[number]
        if result is not None:
            results[index][number, result.sample if isinstance(result, Completion) else 0] = result
        if len(results[index]) < len(plan.jobs) * plan.jobs[0].settings.n:
            yield index, None
            continue
        done = results.pop(index)
        for number in {number for number, _ in done}:
            del owners[number]
        yield index, plan.record([done[key] for key in sorted(done)])
