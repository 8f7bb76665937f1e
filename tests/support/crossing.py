"""Maps and row ops crossed with dtypes, widths and layouts, for `--thorough`."""

from itertools import product

from tests.support.checking import BF16, F32, FLOATS, Case
from tests.support.layouts import VIEWS, packed, ragged

_WIDTHS = (3, 8, 31, 64, 128, 500, 1001, 1024, 2048, 3072, 4096, 8192, 14336, 16385, 32768, 50257, 131072, 2**20)


def across_maps(cases):
    for case, dtype, layout in product(cases, FLOATS, (packed, ragged)):
        yield Case(case.op, (7, 1001), dtype, layout, **case.options)


def across_views(op):
    for width, dtype, layout in product((37, 1024), FLOATS, VIEWS):
        yield Case(op, (3, 5, width), dtype, layout)


def across_rows(ops):
    for op, width, dtype in product(ops, _WIDTHS, FLOATS):
        yield Case(op, _rows_of(width), dtype)


def across_row_layouts(ops):
    for op, dtype in product(ops, (F32, BF16)):
        yield from (Case(op, _rows_of(width), dtype, layout) for layout, width in product(VIEWS, (37, 4096, 50257)))
        yield Case(op, (1_000_000, 8), dtype)
        yield from (Case(op, _rows_of(width), dtype, out="grad" if "bwd" in op else "x") for width in _WIDTHS[::3])


def _rows_of(width):
    return min(2**20 // width + 1, 301), width
