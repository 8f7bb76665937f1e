"""How much work a thread is given, by kind of adapter."""

from typing import NamedTuple

from nkern.wgsl.params import work


class GemvShape(NamedTuple):
    """The shape of a matmul of a few rows. All three are powers of two."""

    threads: int
    columns: int
    """Of the result, for each row group of threads; four at least. They share what is read of `x`."""
    quads: int
    """Of each weight row, that a thread reads at once."""


class GemmShape(NamedTuple):
    """The shape of a tiled matmul: threads down and across the result, and the quads that each has."""

    threads_down: int
    threads_across: int
    quads_down: int
    quads_across: int
    size_k: int
    """Terms that pass through workgroup memory together."""

    @property
    def threads(self) -> int:
        return self.threads_down * self.threads_across

    @property
    def height(self) -> int:
        return 4 * self.threads_down * self.quads_down

    @property
    def width(self) -> int:
        return 4 * self.threads_across * self.quads_across


class Tuning(NamedTuple):
    map_quads: int
    """Quads that a thread of a map loads before it stores any."""
    row_quads: int
    """Quads of a row that a thread takes while there are threads to spare."""
    light_row_quads: int
    """The same, for a forward op on 16-bit rows, whose quads put half the bytes in flight."""
    registers: int
    """The most quads that a thread may hold, over all its operands and sums. Wider rows are cut into splits."""
    summing_threads: int
    """Threads enough to fill the device. Each one more adds to the partial sums."""
    one_row: dict[int | str, GemvShape]
    """By the bits of a dense weight, or else "int8" or "blocks"."""
    few_rows: GemvShape
    gemv_rows: int
    """The most that a GEMV takes."""
    gemv_heights: tuple[int, ...]
    tiles: tuple[GemmShape, ...]
    """Of either, a matmul takes the first that covers its rows, or the last."""
    matmul_threads: int
    """A matmul with at most half as many is split along K."""
    least_terms: int
    """That a split leaves to each thread's sums."""
    unrolls: bool
    """Whether a tile's terms are written out."""
    loads_ahead: int
    """Quads that a thread loads at once, on its way along a sequence or a row of logits."""
    decoding_groups: int
    """Workgroups enough to read a cache of keys at full speed. With fewer, each sequence's keys are split."""
    packs_halves: bool = False
    most_work: int = work.MOST
    """Of one dispatch."""


HARDWARE = Tuning(
    map_quads=2,
    row_quads=4,
    light_row_quads=8,
    registers=72,
    summing_threads=1 << 16,
    one_row={
        32: GemvShape(128, 4, 1),
        16: GemvShape(128, 4, 2),
        "int8": GemvShape(128, 8, 2),
        "blocks": GemvShape(64, 8, 4),
    },
    few_rows=GemvShape(64, 8, 2),
    gemv_rows=16,
    gemv_heights=(1, 2, 4, 8),
    tiles=(
        GemmShape(1, 32, 1, 1, 16),
        GemmShape(4, 32, 1, 1, 16),
        GemmShape(4, 16, 2, 2, 16),
        GemmShape(8, 16, 2, 2, 16),
        GemmShape(16, 16, 2, 2, 16),
    ),
    matmul_threads=1 << 16,
    least_terms=256,
    unrolls=True,
    loads_ahead=8,
    decoding_groups=2048,
)

# A software driver has no latency to hide, and takes seconds to compile what is unrolled far.
SOFTWARE = Tuning(
    map_quads=1,
    row_quads=2,
    light_row_quads=2,
    registers=16,
    summing_threads=1 << 13,
    one_row={32: GemvShape(16, 4, 1), **dict.fromkeys((16, "int8", "blocks"), GemvShape(16, 4, 2))},
    few_rows=GemvShape(16, 4, 1),
    gemv_rows=4,
    gemv_heights=(1, 4),
    tiles=(GemmShape(2, 8, 2, 2, 8), GemmShape(8, 8, 2, 2, 16)),
    matmul_threads=1 << 8,
    least_terms=1024,
    unrolls=False,
    loads_ahead=1,
    decoding_groups=16,
)
