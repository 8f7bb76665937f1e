"""Fused attention, its gradient, and a paged cache of keys and values for decoding."""

from typing import Any

from nkern.arrays import adapters
from nkern.arrays.adapters import AnyArray
from nkern.dispatch.op import Op
from nkern.ir.schema import Gradients, ShapeDtype, Wanted, like, shaped
from nkern.ops import gradients
from nkern.ops.attention import plan as plans
from nkern.ops.tables import tables_of
from nkern.sequences import Sequences

__all__ = ["append_kv", "attention", "attention_bwd", "paged_attention"]

_SCORES = {"scale": float | None, "window": int | None, "softcap": float | None}
_OPTIONS = {"causal": bool} | _SCORES


def _shapes(q: Any, v: Any, **_: Any) -> tuple[ShapeDtype, ShapeDtype]:
    return shaped(q, (*q.shape[:-1], v.shape[-1])), shaped(q, q.shape[:-1], gradients.widened(q.dtype))


def _vjp(wanted: Wanted, grad: Any, grad_lse: Any, q: Any, k: Any, v: Any, y: Any, lse: Any, *rest: Any) -> Gradients:
    arrays = y.new_zeros(y.shape) if grad is None else grad, q, k, v, y, lse, grad_lse, *rest[:2]
    return *_BWD.run(arrays, rest[2:], None), None, None


_ATTENTION = Op(
    "attention", plans.forward, "q k v mask? sequences?", _OPTIONS, family="attention", results=2, shapes=_shapes,
    vjp=_vjp, saves="q k v 0 1 mask sequences",
)  # fmt: skip
_BWD = Op(
    "attention_bwd", plans.backward, "grad q k v y lse grad_lse? mask? sequences?", _OPTIONS, family="attention",
    results=3, shapes=like("q", "k", "v"),
)  # fmt: skip
_PAGED = Op(
    "paged_attention", plans.paged, "q k_pages v_pages page_table lengths sequences?", _SCORES, family="attention",
    shapes=lambda q, v_pages, **_: _shapes(q, v_pages)[0],
)  # fmt: skip
_APPEND = Op(
    "append_kv", plans.append, "k v k_pages! v_pages! page_table lengths! sequences?", family="attention", results=0,
    shapes=lambda **_: (),
)  # fmt: skip


def _table(op: Op, seqs: Sequences | None, packed: tuple[Any, ...], page_table: AnyArray = None) -> AnyArray:
    """The table of `seqs`, which must fill the rows of the first of `packed`, and have its slots in `page_table`."""
    first, name = packed[0], "k" if op is _APPEND else "q"
    if seqs is None or first is None:
        return None
    if page_table is None:
        (table,) = tables_of(seqs, op.name, packed[::-1], name, None, 1)
    else:
        (table,) = tables_of(seqs, op.name, (*packed, page_table), "page_table", 2, 1)
    shape = (first if hasattr(first, "shape") else adapters.layout_of(first, f"{op.name}: {name}")).shape
    if len(shape) == 3:
        seqs._check_rows(shape[0], op.name, name)
    return table


def attention(
    q: AnyArray, k: AnyArray, v: AnyArray, *, causal: bool = False, scale: float | None = None,
    window: int | None = None, softcap: float | None = None, mask: AnyArray = None, seqs: Sequences | None = None,
    return_lse: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """`softmax(scale * q @ k.T) @ v` for each head, without storing the scores.

    `q` is (B, Tq, H, D), `k` is (B, Tk, Hkv, D), `v` is (B, Tk, Hkv, Dv) and the result is (B, Tq, H, Dv). Query head
    h reads head `h // (H / Hkv)`. D and Dv are 1 to 256, and `scale` is by default `D ** -0.5`. With `seqs` the arrays
    are packed, (A, H, D), and each sequence attends to itself.

    Query i stands at position `p = i + Tk - Tq`. `causal` shows it the keys up to p, and `window` only those less than
    so far from p. `softcap=c` maps a score to `c * tanh(score / c)`, before any masking. `mask` broadcasts to
    (B, H, Tq, Tk), and is added, or is bool with True for a key that is seen. A query that sees no key gives zeros.

    With `return_lse` the result, and `out`, is `(y, lse)`: the scores' log-sum-exp is float32 (B, Tq, H).

    >>> zeros, v = np.zeros((1, 3, 1, 1)), np.array([2.0, 4.0, 9.0]).reshape(1, 3, 1, 1)
    >>> nk.attention(zeros, zeros, v, causal=True).ravel()
    array([2., 3., 5.])
    """
    if mask is not None and adapters.is_tracked(mask):
        raise RuntimeError("attention: mask requires grad, expected one that does not, as it has no gradient")
    arrays = q, k, v, mask, _table(_ATTENTION, seqs, (q, k, v))
    outs = out if return_lse or out is None else (out, None)
    results = _ATTENTION.run(arrays, (causal, scale, window, softcap), outs)
    return results if return_lse else results[0]


def attention_bwd(
    grad: AnyArray, q: AnyArray, k: AnyArray, v: AnyArray, y: AnyArray, lse: AnyArray, *, causal: bool = False,
    scale: float | None = None, window: int | None = None, softcap: float | None = None, mask: AnyArray = None,
    seqs: Sequences | None = None, grad_lse: AnyArray = None, out: Any = None,
) -> tuple[AnyArray, AnyArray, AnyArray]:  # fmt: skip
    """`(d_q, d_k, d_v)`, from the `y` and `lse` that `attention` gave for the same arguments.

    `grad` is the gradient of `y`, and `grad_lse` that of `lse`, if the loss depends on it too.

    >>> zeros = np.zeros((1, 2, 1, 1))
    >>> y, lse = nk.attention(zeros, zeros, zeros, causal=True, return_lse=True)
    >>> nk.attention_bwd(zeros + 1, zeros, zeros, zeros, y, lse, causal=True)[2].ravel()
    array([1.5, 0.5])
    """
    arrays = grad, q, k, v, y, lse, grad_lse, mask, _table(_BWD, seqs, (q,))
    return _BWD.run(arrays, (causal, scale, window, softcap), out)


def append_kv(
    k: AnyArray, v: AnyArray, k_pages: AnyArray, v_pages: AnyArray, page_table: AnyArray, lengths: AnyArray, *,
    seqs: Sequences | None = None,
) -> None:  # fmt: skip
    """Write new tokens after the `lengths[slot]` that each slot has, and add their number to `lengths`.

    `k` and `v` are (B, T, Hkv, D) with sequence b in slot b, or (A, Hkv, D) with `seqs`, which names their slots. They
    are cast to the dtype of the pages, which are (pages, page_size, Hkv, D). `page_table` is (slots, most pages), and
    token j of slot s lies at `pages[page_table[s, j // page_size], j % page_size]`.

    >>> pages, lengths, new = np.zeros((2, 2, 2, 1, 1)), np.array([1]), np.full((1, 2, 1, 1), 7.0)
    >>> nk.append_kv(new, new, *pages, np.array([[1, 0]]), lengths)
    >>> pages[0].ravel(), lengths
    (array([7., 0., 0., 7.]), array([3]))
    """
    _APPEND.run((k, v, k_pages, v_pages, page_table, lengths, _table(_APPEND, seqs, (k,), page_table)), (), None)


def paged_attention(
    q: AnyArray, k_pages: AnyArray, v_pages: AnyArray, page_table: AnyArray, lengths: AnyArray, *,
    seqs: Sequences | None = None, scale: float | None = None, window: int | None = None, softcap: float | None = None,
    out: AnyArray = None,
) -> AnyArray:  # fmt: skip
    """Causal `attention` to the tokens that `append_kv` has stored, by queries that are each slot's last tokens.

    `q` is (B, T, H, D) with sequence b in slot b, or (A, H, D) with `seqs`. Tokens that no query sees have no effect,
    nor have their entries in the table. `lengths` is read on the device, so one recorded graph serves every length.

    >>> v_pages = np.array([1.0, 3.0, np.nan]).reshape(1, 3, 1, 1)
    >>> nk.paged_attention(np.zeros((1, 1, 1, 1)), v_pages, v_pages, np.array([[0]]), np.array([2])).ravel()
    array([2.])
    """
    arrays = q, k_pages, v_pages, page_table, lengths, _table(_PAGED, seqs, (q,), page_table)
    return _PAGED.run(arrays, (scale, window, softcap), out)
