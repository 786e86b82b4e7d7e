"""The tuned kernels on random shapes, with every buffer between guard bytes and against a forbidden page.

XLA lays out its own buffers, so these tests call a kernel's tasks themselves, in a frame like XLA's.
"""

import contextlib
import ctypes
import dataclasses
import functools
import mmap
from unittest import mock

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jssm.kernels import attention, convolution, matrix, norm, paged_attention, selective_scan, softmax
from jssm.kernels.cpu.runtime import handler, registry
from jssm.kernels.kernel import backward_of
from jssm.kernels.partitioning import UncoveredError
from jssm.kernels.pieces import PageTable, Pieces
from jssm.kernels.segments import Segments
from tests.files import random_matrix
from tests.oracle import assert_close

GUARD = 0xFF  # a NaN as a float, so a stray read or an unwritten result shows too
few = settings(max_examples=6)
RANDOM = np.random.default_rng(0)


def draw(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def segments(steps, length):
    """Packed if there is an odd number of steps."""
    return Segments.of(steps, length, RANDOM.random(steps) < 0.15 if steps % 2 else None)


@contextlib.contextmanager
def guarded(shape, dtype, at_end):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    pages = np.frombuffer(mmap.mmap(-1, size + -size % mmap.PAGESIZE + 3 * mmap.PAGESIZE), np.uint8)
    usable = pages[mmap.PAGESIZE : -mmap.PAGESIZE]
    usable[:] = GUARD
    for page in (pages, pages[-mmap.PAGESIZE :]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), mmap.PAGESIZE, 0) == 0
    guard, own = np.split(usable, [len(usable) - size]) if at_end else np.split(usable, [size])[::-1]
    yield own.view(dtype).reshape(shape)
    assert (guard == GUARD).all()


def run_tasks(call, results, aliases, at_end, *operands):
    alive = []

    def words(fields):
        alive.append(np.zeros(max(fields, default=0) + 1, np.int64))
        alive[-1][list(fields)] = list(fields.values())
        return alive[-1].ctypes.data

    def described(arrays):
        fields = (handler.BUFFER_DATA, handler.BUFFER_RANK, handler.BUFFER_SHAPE)
        each = ((x.ctypes.data, x.ndim, words(dict(enumerate(x.shape)))) for x in arrays)
        return words({i: words(dict(zip(fields, values, strict=True))) for i, values in enumerate(each)})

    with contextlib.ExitStack() as stack:
        inputs, outputs = (
            [stack.enter_context(guarded(x.shape, x.dtype, at_end)) for x in xs] for xs in (operands, results)
        )
        for copy, operand in zip(inputs, operands, strict=True):
            copy[...] = operand
        for operand, result in aliases.items():
            outputs[result] = inputs[operand]
        attributes = words({0: words({handler.ARRAY_DATA: call.ctypes.data})})
        frame = words(
            {
                handler.FRAME_ARGUMENTS: described(inputs),
                handler.FRAME_RESULTS: described(outputs),
                handler.FRAME_ATTRIBUTES: attributes,
            }
        )
        task = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(registry.address_of(int(call[handler.CALL_KERNEL])))
        for index in range(call[handler.CALL_TASKS]):
            task(frame, index)
        return [output.copy() for output in outputs]


def check(kernel, *operands, tolerance=1e-5, **options):
    """The kernel, and its backward pass if it has a tuned one."""
    exact = jax.jit(functools.partial(kernel.reference, **options))(*operands)

    def guarded_call(_, results, input_output_aliases, **__):
        def both_ways(call, *operands):
            run = functools.partial(run_tasks, call, results, input_output_aliases)
            return [run(at_end, *operands) for at_end in (False, True)][-1]

        return lambda *operands, call: jax.pure_callback(
            functools.partial(both_ways, call), results, *operands
        )

    for more in [{}, {"exact": True}][: 1 + kernel.linear]:
        form = functools.partial(kernel.cpu.forward, in_place=True, **options, **more)
        with mock.patch("jax.ffi.ffi_call", guarded_call), contextlib.suppress(UncoveredError):
            assert_close(*map(jax.tree.leaves, (jax.jit(form)(*operands), exact)), tolerance)
    if kernel.cpu.backward:
        cotangents = jax.tree.map(lambda x: draw(*x.shape), exact)
        check(
            backward_of(kernel, False),
            *operands[:2],
            (operands[2], *cotangents, None),
            tolerance=tolerance,
            **options,
        )


@few
@given(
    st.sampled_from(["F16", "Q8_0", "Q4_K"]),
    st.sampled_from([1, 9, 131]),
    st.integers(1, 70),
    st.integers(1, 9),
)
def test_product(tensor_type, tokens, rows, blocks):
    columns = blocks * {"F16": 16, "Q8_0": 32, "Q4_K": 256}[tensor_type]
    check(
        matrix._MATMUL,
        random_matrix(tensor_type, rows, columns)[0],
        None,
        draw(tokens, columns),
        tolerance=2e-4,
        ends=(rows // 3,) if rows % 2 and rows > 2 else (),
    )


@few
@given(st.sampled_from(["F16", "Q8_0"]), st.integers(1, 99), st.integers(1, 12), st.integers(1, 32))
def test_routed_matmul(tensor_type, tokens, count, rows):
    stack = dataclasses.replace(random_matrix(tensor_type, 32 * count, 96)[0], shape=(count, rows, 96))
    experts = RANDOM.integers(-2, count + 2, (tokens, 2), np.int32)
    check(matrix._ROUTED_MATMUL, stack, None, (draw(tokens, 1, 96), experts), tolerance=2e-4, distinct=False)


@few
@given(st.integers(1, 70), st.integers(0, 70), st.sampled_from([5, 16, 272, 528]))
def test_convolution(steps, length, channels):
    def each(shape):
        return tuple(draw(*shape(size)) for size in (channels, 16, 32))

    weights, states = (draw(channels + 48, 4), draw(channels + 48)), each(lambda c: (3, c))
    inputs = each(lambda c: (steps, c)), segments(steps, min(length, steps))
    check(convolution._CONV, weights, states, inputs, silu=True)


@settings(max_examples=10)
@given(
    st.integers(1, 40), st.integers(0, 40), st.sampled_from([(6, 16, 16, 2), (144, 1, 16, 1), (3, 5, 7, 3)])
)
def test_scan(steps, length, sizes):
    heads, width, size, groups = sizes
    weights = -np.abs(draw(heads) if width > 1 else draw(heads, size)), draw(heads), draw(heads)
    (x, gate), (b, c) = draw(2, steps, heads, width), draw(2, steps, groups, size)
    valid = segments(steps, max(steps - length % 3, 0) if length else 0)
    inputs = selective_scan.Inputs(x, draw(steps, heads), b, c, gate, None, valid)
    check(selective_scan._SCAN, selective_scan.Weights(*weights), draw(heads, width, size), inputs)


@few
@given(st.integers(1, 80), st.integers(1, 150), st.integers(0, 300), st.integers(1, 5))
def test_attention(steps, slots, position, sharing):
    inputs = attention.Inputs(
        draw(steps, 2 * sharing, 16),
        *draw(2, steps, 2, 16),
        np.int32(position),
        segments(steps, steps - position % 2),
    )
    check(attention._ATTENTION, None, tuple(draw(2, 2, slots, 16)), inputs, compute_dtype=None)


@few
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 470)), min_size=3, max_size=3), st.booleans())
def test_pieces(sizes, is_windowed):
    """Row r holds the pages 5 - r and r."""
    (lengths, positions), rows, steps = np.array(sizes, np.int32).T, np.array([2, 0, 1], np.int32), 120
    table = PageTable(5 - rows, *np.array([[0, 1, 2, 2, 1, 0]] * 2 + [[1, 1, 1, 0, 0, 0]], np.int32))
    firsts = np.cumsum(lengths, dtype=np.int32) - lengths
    pieces = Pieces(rows, firsts, lengths, positions, positions % 2 == 0, table, singles=0, width=40)

    inputs = (draw(steps, 528), draw(steps, 16)), pieces
    pools = draw(3, 3, 528), draw(3, 3, 16)
    check(convolution._CONV_PIECES, (draw(544, 4), draw(544)), pools, inputs, silu=True)

    weights = selective_scan.Weights(-np.abs(draw(6)), draw(6), draw(6))
    (x, gate), (b, c) = draw(2, steps, 6, 16), draw(2, steps, 2, 16)
    check(selective_scan._SCAN_PIECES, weights, draw(3, 6, 16, 16), ((x, draw(steps, 6), b, c, gate), pieces))

    pages = paged_attention.Pages(*draw(2, 6, 2, paged_attention.PAGE, 16))
    inputs = paged_attention.Inputs(draw(steps, 6, 16), *draw(2, steps, 2, 16), pieces)
    check(
        paged_attention._PAGED, None, pages, inputs, window=70 if is_windowed else 1 << 30, compute_dtype=None
    )


@few
@given(st.integers(1, 20), st.integers(1, 5), st.integers(64, 700))
def test_norm_and_softmax(rows, vectors, logits):
    check(norm._NORM, draw(3, 16 * vectors), None, draw(rows, 3, 16 * vectors), eps=1e-5)
    check(softmax._SUMMARY, None, None, (draw(rows, logits), np.abs(draw(rows)) + 0.1))
