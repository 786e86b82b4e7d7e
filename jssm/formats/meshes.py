"""From what a user calls a mesh to one of this run's devices."""

import itertools
import math
import os
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh

from jssm.formats.configs import FOLDER
from jssm.kernels.partitioning import DATA, MODEL
from jssm.machine import Device, default_device

MeshSource = Mesh | tuple[int, int] | str | os.PathLike[str]


def find_mesh(mesh: MeshSource) -> Mesh:
    """Take a mesh, its sizes as "2x4" (data by model), a name in `configs/meshes`, or such a file's path."""
    if isinstance(mesh, Mesh):
        if not mesh.axis_names or not set(mesh.axis_names) <= {DATA, MODEL}:
            raise ValueError(f'a mesh\'s axes must be "data" and "model", not {mesh.axis_names}')
        return mesh
    sizes = mesh_sizes("x".join(map(str, mesh)) if isinstance(mesh, tuple) else os.fspath(mesh))
    devices = arrange(sizes, jax.devices(default_device().platform))
    return Mesh(devices, (DATA, MODEL), (AxisType.Auto,) * 2)


def arrange(sizes: tuple[int, int], devices: Sequence[Device]) -> np.ndarray:
    """Lay out devices as data by model, with the model axis within a slice where it fits.

    A slice is the devices that fast links join: on GPUs, usually a host. The model axis communicates in
    every block, and the data axis hardly at all.
    """
    data, model = sizes
    slices = _grouped(_from_each_process(sizes, devices), lambda each: getattr(each, "slice_index", 0))
    chosen, size = [device for each in slices for device in each], len(slices[0])
    if len(slices) == 1:
        return mesh_utils.create_device_mesh(sizes, chosen, allow_split_physical_axes=True)
    if any(len(each) != size for each in slices) or (size % model and model % size):
        return np.reshape(chosen, sizes)  # no grid of slices fits, but neighbours still share one
    within = max(size // model, 1), min(model, size)
    across = data // within[0], model // within[1]
    return mesh_utils.create_hybrid_device_mesh(within, across, chosen, allow_split_physical_axes=True)


def _from_each_process(sizes: tuple[int, int], devices: Sequence[Device]) -> list[Device]:
    """Choose the mesh's devices. Every process runs the same program, so each must have some."""
    count, name = math.prod(sizes), f"a {sizes[0]}x{sizes[1]} mesh"
    if count > len(devices):
        raise ValueError(f"{name} needs more than the {len(devices)} devices that JAX sees")
    if count == len(devices):
        return list(devices)
    processes = _grouped(devices, lambda each: each.process_index)
    chosen = [device for own in processes for device in own[: count // len(processes)]]
    if len(chosen) != count:
        raise ValueError(f"{name} must take all devices, or as many from each of {len(processes)} processes")
    return chosen


def _grouped(devices: Sequence[Device], key: Callable[[Device], int]) -> list[list[Device]]:
    return [list(group) for _, group in itertools.groupby(sorted(devices, key=key), key)]


def mesh_sizes(name: str) -> tuple[int, int]:
    if given := re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", name):
        return int(given[1]), int(given[2])
    known = {path.stem: path for path in sorted((FOLDER / "meshes").glob("*.toml"))}
    if not (path := known.get(name, Path(name))).is_file():
        raise ValueError(
            f"there is no mesh {name!r}: give sizes such as 2x4, a file, or one of {', '.join(known)}"
        )
    sizes = {"data": 1, "model": 1} | tomllib.loads(path.read_text("utf-8-sig"))
    if len(sizes) > 2 or not all(type(size) is int and size > 0 for size in sizes.values()):
        raise ValueError(f"{path} must hold only `data` and `model`, each a count of devices")
    return sizes["data"], sizes["model"]
