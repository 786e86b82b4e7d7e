"""Times on an accelerator, of whole models and of single operations. Each function gives lines to print."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jssm
from jssm import kernels
from jssm.architectures.synthetic import abstract_model
from jssm.benchmark import ours
from jssm.benchmark.compare import in_turn, timed
from jssm.benchmark.workloads import Workload
from jssm.formats.configs import configs
from jssm.kernels.segments import Segments
from jssm.machine import as_bits
from jssm.model import State
from jssm.states import abstract_state, bytes_of


class Sizes(NamedTuple):
    prompt: int
    batch: int


class Ceilings(NamedTuple):
    """What one device does in a second."""

    bytes_read: float
    operations: float  # in bfloat16

    @classmethod
    def measured(cls, side: int) -> "Ceilings":
        # Random numbers, since a chip that is limited by its power multiplies constants faster.
        square = (normal(side, side) / side**0.5).astype(jnp.bfloat16)
        buffer = jnp.ones((16 * side, side), jnp.float32)
        products = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, y: y @ x, x))
        reads = jax.jit(lambda x: jax.lax.fori_loop(0, 8, lambda _, top: jnp.maximum(x, top).sum(), 0.0))
        seconds = in_turn({"read": timed(reads, buffer), "multiply": timed(products, square)}, 3)
        return cls(8 * buffer.nbytes / seconds["read"], 16 * side**3 / seconds["multiply"])


def filled(
    shape: str,
    matrix_type: str,
    mesh: str | None = None,
    precision: str = "bfloat16",
    blocks: slice = slice(None),
) -> jssm.Model:
    """Make a model of random weights on the device, so that no file is needed."""
    model = abstract_model(configs()[shape], matrix_type, mesh, precision)
    model = dataclasses.replace(model, blocks=model.blocks[blocks])
    random = functools.cache(lambda leaf: jax.device_put(_random_like(leaf), leaf.sharding))
    return jax.tree.map(lambda leaf: jnp.copy(random(leaf)), model)


def _random_like(leaf: jax.ShapeDtypeStruct) -> np.ndarray:
    """Give small weights, which keep every result finite. Those of float32 are negative, as `a` must be."""
    values: np.ndarray = np.random.default_rng(0).standard_normal(1_000_003, np.float32)
    if leaf.dtype == np.uint16:  # the bits of float16 scales
        values = (values / 1000).astype(np.float16).view(np.uint16)
    elif leaf.dtype == np.float32:
        values = -np.abs(values) / 4
    elif jnp.issubdtype(leaf.dtype, jnp.floating):
        values = (values / 50).astype(leaf.dtype)
    else:
        values = (3 * values).astype(np.int8).astype(leaf.dtype)
    return np.resize(as_bits(values), leaf.shape).view(leaf.dtype)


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
    shape: str, matrix_type: str, mesh: str | None, precision: str, sizes: Sizes, ceilings: Ceilings
) -> Iterator[str]:
    model = filled(shape, matrix_type, mesh, precision)
    devices = model.mesh.shape["model"] if model.mesh else 1

    def tokens_per_second(work: Workload) -> float:
        return work.tokens / in_turn({"": ours.runs(jssm.Engine(model), work)}, 3)[""]

    speed = tokens_per_second(Workload(length=sizes.prompt))
    share = speed * ours.operations_per_token(model, with_head=False) / ceilings.operations / devices
    yield f"prefill {speed:,.0f} tokens/s, {share:.0%} of the matrix rate (goal 30%)"

    state = bytes_of(abstract_state(model, None, 1))
    for sequences in (1, sizes.batch):
        speed = tokens_per_second(Workload(sequences=sequences, calls=32))
        moved = ours.bytes_read_per_token(model) + (2 * sequences - 1) * state  # a state is written too
        share = speed / sequences * moved / ceilings.bytes_read / devices
        yield f"decode of {sequences} {speed:,.0f} tokens/s, {share:.0%} of the bandwidth (goal 85%)"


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
