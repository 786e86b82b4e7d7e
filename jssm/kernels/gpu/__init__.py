"""Pallas kernels for Hopper GPUs, in Mosaic GPU. They have run only in Pallas's interpreter."""

import re

import jax

from jssm.kernels.kernel import Operation, lazy
from jssm.kernels.partitioning import UncoveredError, mesh_of
from jssm.pytree import nodes_of

HOPPER = re.compile(r"NVIDIA G?H\d+")  # H100, H200, H800, H20, GH200


def on_hopper(name: str) -> Operation:
    """Refer to `module:function` here, which is imported only for a chip that it covers."""

    def operation(*args: object, **options: object) -> object:
        chip = (
            mesh_of(args).abstract_device
            or jax.sharding.get_abstract_mesh().abstract_device
            or jax.devices()[0]
        )
        if not HOPPER.match(chip.device_kind):
            raise UncoveredError
        if any(jax.typeof(x).manual_axis_type.varying for x in nodes_of(args, jax.Array)):
            raise UncoveredError  # within a shard_map that checks what varies, which Pallas does not track
        return lazy(f"gpu.{name}")(*args, **options)

    return operation
