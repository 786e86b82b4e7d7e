"""Training to the end, with a progress bar, held-out losses and checkpoints."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

import jax
from tqdm import tqdm

from jssm.machine import agreed
from jssm.model import Model
from jssm.tuning.batches import Batches
from jssm.tuning.training import Progress, Recipe, advance, mean_loss

CHECKPOINT_SECONDS = 60
REPORTS = 4


def train(
    recipe: Recipe,
    model: Model,
    progress: Progress,
    batches: Batches,
    held_out: Batches,
    save: Callable[[Progress], None],
    quiet: bool,
) -> Progress:
    """Go on from `progress` until the last step, Ctrl-C or SIGTERM. It is saved whichever comes."""
    is_first, losses = not jax.process_index(), list[float]()

    def report() -> None:
        means = {"training": sum(losses) / len(losses)} if losses else {}
        means |= {"held-out": mean_loss(recipe.method, model, progress.trained, held_out)} if held_out else {}
        if is_first and means:
            listed = ", ".join(f"{name} loss {mean:.4f}" for name, mean in means.items())
            tqdm.write(f"step {progress.step} of {recipe.steps}: {listed}", sys.stdout)
            sys.stdout.flush()
        losses.clear()

    report()
    saved_at = time.monotonic()
    hidden = True if quiet or not is_first else None  # None hides it unless on a terminal
    bar = tqdm(total=recipe.steps, initial=progress.step, unit="step", disable=hidden)
    with bar, _noting_signals() as stop:
        while progress.step < recipe.steps:
            progress, loss = advance(recipe, model, batches, progress)
            losses.append(loss)
            bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            bar.update()
            stops = agreed(int(stop.is_set()))
            is_late = agreed(time.monotonic() - saved_at) > CHECKPOINT_SECONDS
            reports = progress.step * REPORTS % recipe.steps < REPORTS  # it has just passed a quarter
            if stops or is_late or reports:
                save(progress)
                saved_at = time.monotonic()
            if stops:
                break
            if reports:
                report()
    return progress


@contextlib.contextmanager
def _noting_signals() -> Iterator[threading.Event]:
    """Note the first Ctrl-C or SIGTERM, so that a step can end and be saved. A second acts at once."""
    stop = threading.Event()
    earlier = {each: signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)}

    def restore() -> None:
        for each, handler in earlier.items():
            signal.signal(each, handler)

    def note(*_: object) -> None:
        stop.set()
        restore()

    for each in earlier:
        signal.signal(each, note)
    try:
        yield stop
    finally:
        restore()
