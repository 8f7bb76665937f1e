"""How much work a thread is given, by kind of adapter."""

from typing import NamedTuple


class Tuning(NamedTuple):
    map_quads: int
    """Quads that a thread of a map loads before it stores any."""
    row_quads: int
    """Quads of a row that a thread takes while there are threads to spare."""
    registers: int
    """The most quads that a thread may hold, over all its operands and sums. Wider rows are cut into segments."""
    summing_threads: int
    """Threads enough to fill the device. Each one more adds to the partial sums."""
    packs_halves: bool = False


HARDWARE = Tuning(map_quads=4, row_quads=4, registers=48, summing_threads=1 << 17)

# A software driver has no latency to hide, and takes seconds to compile what is unrolled far.
SOFTWARE = Tuning(map_quads=1, row_quads=2, registers=16, summing_threads=1 << 13)
