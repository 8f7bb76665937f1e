"""Hopper's GEMM in tiles of each kind, whichever its cost model would choose."""

import contextlib
from unittest import mock

import pytest

from nkern.core import registry
from nkern.cuda.launch import matmul_tuning
from nkern.cuda.params.hardware import HOPPER
from tests.families.matmul import FUSED, Linear, Matmul
from tests.support.checking import BF16, F16, F32, A, check
from tests.support.layouts import column_major
from tests.support.targets import as_capability

SIZES = 420, 776, 320
"""Each of four blocks has several work tiles, and the last ones are ragged."""

TILED = [
    *(((128, columns), Linear(SIZES, BF16, activation="silu", **FUSED)) for columns in (48, 160, 176, 256)),
    *(((128, columns), Linear(SIZES, F16, residual=A(F32), out="residual")) for columns in (80, 256)),
    ((128, 224), Linear(SIZES, BF16, residual=A(F32))),
    ((128, 192), Linear(SIZES, BF16, residual=A(), out_dtype=F32)),
    ((64, 48), Linear(SIZES, F16, **FUSED)),
    ((128, 144), Linear(SIZES, BF16, **FUSED)),
    ((128, 32), Linear((70, 1000, 128), BF16, residual=A(F32), out="residual")),
    ((128, 112), Linear((70, 1000, 128), BF16, residual=A(), out="residual")),
    ((128, 96), Linear((300, 311, 320), BF16, **FUSED)),
    # An odd N rounds sums one by one, and ptxas has been seen to move such conversions above the wait for them.
    *(
        ((rows, columns), Linear((300, 311, 320), BF16))
        for rows in (64, 128)
        for columns in range(32, 2 * rows + 1, 32)
    ),
    ((128, 256), Matmul((2, 136, 320), (2, 320, 264), BF16, column_major)),
    ((64, 112), Linear((9, 1032, 1000), F16, **FUSED)),
    ((64, 128), Matmul((2, 3, 304, 320), (3, 320, 520), F16, column_major, out_dtype=F32)),
]


@contextlib.contextmanager
def in_tiles(device, tile):
    with (
        as_capability(device, HOPPER),
        mock.patch.object(registry.resolve(device).loader, "multiprocessors", 4),
        mock.patch.object(matmul_tuning, "_fastest_sm90", lambda *_: matmul_tuning.sm90_choice(*tile)),
    ):
        yield


@pytest.mark.on("cuda")
@pytest.mark.parametrize(("tile", "case"), TILED, ids=str)
def test_each_kind_of_tile(device, tile, case):
    with in_tiles(device, tile):
        check(case, device)


@pytest.mark.thorough
@pytest.mark.on("simulator")
def test_the_outlet_under_the_simulator(device):
    with in_tiles(device, (64, 48)):
        check(Linear((9, 56, 64), BF16, bias=A(), residual=A(F32)), device)
