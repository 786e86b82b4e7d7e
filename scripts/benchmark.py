"""Time jssm beside llama.cpp on random-weight files, and print the tables of docs/performance.md.

    python scripts/benchmark.py headline --chart docs/ratios.png
    python scripts/benchmark.py types 8-bit sweep
    taskset -c 0 python scripts/benchmark.py headline

Install llama-cpp-python from source, so that it is compiled for this processor.
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from jssm.benchmark.compare import Result, compare, random_file, thread_count
from jssm.benchmark.workloads import HEADLINE, SWEEP, Workload
from jssm.formats.configs import Config, configs


@dataclasses.dataclass(frozen=True)
class Case:
    shape: Config
    file_type: str
    activation_bits: int = 16

    def __str__(self) -> str:
        return f"{self.shape.name} {self.file_type}" + (", 8-bit" if self.activation_bits == 8 else "")


def reshaped(shape: Config, name: str, keys: dict[str, Any]) -> Config:
    return dataclasses.replace(shape, name=f"{shape.name}-{name}", keys=shape.keys | keys)


def first_layers(shape: Config, count: int) -> Config:
    """Cut a large model short, which keeps the shapes of its matrices."""
    by_layer = {key: value[:count] for key, value in shape.keys.items() if isinstance(value, list | tuple)}
    return reshaped(shape, f"{count}-layers", {"block_count": count} | by_layer)


MAMBA, MAMBA2, PLAMO = (configs()[name] for name in ("mamba-130m", "mamba2-130m", "plamo-2-1b"))
GRANITE, FALCON, TINY, NEMOTRON = (
    configs()[name]
    for name in ("granite-4.0-h-350m", "falcon-h1-0.5b", "granite-4.0-h-tiny", "nemotron-h-4b")
)
SHORT_PLAMO, QUANTIZED = first_layers(PLAMO, 4), ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")
PREFILL, DECODE = ({name: HEADLINE[name]} for name in ("prefill 512", "decode"))
SUITES: dict[str, tuple[list[Case], Mapping[str, Workload]]] = {
    "headline": (
        [
            *(Case(shape, "Q8_0") for shape in (MAMBA, MAMBA2)),
            *(Case(shape, "Q4_K_M") for shape in (MAMBA2, GRANITE, PLAMO, NEMOTRON)),
        ],
        HEADLINE,
    ),
    "types": ([Case(SHORT_PLAMO, each) for each in ("BF16", "F16", *QUANTIZED)], PREFILL | DECODE),
    "8-bit": ([Case(SHORT_PLAMO, each, 8) for each in QUANTIZED], PREFILL),
    "sweep": ([Case(MAMBA2, "Q8_0"), Case(SHORT_PLAMO, "Q4_K_M")], SWEEP),
    "hybrids": ([Case(shape, "Q4_K_M") for shape in (FALCON, first_layers(TINY, 10))], HEADLINE),
    "rare-types": (
        [Case(MAMBA2, each) for each in ("Q3_K_M", "Q2_K", "IQ4_XS", "IQ4_NL", "IQ3_S", "TQ1_0")],
        HEADLINE,
    ),
    "shapes": (
        [
            Case(MAMBA, "Q4_K_M"),
            Case(configs()["mamba2-370m"], "Q4_K_M"),
            Case(reshaped(MAMBA2, "8-groups", {"ssm.group_count": 8}), "Q8_0"),
            Case(reshaped(MAMBA2, "heads-of-32", {"ssm.time_step_rank": 48}), "Q8_0"),
            Case(reshaped(MAMBA2, "heads-of-128", {"ssm.time_step_rank": 12}), "Q8_0"),
        ],
        HEADLINE,
    ),
}


def cell(result: Result) -> str:
    text = f"**{result.ratio:.2f}x** {result.tokens_per_second:.0f} / {result.peer_tokens_per_second:.0f}"
    if result.bandwidth:
        return f"{text}, {result.bandwidth_share:.0%} of {result.bandwidth / 1e9:.0f} GB/s"
    if peak := result.peak_operations_per_second:
        return f"{text}, {result.operations_per_second / peak:.0%} of {peak / 1e9:.0f} GOP/s"
    return text


def print_table(rows: list[list[str]]) -> None:
    for row in (rows[0], ["---"] * len(rows[0]), *rows[1:]):
        print(f"| {' | '.join(row)} |", flush=True)


def draw(results: dict[str, list[Result]], path: Path) -> None:
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(
        1, len(HEADLINE), sharex=True, sharey=True, figsize=(9, 2.6), layout="constrained"
    )
    for panel, column in zip(panels, zip(*results.values(), strict=True), strict=True):
        bars = panel.barh(list(results), [result.ratio for result in column], color="#3b6ea5")
        panel.bar_label(bars, fmt="%.1fx", padding=3)
        panel.axvline(1, color="black", linewidth=1)
        panel.set_title(column[0].workload)
        panel.margins(x=0.15)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel(f"speed relative to llama.cpp, on {thread_count()} threads", fontsize="medium")
    figure.savefig(path, dpi=110)


@click.command(help=__doc__)
@click.argument("suites", type=click.Choice(list(SUITES)), nargs=-1, required=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--chart", type=click.Path(path_type=Path), help="Draw the headline ratios here.")
def main(suites: tuple[str, ...], rounds: int, chart: Path | None) -> None:
    for suite in suites:
        (cases, workloads), results = SUITES[suite], {}
        for case in cases:
            click.echo(f"timing {case}", err=True)
            path = random_file(case.shape, case.file_type)
            results[str(case)] = list(compare(path, workloads, rounds, case.activation_bits))
        rows = [["", *workloads], *([name, *map(cell, row)] for name, row in results.items())]
        print(f"\n{suite}, on {thread_count()} threads\n")
        print_table(rows if len(workloads) <= len(HEADLINE) else list(map(list, zip(*rows, strict=True))))
        if chart and suite == "headline":
            draw(results, chart)


if __name__ == "__main__":
    main()
