"""Choosing which implementations run, and finding out which did."""

import contextlib
import os
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

FORMS = "tuned", "plain", "accelerator", "pallas"


def _known_forms(name: str, setting: str) -> str:
    if name not in FORMS:
        raise ValueError(f"there are no forms called {name!r}: give {setting} one of {', '.join(FORMS)}")
    return name


current_forms = jax.make_user_context(_known_forms(os.environ.get("JSSM_FORMS") or "tuned", "JSSM_FORMS"))

state_kept = jax.make_user_context(False)
"""A hint, as `with state_kept(True)`: the caller keeps the old state, so an update in place costs a copy."""

exported_for_this_host = jax.make_user_context(False)
"""Within this, `jax.export` keeps the CPU's kernels. Whoever runs the program must register them."""


def forms(name: str) -> contextlib.AbstractContextManager[object]:
    """Choose the kernels' implementations within this context. `JSSM_FORMS` does the same.

    tuned        those for the platform: the default
    plain        the `jax.numpy` references
    accelerator  those in plain XLA that a GPU or TPU gets, even on a CPU; `load` packs weights for them too
    pallas       the same, with the Pallas kernels for Hopper GPUs and TPUs, which have not yet run on one
    """
    return current_forms(_known_forms(name, "forms"))


class Choice(NamedTuple):
    operation: str
    shapes: str  # of its operands
    implementation: str  # "cpu", "gpu", "tpu", "xla" or "reference"


def implementations(
    function: Callable[..., object], *args: object, platform: str | None = None
) -> list[Choice]:
    """List the implementation that each operation of `function(*args)` gets. Nothing is compiled or run.

    Each choice has an `operation`, its operands' `shapes`, and the `implementation`: "cpu", "gpu", "tpu",
    "xla" or "reference". `platform` is "cpu", "cuda" or "tpu"; by default, that of the arguments.
    """
    lowered = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,) if platform else None)
    found = re.findall(r"<(\w+) ([^<>]*) by (\w+)>", lowered.as_text(debug_info=True))
    return [Choice(*each) for each in dict.fromkeys(found)]


def labelled(
    operation: str, operands: Sequence[jax.Array], implementation: str
) -> contextlib.AbstractContextManager[object]:
    """Name the operations traced within, for `implementations` and for a profiler."""
    shapes = " ".join("x".join(map(str, each.shape)) for each in operands if each.shape)
    return jax.named_scope(f"<{operation} {shapes} by {implementation}>")
