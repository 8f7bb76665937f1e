"""Decoding through pages: what lies past a length, indices out of range, and one graph for a whole generation."""

from unittest import mock

import numpy as np
import pytest

import nkern as nk
from nkern import reference
from nkern.dispatch.op import Op
from tests.support.checking import F32, assert_close, assert_reads, noise, on
from tests.support.targets import HARDWARE

SIZE, PAGE = 64, 4


class Cache:
    """Two slots of two pages each, for two heads."""

    def __init__(self, device, lengths, table=((3, 0), (1, 2)), index="int32"):
        self.device, self.before = device, [noise((4, PAGE, 2, SIZE), seed=seed) / 2 for seed in (1, 2)]
        self.pages = [on(device, x) for x in self.before]
        self.table, self.lengths = on(device, table, index), on(device, lengths, index)
        self.arrays = *self.pages, self.table, self.lengths

    def new(self, tokens, heads=2):
        return on(self.device, noise((2, tokens, heads, SIZE)) / 2)

    def changed_pages(self):
        return sorted({*np.nonzero([nk.to_numpy(x) != old for x, old in zip(self.pages, self.before)])[1].tolist()})

    def unseen(self, call):
        """Its result, where the host cannot see the indices first."""
        with nk.capture(self.device) as graph:
            result = call()
        graph.replay()
        return result


def test_what_lies_past_the_length_has_no_effect(device):
    k, v = (
        on(device, np.reshape(x, (1, 4, 1, 1)).repeat(SIZE, -1)) for x in ([0, 0, *[np.nan] * 2], [1, 3, *[np.nan] * 2])
    )
    table, lengths = on(device, [[0, -5]], "int32"), on(device, [2], "int32")
    assert_reads(
        nk.paged_attention(on(device, np.zeros((1, 1, 1, SIZE))), k, v, table, lengths).reshape(-1), [2] * SIZE
    )


@pytest.mark.on(*HARDWARE)
def test_queries_before_a_slots_first_token_give_zeros(device):
    cache = Cache(device, [0, 1])
    y = nk.to_numpy(nk.paged_attention(cache.new(2), *cache.arrays))
    assert not y[0].any() and not y[1, 0].any()
    assert_close(y[1, 1], cache.before[1][1, 0])


BAD_READS = [
    ([5, 6], [(3, 4), (1, 2)], "int32", r"page_table\[0, 1\] is 4, expected 0 <= page < 4"),
    ([5, 6], [(-1, 0), (1, 2)], "int32", r"page_table\[0, 0\] is -1"),
    ([5, 6], [(3, 2**32), (1, 2)], "int64", r"page_table\[0, 1\] is 4294967296"),
    ([9, 6], [(3, 0), (1, 2)], "int32", r"lengths\[0\] is 9, expected 0 to page_table's 8 tokens"),
    ([-1, 6], [(3, 0), (1, 2)], "int32", r"lengths\[0\] is -1"),
    ([2**32 + 1, 6], [(3, 0), (1, 2)], "int64", r"lengths\[0\] is 4294967297"),
]


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize(
    ("lengths", "table", "index", "message", "heads"),
    [(*bad, heads) for bad in BAD_READS for heads in ((2, 40) if "int32" in bad else (2,))],
)
def test_an_index_out_of_range_spoils_only_its_own_sequence(device, lengths, table, index, message, heads):
    cache = Cache(device, lengths, table, index)
    q, out = cache.new(1, heads), on(device, np.zeros((2, 1, heads, SIZE)))
    if device == "cpu":
        with pytest.raises(IndexError, match=f"paged_attention: {message}"):
            nk.paged_attention(q, *cache.arrays, out=out)
        assert not nk.to_numpy(out).any()
    y = nk.to_numpy(cache.unseen(lambda: nk.paged_attention(q, *cache.arrays)))
    assert np.isnan(y[0]).all()
    assert_close(y[1:], reference.paged_attention(nk.to_numpy(q)[1:], *cache.before, np.array([[1, 2]]), np.array([6])))


BAD_APPENDS = [
    ([7, 0], [(3, 0), (1, 2)], "int32", r"lengths\[0\] is 7, expected room for 2 more", [0, 1], [9, 2]),
    ([3, 0], [(3, 4), (1, 2)], "int32", r"page_table\[0, 1\] is 4", [1, 3], [5, 2]),
    ([4, 0], [(3, 2**32 + 2), (1, 2)], "int64", r"page_table\[0, 1\] is 4294967298", [1], [6, 2]),
    ([-1, 0], [(3, 0), (1, 2)], "int32", r"lengths\[0\] is -1", [1], [-1, 2]),
    ([2**31 - 1, 0], [(3, 0), (1, 2)], "int32", r"lengths\[0\] is 2147483647", [1], [2**31 - 1, 2]),
    ([2**32, 0], [(3, 0), (1, 2)], "int64", r"lengths\[0\] is 4294967296", [1], [2**32, 2]),
]


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize(("lengths", "table", "index", "message", "written", "after"), BAD_APPENDS)
def test_an_append_out_of_range_touches_no_other_page(device, lengths, table, index, message, written, after):
    cache = Cache(device, lengths, table, index)
    new = cache.new(2)
    if device == "cpu":
        with pytest.raises(IndexError, match=f"append_kv: {message}"):
            nk.append_kv(new, new, *cache.arrays)
        assert cache.changed_pages() == [] and nk.to_numpy(cache.lengths).tolist() == lengths
    y = cache.unseen(lambda: nk.append_kv(new, new, *cache.arrays) or nk.paged_attention(new[:, 1:], *cache.arrays))
    assert cache.changed_pages() == written and nk.to_numpy(cache.lengths).tolist() == after
    assert np.isnan(nk.to_numpy(y)[0]).all() and np.isfinite(nk.to_numpy(y)[1]).all()


@pytest.mark.on(*HARDWARE)
@pytest.mark.parametrize("replays", [False, True], ids=["calls", "one graph"])
def test_a_generation_is_causal_attention_and_plans_nothing(device, replays):
    """Keys and values interleave in one allocation, as in FlashInfer."""
    prompt, total = 125, 134
    q, k, v = (noise((2, total, heads, SIZE), seed=seed) / 2 for seed, heads in enumerate((4, 2, 2)))
    pool, table = on(device, np.full((18, 2, 16, 2, SIZE), np.nan)), np.random.default_rng(0).permutation(18)
    cache = pool[:, 0], pool[:, 1], on(device, table.reshape(2, 9), "int32"), on(device, [0, 0], "int32")

    def step(q, k, v):
        nk.append_kv(k, v, *cache)
        return nk.paged_attention(q, *cache)

    found = [np.array(nk.to_numpy(step(*(on(device, x[:, :prompt]) for x in (q, k, v)))))]
    inputs = [on(device, x[:, :1]) for x in (q, k, v)]
    with nk.capture(device) as graph:
        y = step(*inputs)
    nk.copy(inputs[0], out=on(device, q[:, :1])), nk.copy(inputs[1], out=on(device, k[:, :1]))
    with mock.patch.object(Op, "_plan", side_effect=AssertionError("a new length was planned")):
        for token in range(prompt, total):
            for x, target in zip((q, k, v), inputs):
                nk.copy(on(device, x[:, token : token + 1]), out=target)
            found.append(np.array(nk.to_numpy((graph.replay() or y) if replays else step(*inputs)), F32))
    assert_close(np.concatenate(found, 1), reference.attention(q, k, v, causal=True))


@pytest.mark.on(*HARDWARE)
def test_a_graph_follows_new_sequences_and_slots(device):
    host = [*np.full((2, 24, 8, 2, SIZE), np.nan, F32), np.arange(24).reshape(3, 8), np.zeros(3, int)]
    cache, seqs = [on(device, x, x.dtype) for x in host], nk.Sequences([20, 1])
    q, k = noise((21, 4, SIZE)) / 2, noise((21, 2, SIZE)) / 2
    queries, keys = on(device, q), on(device, k)
    with nk.capture(device) as graph:
        nk.append_kv(keys, keys, *cache, seqs=seqs)
        y = nk.paged_attention(queries, *cache, seqs=seqs)
    for lengths, slots in ([20, 1], [2, 0]), ([1, 20], [2, 1]), ([0, 21], [1, 0]):
        seqs.update(lengths, slots)
        graph.replay()
        host[0], host[1], host[3] = reference.append_kv(k, k, *host, seqs=seqs)
        assert_close(y, reference.paged_attention(q, *host, seqs=seqs))
    assert nk.to_numpy(cache[3]).tolist() == [22, 20, 21]
