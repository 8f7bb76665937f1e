"""The formats with blocks, whose codes are decoded a register at a time, under each instruction set."""

import platform
from itertools import product

import pytest

from nkern.cpu.params import host
from tests.support import children
from tests.support.matrices import GGML

pytestmark = pytest.mark.on("cpu")

PROCESSORS = {
    "native": {},
    "avx2": {"NUMBA_CPU_NAME": "x86-64-v3", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"},
    "generic": {"NUMBA_CPU_NAME": "generic"},
}

# A format or an NF4 block size, rows and K. A K of 96 leaves AVX-512's only step ragged, and with 608 the last step
# overlaps the one before.
SOME = {
    "native": [("q5_0", 1, 608), ("q4_k", 1, 768), ("q4_1", 3, 96), ("q6_k", 3, 768), ("q8_0", 30, 608)],
    "avx2": [("q5_k", 1, 768), ("iq4_nl", 7, 608), ("nf4", 1, 640)],
}


def check_products(cases, dequantize):
    from tests.families.matmul import Linear
    from tests.families.quantize import Dequantize
    from tests.support.checking import check
    from tests.support.matrices import EVERY_FORMAT, Format

    for name, rows, size_k in cases:
        form = EVERY_FORMAT.get(name) or Format(name)
        check(Linear((rows, 67, size_k), weight=form), "cpu")
        if dequantize:
            check(Dequantize(form, (rows, size_k)), "cpu")


def run_on(processor, *arguments):
    if processor != "native" and not host.SHUFFLES_BYTES:
        pytest.skip("needs a processor with AVX2")
    children.run(*arguments, **PROCESSORS[processor])


@pytest.mark.parametrize("processor", SOME)
def test_some_formats(device, processor):
    run_on(processor, check_products, SOME[processor], False)


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*GGML, 8, 256])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_every_format(device, processor, name):
    sizes = (256, 768) if str(name).endswith("_k") else (32, 608)
    run_on(processor, check_products, list(product([name], (1, 3, 7, 30), sizes)), True)


def multiply_at_the_edge_of_memory(cases):

    from tests.support.checking import noise
    from tests.support.layouts import before_a_closed_page
    from tests.support.matrices import assert_reads_nothing_past, fetched, seeded

    for name, rows, size_k in cases:
        x, weight = noise((rows, size_k)), seeded(name, (67, size_k))
        moved = weight._with([*map(before_a_closed_page, fetched(weight))])
        assert_reads_nothing_past(x, weight, moved)


@pytest.mark.skipif(platform.system() == "Windows", reason="needs mprotect")
@pytest.mark.parametrize("processor", SOME)
def test_nothing_is_read_past_a_planes_end(device, processor):
    run_on(processor, multiply_at_the_edge_of_memory, SOME[processor])
