"""Joining the other processes of a run on several hosts."""

import os
import re

import click
import jax


def join_processes(text: str) -> None:
    """Start JAX's distributed runtime as `--distributed` says."""
    if not (given := re.fullmatch(r"auto|(.+),(\d+),(\d+)", text)):
        raise click.UsageError(
            "--distributed takes auto, or the first process's HOST:PORT, the COUNT and this ID"
        )
    address, count, rank = (None,) * 3 if text == "auto" else (given[1], int(given[2]), int(given[3]))
    # Under Slurm or Open MPI, JAX gives each process the one GPU of its local rank. [] lifts that limit.
    takes_all = _shares_no_gpus() and not os.environ.get("JAX_LOCAL_DEVICE_IDS")
    jax.distributed.initialize(address, count, rank, local_device_ids=[] if takes_all else None)


def _shares_no_gpus() -> bool:
    """Say whether the launcher shows this process only GPUs that are its own."""
    # Open MPI comes first, since within a Slurm job the tasks are then its daemons, one for each host.
    if ranks_on_host := os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE"):
        return ranks_on_host == "1"
    if not (tasks := os.environ.get("SLURM_NTASKS")):
        return False
    return tasks == os.environ.get("SLURM_STEP_NUM_NODES") or "SLURM_GPUS_PER_TASK" in os.environ
