"""`jssm batch`."""

import dataclasses
import functools
from typing import Any

import click
from click.core import ParameterSource

from jssm.cli import options

ALWAYS_DIGESTED = "sampling", "max_new_tokens", "seed", "stop", "logprobs", "keep_state"
"""Any other setting is in a record's digest only if it is used, so that stored records still match."""


@click.command()
@options.files
@options.loading
@options.framing
@options.generation
@click.option("--logprobs", is_flag=True, help="Also give each new token's log-probability.")
@click.option("--top-logprobs", type=int, metavar="K", help="Also give the K likeliest tokens at each step.")
@click.option("--samples", type=int, metavar="N", help="Complete each prompt N times: the setting n.")
@click.option(
    "--batch-size", type=click.IntRange(min=1), help="[default: what is fastest and fits in memory]"
)
def batch(
    loading: options.Values,
    framing: options.Values,
    generation: options.Values,
    logprobs: bool,
    top_logprobs: int | None,
    samples: int | None,
    batch_size: int | None,
    column: str | None,
    **files: Any,
) -> None:
    """Complete each prompt in FILE, or in standard input, and write JSON Lines in the same order.

    A row is a line of plain text, or has "prompt", "tokens" or "messages". Its settings, such as
    "max_new_tokens", override the options here, and its other columns are copied to its record.
    A line of OpenAI's batch file gets a record in OpenAI's form.
    """
    from jssm.cli import jobs, plans
    from jssm.cli.batches.columns import Columns, Fields, OpenAIRow
    from jssm.cli.tasks import Work
    from jssm.engine.requests import SETTINGS, Settings, overridden

    frame, framing = options.chat_framing(generation), options.given(framing)
    settings = options.given(generation | {"n": samples, "top_logprobs": top_logprobs}) | {
        "logprobs": logprobs
    }
    usual = dataclasses.asdict(Settings())
    checked = {
        name: value
        for name, value in dataclasses.asdict(Settings.of(**settings)).items()
        if name in ALWAYS_DIGESTED or value != usual[name]
    }
    engine = options.engine(loading, batch_size=batch_size)

    def prepare(prompt: Any, own: Fields) -> plans.Plan:
        if isinstance(prompt, OpenAIRow):
            if isinstance(body := prompt.body, dict) and isinstance(body.get("messages"), list):
                prompt = prompt._replace(body=body | {"messages": frame(body["messages"])})
            return plans.of_openai_row(engine, prompt, own)
        if ours := {"state", "keep_state"} & own.keys():
            raise ValueError(f"a row cannot set {ours.pop()!r}: if it is data, name it otherwise")
        return plans.of_job(engine.prepare(frame(prompt), **overridden(settings | framing, own)))

    source_of = click.get_current_context().get_parameter_source
    typed = {
        name: value
        for name, value in (settings | framing).items()
        if source_of(name) != ParameterSource.DEFAULT
    }
    work = Work(
        engine,
        loading,
        Columns((column,) if column else ("prompt", "tokens", "messages"), (*SETTINGS, "state"), typed),
        options=["batch", checked, frame(""), framing],
        first_version_options=None if framing else [checked | {"seed": checked["seed"] or 0}, frame("")],
        prepare=prepare,
        run=functools.partial(plans.run, engine),
        seeds_repeats=checked["seed"] is None,
    )
    jobs.process(work, **files)
