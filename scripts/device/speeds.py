"""Times on an accelerator, of whole models and of single operations. Each function gives lines to print."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jssm
from jssm import kernels
from jssm.architectures.synthetic import abstract_model
from jssm.benchmark import ours
from jssm.benchmark.compare import in_turn, timed
from jssm.benchmark.workloads import Workload
from jssm.formats.configs import configs
from jssm.kernels.segments import Segments
from jssm.model import State


class Ceilings(NamedTuple):
    """What one device does in a second."""

    bytes_read: float
    operations: float  # in bfloat16

    @classmethod
    def measured(cls, side: int) -> "Ceilings":
        square, buffer = (
            jnp.full((side, side), 1 / side, jnp.bfloat16),
            jnp.ones((16 * side, side), jnp.float32),
        )
        products = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, y: y @ x, x))
        reads = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, top: jnp.maximum(x, top).sum(), 0.0))
        seconds = in_turn({"read": timed(reads, buffer), "multiply": timed(products, square)}, 3)
        return cls(8 * buffer.nbytes / seconds["read"], 16 * side**3 / seconds["multiply"])


def filled(shape: str, matrix_type: str, mesh: str | None = None, blocks: slice = slice(None)) -> jssm.Model:
    """Make a model's weights on the device, so that no file is needed. Only routers' values bear on speed."""
    model = abstract_model(configs()[shape], matrix_type, mesh, precision="bfloat16")
    model = dataclasses.replace(model, blocks=model.blocks[blocks])
    shardings = jax.tree.map(lambda leaf: leaf.sharding, model)

    def value(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if "router" in jax.tree_util.keystr(path):
            return normal(*leaf.shape)
        return jnp.full(leaf.shape, -1e-3 if jnp.issubdtype(leaf.dtype, jnp.floating) else 1, leaf.dtype)

    return jax.jit(lambda: jax.tree.map_with_path(value, model), out_shardings=shardings)()


def normal(*shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape)


def milliseconds(function: Callable[..., Any], first: object, *others: object, carried: bool = False) -> str:
    """Time calls that are queued together, so that waiting for the last counts for little.

    A `carried` first argument is a state, which each call updates in place.
    """
    compiled, calls = (
        jax.jit(function, donate_argnums=(0,) * carried),
        1 if jax.default_backend() == "cpu" else 10,
    )

    def run() -> object:
        nonlocal first
        for _ in range(calls):
            result = compiled(first, *others)
            first = result[0] if carried else first
        return result

    (seconds,) = in_turn({"": timed(run)}, 3).values()
    return f"{1000 * seconds / calls:.3f} ms"


def whole_model(
    shape: str, matrix_type: str, mesh: str | None, prompt: int, ceilings: Ceilings
) -> Iterator[str]:
    model = filled(shape, matrix_type, mesh)
    works = {"prefill": Workload(length=prompt), "decode": Workload(calls=32)}
    seconds = in_turn({name: ours.runs(jssm.Engine(model), work) for name, work in works.items()}, 3)
    prefill, decode = (work.tokens / seconds[name] for name, work in works.items())
    devices = model.mesh.shape["model"] if model.mesh else 1
    arithmetic = prefill * ours.operations_per_token(model, with_head=False) / ceilings.operations / devices
    memory = decode * ours.bytes_read_per_token(model) / ceilings.bytes_read / devices
    yield f"prefill {prefill:,.0f} tokens/s, {arithmetic:.0%} of the matrix rate (goal 30%)"
    yield f"decode {decode:,.0f} tokens/s, {memory:.0%} of the bandwidth (goal 85%)"


def scans(prompt: int) -> Iterator[str]:
    scan = functools.partial(kernels.scan, operands="bfloat16")
    shapes = {
        "mamba2-2.7b (H100 goal: 0.26 ms for 2,048)": ((80,), 64, 128),
        "mamba-2.8b": ((5120, 16), 1, 16),
    }
    for name, (a_shape, width, size) in shapes.items():
        inputs = [normal(prompt, *each) for each in ((a_shape[0], width), a_shape[:1], (1, size), (1, size))]
        arguments = -jnp.ones(a_shape), normal(a_shape[0], width, size), inputs
        yield f"{name}, {prompt:,} tokens, {milliseconds(scan, *arguments)}"


def gradients(prompt: int) -> Iterator[str]:
    def gradient(model: jssm.Model, state: State, tokens: jax.Array) -> object:
        return jax.grad(lambda state: jssm.prefill(model, state, tokens)[1][0])(state)

    for shape in ("mamba2-2.7b", "mamba-2.8b"):
        model = filled(shape, "Q8_0", blocks=slice(2))
        time = milliseconds(gradient, model, jssm.init_state(model), jnp.arange(prompt))
        yield f"two blocks of {shape} Q8_0, {prompt:,} tokens, {time}"


def experts(prompt: int) -> Iterator[str]:
    (block,) = filled("granite-4.0-h-tiny", "Q8_0", blocks=slice(1, 2)).blocks
    for tokens in (1, 64, prompt):
        arguments = block, None, normal(tokens, 1536), Segments.of(tokens, None, None)
        time = milliseconds(type(block).apply, *arguments)
        yield f"one block of granite-4.0-h-tiny Q8_0, {tokens:,} tokens, {time}"


def attention(prompt: int) -> Iterator[str]:
    def attend(cache: kernels.Cache, inputs: tuple[jax.Array, jax.Array, jax.Array]) -> object:
        return kernels.attend(cache, inputs, scale=0.1, operands="bfloat16")

    for rows, tokens in ((16, 1), (1, prompt // 2)):
        cached = normal(rows, 4, 2 * prompt, 128)
        cache = kernels.Cache(cached, -cached, jnp.full(rows, prompt), sliding=False)
        inputs = tuple(normal(rows, tokens, heads, 128) for heads in (12, 4, 4))
        time = milliseconds(jax.vmap(attend), cache, inputs, carried=True)
        yield f"{rows} x {tokens:,} tokens after {prompt:,}, {time}"


def sampling(rows: int) -> Iterator[str]:
    keys, logits = jax.random.split(jax.random.key(0), rows), 3 * normal(rows, 100_352)
    time = milliseconds(jax.vmap(jssm.sample, (None, 0, 0)), jssm.Sampling(top_k=40, top_p=0.9), keys, logits)
    yield f"top-k and top-p, {rows} rows, {time}"
