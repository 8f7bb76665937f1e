"""Attention refuses bad arguments by name, and writes nothing."""

import numpy as np
import pytest

import nkern as nk
from tests.support.checking import F16, F32, F64

SEQS = nk.Sequences([2, 3])


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


def dense():
    return {"q": ones(2, 3, 4, 8), "k": ones(2, 5, 2, 8), "v": ones(2, 5, 2, 8)}


def packed(**changes):
    return {"q": ones(5, 4, 8), "k": ones(5, 2, 8), "v": ones(5, 2, 8), "seqs": SEQS} | changes


def cache():
    pages = {"k_pages": np.zeros((4, 2, 2, 8), F32), "v_pages": np.zeros((4, 2, 2, 8), F32)}
    return pages | {"page_table": np.arange(4).reshape(2, 2), "lengths": np.ones(2, int)}


SCORES = [
    *(
        ({"window": window}, ValueError, f"window is {window!r}, expected an integer of at least 1")
        for window in (0, -3, 2.0, True)
    ),
    *(({"softcap": cap}, ValueError, "softcap is .*, expected a") for cap in (0, -1.0, 1e-60, np.nan, np.inf, "1")),
    *(({"scale": scale}, ValueError, "scale is .*, expected a") for scale in (np.nan, np.inf, 1e39, "1")),
    ({"seqs": [2, 3]}, TypeError, "seqs is a list, expected an nkern.Sequences"),
    ({"seqs": SEQS}, nk.ShapeError, r"q has shape .*, expected \(A, H, D\) with seqs"),
    ({"q": ones(3, 4, 8)}, nk.ShapeError, r"q has shape \(3, 4, 8\), expected \(B, T, H, D\)"),
    ({"q": ones(2, 3, 3, 8)}, nk.ShapeError, "k(_pages)? has 2 heads, expected a number that divides q's 3"),
    ({"q": ones(2, 3, 4, 257)}, nk.ShapeError, "q has shape .*, expected heads of 1 to 256 channels"),
    ({"q": ones(2, 3, 4, 0)}, nk.ShapeError, "q has shape .*, expected heads of 1 to 256 channels"),
    ({"q": ones(2, 3, 4, 7)}, nk.ShapeError, r"k(_pages)? has shape .*, expected \(.*, 7\) for q"),
    ({"q": ones(2, 3, 4, 8, dtype="int32")}, nk.DTypeError, "q is int32"),
    ({"q": None}, TypeError, "q is None"),
]
DENSE = [
    ({"causal": "yes"}, ValueError, "causal is 'yes', expected True or False"),
    ({"k": ones(1, 5, 2, 8)}, nk.ShapeError, r"k has shape \(1, 5, 2, 8\), expected \(2, 5, 2, 8\)"),
    ({"v": ones(2, 4, 2, 8)}, nk.ShapeError, r"v has shape \(2, 4, 2, 8\), expected \(2, 5, 2, 8\)"),
    ({"v": ones(2, 5, 2, 300)}, nk.ShapeError, "v has shape .*, expected heads of 1 to 256"),
    ({"k": ones(2, 5, 2, 8, dtype=F16)}, nk.DTypeError, "k is float16, expected float32 like q"),
    *(
        ({"mask": ones(*shape)}, nk.ShapeError, r"mask has .* = \(2, 4, 3, 5\)")
        for shape in [(2, 3, 5), (4,), (1,) * 5]
    ),
    ({"mask": ones(5, dtype="int64")}, nk.DTypeError, "mask is int64, expected bool"),
    ({"mask": ones(5, dtype=F64)}, nk.DTypeError, "mask is float64"),
    (packed(mask=ones(5)), ValueError, "mask is an array, expected None with seqs"),
    (packed(q=ones(6, 4, 8)), nk.ShapeError, "the lengths of seqs sum to 5, expected q's 6 rows"),
    (packed(k=ones(6, 2, 8)), nk.ShapeError, r"k has shape \(6, 2, 8\), expected \(5, 2, 8\)"),
]
GRADIENTS = [
    ({"grad": ones(2, 3, 4, 7)}, nk.ShapeError, r"grad has shape .*, expected \(2, 3, 4, 8\)"),
    ({"y": ones(2, 3, 4, 8, dtype=F16)}, nk.DTypeError, "y is float16, expected float32 like q"),
    ({"lse": ones(2, 4, 3)}, nk.ShapeError, r"lse has shape \(2, 4, 3\), expected \(2, 3, 4\)"),
    ({"grad_lse": ones(2, 3, 4, dtype=F16)}, nk.DTypeError, "grad_lse is float16, expected float32"),
]
PAGES = [
    ({"k_pages": ones(8, 2, 8)}, nk.ShapeError, r"k_pages has shape .*, expected \(pages, page_size, Hkv, D\)"),
    ({"k_pages": ones(4, 0, 2, 8)}, nk.ShapeError, "k_pages has shape .*, none of them 0"),
    ({"v_pages": ones(3, 2, 2, 8)}, nk.ShapeError, r"v_pages has shape .*, expected \(4, 2, 2, 8\)"),
    ({"v_pages": ones(4, 2, 2, 8, dtype=F16)}, nk.DTypeError, "v_pages is float16, expected float32 like k_pages"),
    ({"page_table": ones(2, 2)}, nk.DTypeError, "page_table is float32, expected int32 or int64"),
    ({"page_table": np.arange(4)}, nk.ShapeError, r"page_table has shape \(4,\), expected \(slots, most pages\)"),
    ({"lengths": np.ones(3, int)}, nk.ShapeError, r"lengths has shape \(3,\), expected \(2,\)"),
    ({"page_table": np.zeros((1, 2), int), "lengths": np.ones(1, int)}, nk.ShapeError, "slot 1 is out of range"),
    ({"seqs": nk.Sequences([1], [2])}, nk.ShapeError, "slot 2 is out of range for page_table"),
]
APPENDS = [
    ({"k": ones(2, 1, 1, 8)}, nk.ShapeError, r"k has shape \(2, 1, 1, 8\), expected \(2, 1, 2, 8\) for k_pages"),
    ({"v": ones(2, 2, 2, 8)}, nk.ShapeError, r"v has shape \(2, 2, 2, 8\), expected \(2, 1, 2, 8\) for v_pages"),
    ({"lengths": np.broadcast_to(1, (2,))}, ValueError, "lengths has strides"),
    (dict.fromkeys(("k_pages", "v_pages"), ones(4, 2, 2, 8)), ValueError, "overlaps ._pages"),
]


def refused(op, arguments, changes, error, message):
    before = {name: x.copy() for name, x in arguments.items() if isinstance(x, np.ndarray)}
    with pytest.raises(error, match=f"^{op}: .*{message}"):
        getattr(nk, op)(**arguments | changes)
    assert all(np.array_equal(arguments[name], x) for name, x in before.items())


@pytest.mark.parametrize(("changes", "error", "message"), SCORES + DENSE)
def test_attention(changes, error, message):
    refused("attention", dense() | {"out": np.zeros((2, 3, 4, 8), F32)}, changes, error, message)


@pytest.mark.parametrize(("changes", "error", "message"), SCORES + DENSE + GRADIENTS)
def test_attention_bwd(changes, error, message):
    results = {"grad": ones(2, 3, 4, 8), "y": ones(2, 3, 4, 8), "lse": ones(2, 3, 4)}
    refused("attention_bwd", dense() | results, changes, error, message)


@pytest.mark.parametrize(("changes", "error", "message"), SCORES + PAGES)
def test_paged_attention(changes, error, message):
    refused("paged_attention", cache() | {"q": ones(2, 3, 4, 8)}, changes, error, message)


@pytest.mark.parametrize(("changes", "error", "message"), PAGES + APPENDS)
def test_append_kv(changes, error, message):
    refused("append_kv", cache() | {"k": ones(2, 1, 2, 8), "v": ones(2, 1, 2, 8)}, changes, error, message)


@pytest.mark.parametrize("bad", [{"window": 2.0}, {"window": True}, {"softcap": 0.0}, {"softcap": -2.0}])
def test_a_bad_option_is_refused_whatever_came_before(bad):
    for good in 1, 2:
        nk.attention(
            **dense(), **{name: type(value)(good) if name == "softcap" else good for name, value in bad.items()}
        )
    refused("attention", dense(), bad, ValueError, "expected")
