"""Attention's conventions, with the answers written out."""

import ml_dtypes
import numpy as np
import pytest

import nkern as nk
from nkern import reference
from tests.families.attention import HEADS, WIDE, both
from tests.support.checking import BF16, F32, assert_close, assert_reads, noise, on
from tests.support.targets import HARDWARE

SIZE = HEADS[2]


def tokens(device, values, size=SIZE, dtype=F32):
    """One sequence of one head, with each token's number in every channel. All sizes would compile on a GPU."""
    return on(device, np.reshape(values, (1, -1, 1, 1)).repeat(size, -1), dtype)


def means(device, queries, values, **options):
    """With q = k = 0, a query gets the mean of the values that it sees."""
    zeros = tokens(device, [0] * queries), tokens(device, [0] * len(values))
    return nk.to_numpy(nk.attention(*zeros, tokens(device, values), **options))[0, :, 0, -1]


@pytest.mark.parametrize(
    ("queries", "values", "options", "want"),
    [
        (2, [1, 2, 3, 4], {"causal": True}, [2, 2.5]),
        (3, [2, 4], {"causal": True}, [0, 2, 3]),
        (4, [1, 2, 3, 4], {"causal": True, "window": 2}, [1, 1.5, 2.5, 3.5]),
        (4, [1, 2, 3, 4], {"window": 2}, [1.5, 2, 3, 3.5]),
        (2, [1, 100], {"causal": True, "softcap": 1}, [1, 50.5]),
    ],
    ids=["fewer queries than keys", "a query that sees nothing", "a window", "a window both ways", "a masked cap"],
)
def test_which_keys_a_query_sees(device, queries, values, options, want):
    assert_reads(means(device, queries, values, **options), want, places=5)


def test_a_query_that_sees_nothing_has_no_gradient(device):
    q, k, v = tokens(device, [1, 0, 0]), tokens(device, [0, 0]), tokens(device, [2, 4])
    y, lse = nk.attention(q, k, v, causal=True, return_lse=True)
    assert_close(lse[0, :, 0], [-np.inf, 0, np.log(2)])
    d_q, d_k, d_v = nk.attention_bwd(tokens(device, [1, 1, 1]), q, k, v, y, lse, causal=True)
    assert not nk.to_numpy(d_q).any() and not nk.to_numpy(d_k).any()
    assert_reads(d_v[0, :, 0, 0], [1.5, 0.5])


def test_neighbouring_heads_share_their_keys(device):
    v = on(device, np.array([10, 20]).reshape(1, 1, 2, 1).repeat(SIZE, -1))
    y = nk.attention(on(device, np.zeros((1, 1, 6, SIZE))), v, v)
    assert_reads(y[0, 0, :, 0], [10, 10, 10, 20, 20, 20], places=5)


@pytest.mark.parametrize(
    ("target", "size"),
    [
        pytest.param(target, size, marks=[pytest.mark.thorough] * (target == "webgpu" and size != SIZE))
        for target in HARDWARE
        for size in (1, 64, 80, 128, 256)
    ],
)
def test_empty_sequences_take_no_rows(device, size):
    zeros, v = (tokens(device, values, size)[0] for values in ([0, 0], [1, 3]))
    assert_reads(nk.attention(zeros, zeros, v, seqs=nk.Sequences([0, 2, 0]))[:, 0], np.full((2, size), 2))


@pytest.mark.parametrize(
    ("target", "queries"),
    [
        *((target, 1) for target in HARDWARE),
        *(pytest.param(target, 40, marks=[pytest.mark.thorough] * (target != "cuda")) for target in HARDWARE),
    ],
)
def test_a_mask_of_the_least_number_hides_a_key_only_beside_others(device, queries):
    least = np.finfo(F32).min
    for mask, want in ([least, 0, least, 0], 3), ([least] * 4, 2.5), ([-np.inf, least] * 2, 3), ([-np.inf] * 4, 0):
        assert_reads(means(device, queries, [1, 2, 3, 4], mask=on(device, mask)), [want] * queries, places=5)


@pytest.mark.parametrize(
    ("target", "queries", "dtype"),
    [
        *((target, 5, F32) for target in HARDWARE),
        *(pytest.param(target, 200, BF16, marks=[pytest.mark.thorough] * (target != "cuda")) for target in HARDWARE),
    ],
)
def test_gradients_where_a_mask_adds_a_huge_number_to_every_key(device, queries, dtype):
    """As transformers' eager masks do for padding. -1e9 swallows a score in float32, as -1e20 does in float64."""
    rows = np.resize([np.finfo(F32).min, -1e9, 0, -np.inf, -1e20], queries).astype(F32)
    q, k, v, grad = (noise((1, length, 1, SIZE), dtype, seed) for seed, length in enumerate([queries, 7, 7, queries]))
    mask = rows[:, None].repeat(7, 1)
    *arrays, given = (on(device, x, x.dtype) for x in (q, k, v, mask))
    y, lse = nk.attention(*arrays, mask=given, return_lse=True)
    found = nk.attention_bwd(on(device, grad, dtype), *arrays, y, lse, mask=given)
    absorbing = np.where(mask == -1e9, -1e20, mask)
    for got, want in zip(found, reference.attention_bwd(grad, q, k, v, nk.to_numpy(y), None, mask=absorbing)):
        error = np.linalg.norm(nk.to_numpy(got).astype(np.float64) - want)
        assert error < 2 * max(float(ml_dtypes.finfo(dtype).eps), 1e-6) * np.linalg.norm(want)


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("queries", [1, 40])
def test_scores_far_from_zero(device, queries):
    q, v = tokens(device, [1] * queries), tokens(device, [1, 2, 6])
    for keys, want in ([1e30, -1e30, 1e30], 3.5), ([-1e30] * 3, 3), ([-1e4, -2e4, -3e4], 1):
        assert_reads(nk.attention(q, tokens(device, keys), v)[0, :, 0, 0], [want] * queries, places=5)


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize(
    ("target", "heads", "dtype"), [*((target, HEADS, F32) for target in HARDWARE), ("cuda", WIDE, BF16)], ids=str
)
def test_a_nan_spoils_its_own_sequence_and_no_other(target, device, name, heads, dtype, request):
    for case in both([70, 3, 5, 70], heads, dtype):
        if target in case.slow_on and not request.config.getoption("thorough"):
            continue
        inputs = case.inputs()
        clean = case.expected(inputs)
        inputs[name][70:73] = np.nan
        if "y" in inputs:
            inputs["y"][70:73] = np.nan
        results = case.run({name: on(device, x, x.dtype) for name, x in inputs.items()})
        assert np.isnan(nk.to_numpy(results[0])[70:73].astype(F32)).all()
        for got, want in zip(results, clean):
            others = np.delete(nk.to_numpy(got), [70, 71, 72], 0)
            assert_close(others, np.delete(want, [70, 71, 72], 0), slack=0.03 * (dtype == BF16))


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("queries", [2, 40])
def test_a_nan_in_a_hidden_key_has_no_effect(device, queries):
    q, k, v = tokens(device, [0] * queries), tokens(device, [0, 0, np.nan]), tokens(device, [1, 3, 7])
    assert_close(nk.attention(q, k, v, causal=True)[0, -2:, 0, 0], [2, np.nan])
    assert_close(nk.attention(q, k, v, mask=on(device, [True, True, False], bool))[0, -2:, 0, 0], [2, 2])


@pytest.mark.on(*HARDWARE)
def test_a_graph_follows_new_sequences(device):
    q, k, v = (noise((90, heads, SIZE), seed=seed) / 2 for seed, heads in enumerate((4, 2, 2)))
    arrays, seqs = [on(device, x) for x in (q, k, v)], nk.Sequences([30, 30, 30])
    with nk.capture(device) as graph:
        y = nk.attention(*arrays, causal=True, seqs=seqs)
        with pytest.raises(RuntimeError, match="has just recorded"):
            seqs.update([1, 89, 0])
    for lengths in [1, 89, 0], [2, 3, 85]:
        seqs.update(lengths)
        graph.replay()
        assert_close(y, reference.attention(q, k, v, causal=True, seqs=seqs))
