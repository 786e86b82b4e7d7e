"""Which shapes the kernels take as they lie. The engine asks this without importing them, or Numba."""

from collections.abc import Sequence

from jssm.kernels.cpu.simd.host import ACCUMULATORS, LANES

MAX_TAPS = 16
ATTENTION_ROWS = ACCUMULATORS // 2


def covers_convolution(width: int, sizes: Sequence[int]) -> bool:
    return 1 < width <= MAX_TAPS and not any(size % LANES for size in sizes)


def covers_scan(heads: int, width: int, size: int, groups: int, per_head: bool) -> bool:
    return not (size % LANES or (width % LANES if per_head else width > 1 or heads // groups % LANES))


def covers_attention(width: int) -> bool:
    return width % ATTENTION_ROWS == 0
