"""A run's progress as a safetensors file, which only the same run may resume or replace."""

import json
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
import xxhash

from jssm.formats.replacing import replacing
from jssm.machine import to_host
from jssm.pytree import dotted
from jssm.tuning.training import Progress

FORMAT = "jssm tuning checkpoint 1"

Facts = Mapping[str, object]
"""Whatever decides a run's result, by the name that a user knows it by."""


def save_checkpoint(path: Path, facts: Facts, progress: Progress) -> None:
    """With several processes, all must call this, and the first writes."""
    leaves = jax.tree.leaves_with_path(to_host(progress))
    arrays = {dotted(name): np.asarray(leaf, order="C") for name, leaf in leaves}
    about = {"format": FORMAT, "facts": json.dumps(facts)}
    if not jax.process_index():
        with replacing(path) as temporary:
            safetensors.numpy.save_file(arrays, temporary, about | {"checksum": _checksum(arrays, about)})


def load_checkpoint(path: Path, facts: Facts, start: Progress) -> Progress:
    """Give the saved progress, in the structure of `start`."""
    advice = "remove it, or choose another --output"
    try:
        with safetensors.safe_open(path, "numpy") as file:
            about = file.metadata() or {}
            if about.get("format") != FORMAT:
                raise ValueError(f"{path} is not a checkpoint of jssm tune: {advice}")
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, TypeError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint ({error}): {advice}") from None
    if about.pop("checksum", None) != _checksum(arrays, about):
        raise ValueError(f"{path} is damaged, since its contents do not match its checksum: {advice}")
    theirs, ours = json.loads(about["facts"]), json.loads(json.dumps(facts))
    if changed := [name for name in ours if theirs.get(name) != ours[name]]:
        raise ValueError(
            f"{path} is from a run that differs in {changed[0]}, which was {theirs.get(changed[0])} and is "
            f"now {ours[changed[0]]}: repeat that run's command to resume it, or else {advice}"
        )
    saved = jax.tree.map_with_path(lambda name, _: arrays[dotted(name)], start)
    return saved._replace(step=int(saved.step))


def _checksum(arrays: dict[str, np.ndarray], about: dict[str, str]) -> str:
    return xxhash.xxh3_128_hexdigest(safetensors.numpy.save(arrays) + about.get("facts", "").encode())
