"""Check this machine's accelerator, and say how much of it jssm uses. Needs no network.

    python scripts/check_device.py
    python scripts/check_device.py --mesh 1x4 --shape mamba2-2.7b --forms pallas

It measures the bandwidth and the matrix rate. Then, for XLA's forms and for Pallas's, it times prefill and
decode as shares of them, times single operations, and checks results. Each form has an even share of
--minutes, and what would start after that is skipped.
"""

import functools
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import click
import jax

sys.path.insert(0, str(Path(__file__).parents[1]))

from jssm import kernels
from jssm.cache import keep_compiled_programs
from jssm.formats.configs import configs
from scripts.device import errors, speeds

Task = tuple[str, Callable[[], Iterable[str]]]
ModelSpeeds = Callable[[str], Iterable[str]]  # from the type of its matrices
FORMS = {"xla": "accelerator", "pallas": "pallas"}


def verdict(check: errors.Check) -> Iterator[str]:
    error = check.error()
    yield f"{'ok' if error <= check.tolerance else 'FAILED'}, error {error:.1e}"


def tasks(
    form: str, folder: Path, mesh: str | None, of_model: ModelSpeeds, sizes: speeds.Sizes
) -> Iterator[Task]:
    """List what to run, with what matters most first. Pallas's kernels are checked before they are timed."""
    checks = (errors.of_pallas if form == "pallas" else errors.of_xla)(folder, mesh)
    verdicts = ((each.name, functools.partial(verdict, each)) for each in checks)
    if form == "pallas":
        yield from verdicts
    for matrix_type in ("BF16", "Q4_0"):
        yield matrix_type, functools.partial(of_model, matrix_type)
    for operation in (speeds.scans, speeds.experts, speeds.attention, speeds.gradients):
        yield operation.__name__, functools.partial(operation, sizes.prompt)
    if form == "xla":
        yield "sampling", functools.partial(speeds.sampling, 4 * sizes.batch)
        yield from verdicts


def lines_of(task: Callable[[], Iterable[str]], deadline: float) -> Iterator[str]:
    try:
        yield from task() if time.monotonic() < deadline else ["SKIPPED"]
    except Exception as failure:  # one form that does not compile must not hide the others
        yield f"FAILED: {failure!r:.300}"


@click.command(help=__doc__)
@click.option("--mesh", help="Such as 1x4.  [default: one device]")
@click.option(
    "--shape", type=click.Choice(list(configs())), help="[default: mamba2-2.7b; on a CPU, mamba2-130m]"
)
@click.option("--forms", type=click.Choice(list(FORMS)), help="[default: both]")
@click.option(
    "--precision", type=click.Choice(["bfloat16", "float32"]), default="bfloat16", show_default=True
)
@click.option("--minutes", default=7.0, show_default=True)
def main(mesh: str | None, shape: str | None, forms: str | None, precision: str, minutes: float) -> None:
    keep_compiled_programs()  # a second run gets further
    started, device, passed = time.monotonic(), jax.devices()[0], True
    on_cpu, chosen = device.platform == "cpu", [forms] if forms else list(FORMS)
    shape = shape or ("mamba2-130m" if on_cpu else "mamba2-2.7b")
    print(f"{jax.device_count()} x {device.device_kind}, JAX {jax.__version__}, {shape}", flush=True)
    bandwidth, rate = ceilings = speeds.Ceilings.measured(1024 if on_cpu else 8192)
    print(f"one device reads {bandwidth / 1e9:,.0f} GB/s and multiplies at {rate / 1e12:,.2f} TFLOP/s")
    sizes = speeds.Sizes(prompt=128, batch=2) if on_cpu else speeds.Sizes(prompt=2048, batch=64)

    def of_model(matrix_type: str) -> Iterable[str]:
        return speeds.whole_model(shape, matrix_type, mesh, precision, sizes, ceilings)

    for turn, form in enumerate(chosen, 1):
        with kernels.forms(FORMS[form]), tempfile.TemporaryDirectory() as folder:
            for name, task in tasks(form, Path(folder), mesh, of_model, sizes):
                for line in lines_of(task, started + 60 * minutes * turn / len(chosen)):
                    passed &= not line.startswith(("FAILED", "SKIPPED"))
                    print(f"{form}, {name}: {line}", flush=True)
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
