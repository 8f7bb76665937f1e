"""Rotary embeddings: answers written out, other libraries' answers, positions out of range, and bad input."""

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.support.checking import BF16, F32, F64, assert_close, assert_reads, noise, on
from tests.support.onnx_cases import onnx_cases
from tests.support.targets import HARDWARE

LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def turned(device, values, position, dtype=F32, scaling=None, **options):
    tables = nk.rope_tables(position + 1, len(values), scaling=scaling, device=device)
    return nk.rope(on(device, [[values]], dtype), *tables, positions=on(device, [position], "int64"), **options)[0, 0]


def test_two_ways_to_pair(device):
    assert_reads(turned(device, [1, 2, 3, 4], 1), [-1.984111, 1.959901, 2.462378, 4.019800])
    assert_reads(turned(device, [1, 2, 3, 4], 1, interleaved=True), [-1.142640, 1.922076, 2.959851, 4.029800])


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_far_positions(device, dtype):
    assert_close(turned(device, [1, 0], 257, dtype), [0.819306, -0.573357])
    assert_close(turned(device, [1, 0], 131071, dtype), [-0.817983, -0.575242])


def test_yarns_own_factor(device):
    assert_reads(turned(device, [1, 0], 0, scaling={"rope_type": "yarn", "factor": 4}), [1.138629, 0])
    assert_reads(turned(device, [1, 0], 0, scaling=YARN | {"attention_factor": 1}), [1, 0])


def test_angles_are_worked_out_in_float64():
    cos, sin = nk.rope_tables(131072, 4, theta=3.0)
    assert (cos.shape, cos.dtype) == ((131072, 2), F32)
    assert_close(sin[-1], np.sin([131071, 131071 / np.sqrt(3)]))


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"type": "linear", "factor": 2.5},
        {"rope_type": "llama3", **LLAMA3},
        YARN,
        YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False, "attention_factor": None},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
    ids=str,
)
def test_tables_are_transformers(scaling):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    scaling = scaling | {"rope_theta": 5e5}
    config = llama.LlamaConfig(head_dim=64, max_position_embeddings=16384, rope_parameters=dict(scaling))
    theirs = llama.LlamaRotaryEmbedding(config)
    cos, sin = (nk.to_numpy(table)[1].astype(F64) for table in nk.rope_tables(2, 64, scaling=scaling))
    np.testing.assert_allclose(np.arctan2(sin, cos), theirs.inv_freq, rtol=2e-6)
    np.testing.assert_allclose(np.hypot(sin, cos), theirs.attention_scaling, rtol=2e-7)


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("case", onnx_cases("RotaryEmbedding"), ids=str)
def test_onnxs_cases(device, case):
    (x, cos, sin, *positions), (want,), options = case.inputs, case.outputs, case.attributes
    heads = options.get("num_heads")
    x, want = (a.transpose(0, 2, 1, 3) if a.ndim == 4 else a.reshape(*a.shape[:2], heads, -1) for a in (x, want))
    half = (options.get("rotary_embedding_dim") or x.shape[-1]) // 2
    arrays = [on(device, np.ascontiguousarray(a)) for a in (x, cos[..., :half], sin[..., :half])]
    positions = on(device, positions[0], "int64") if positions else None
    assert_close(nk.rope(*arrays, positions=positions, interleaved=bool(options.get("interleaved"))), want)


@pytest.mark.on("webgpu", "cuda", "simulator")
@pytest.mark.parametrize("rows", [4, 0])
def test_a_position_out_of_range_on_a_gpu_gives_nan(device, rows):
    x, (cos, sin), positions = noise((6, 3, 64)), noise((2, rows, 16), seed=1), np.array([1, 4, -1, 2**32, -(2**62), 3])
    want, good = x.astype(F64), (positions >= 0) & (positions < rows)
    want[~good, :, :32] = np.nan
    want[good] = reference.rope(x[good], cos, sin, positions=positions[good])
    assert_close(nk.rope(*(on(device, a) for a in (x, cos, sin)), positions=on(device, positions, "int64")), want)


@pytest.mark.parametrize("position", [4, -1])
def test_a_position_out_of_range_on_the_cpu_writes_nothing(position):
    x = noise((2, 3, 64))
    with pytest.raises(IndexError, match=f"rope: positions holds {position}, expected"):
        nk.rope(x, *nk.rope_tables(4, 32), positions=np.array([1, position]), out=x)
    assert np.array_equal(x, noise((2, 3, 64)))


def test_a_result_may_lie_over_its_tables(device):
    memory = noise((5, 3, 64))
    want, x = reference.rope(memory, memory[:, 0, :32], memory[:, 1, :32]), on(device, memory)
    assert_close(nk.rope(x, x[:, 0, :32], x[:, 1, :32], out=x), want)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": noise((5, 8))}, nk.ShapeError, r"x has shape \(5, 8\), expected 3 or more axes"),
        ({"x": noise((5, 3, 7))}, nk.ShapeError, "cos has shape .*, expected at most 3 columns"),
        ({"x": noise((6, 3, 8))}, nk.ShapeError, "cos has shape .*, expected a row for each of 6 tokens"),
        ({"x": np.ones((5, 3, 8), int)}, nk.DTypeError, "x is int64"),
        ({"sin": noise((5, 3))}, nk.ShapeError, "sin has shape .* like cos"),
        ({"sin": noise((5, 4), F64)}, nk.DTypeError, "sin is float64"),
        (dict.fromkeys(("cos", "sin"), noise((3, 5, 4))), nk.ShapeError, r"cos has .* broadcast to \(2, 5\)"),
        (dict.fromkeys(("cos", "sin"), noise((2, 1, 4))), nk.ShapeError, "cos has .* each of 5 tokens"),
        ({"positions": np.zeros(5)}, nk.DTypeError, "positions is float64"),
        ({"positions": np.zeros(4, int)}, nk.ShapeError, r"positions has .* broadcasts to \(2, 5\)"),
        ({"interleaved": "yes"}, ValueError, "interleaved is 'yes', expected True or False"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=f"rope: {message}"):
        nk.rope(**{"x": noise((2, 5, 3, 8)), "cos": noise((5, 4)), "sin": noise((5, 4))} | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"length": -1}, "length is -1"),
        ({"dim": 5}, "dim is 5, expected an even integer"),
        ({"theta": 0}, "theta is 0"),
        ({"scaling": {"rope_type": "dynamic", "factor": 2}}, "scaling has type 'dynamic', expected 'default'"),
        ({"scaling": {"factor": 2}}, "scaling has type None"),
        ({"scaling": {"rope_type": "linear"}}, "scaling's factor is None"),
        ({"scaling": {"rope_type": "llama3", "factor": 8}}, "scaling's low_freq_factor is None"),
    ],
)
def test_bad_tables(change, message):
    with pytest.raises(ValueError, match=f"rope_tables: {message}"):
        nk.rope_tables(**{"length": 4, "dim": 8} | change)


def test_divisors_slow_each_frequency():
    cos, sin = nk.rope_tables(9, 2, divisors=[8.0])
    np.testing.assert_allclose([cos[8].item(), sin[8].item()], [0.540302, 0.841471], atol=1e-6)
    for divisors, message in [([1.0, 2.0], r"has shape \(2,\), expected \(1,\)"), ([0.0], "holds 0.0")]:
        with pytest.raises(ValueError, match=f"rope_tables: divisors {message}"):
            nk.rope_tables(9, 2, divisors=divisors)
