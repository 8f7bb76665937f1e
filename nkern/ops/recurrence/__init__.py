"""RWKV's steps along sequences.

Inputs are dense, (B, T, ...) with sequence b in slot b, or packed, (A, ...) with `seqs`. A `state` is float32 (float64
with float64 inputs), has an entry for each slot, may be a view, and is updated in place in the slots that are named.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.dispatch.op import Op
from nkern.errors import kind_of
from nkern.ops.recurrence import plan as plans
from nkern.sequences import Sequences

__all__ = ["channel_mix", "time_mix_v4", "time_mix_v5", "time_mix_v6", "time_mix_v7", "token_shift"]


def _op(name: str, planner: Callable[..., None], arrays: str, variant: str = "") -> Op:
    return Op(name, planner, f"{arrays} table? marks?", family="recurrence", variant=variant)


_SHIFT = _op("token_shift", partial(plans.shift, False), "x mix state")
_SHIFT_AND_UPDATE = _op("token_shift", partial(plans.shift, True), "x mix state!", "update")
_SHIFTS = _op("token_shifts", plans.shifts, "x mixes state!")
_CHANNEL_MIX = _op("channel_mix", plans.channel_mix, "r v x state!")
_V4, _V5, _V6 = (
    _op(f"time_mix_v{version}", partial(plans.time_mix, version), "r k v log_decay first state!")
    for version in (4, 5, 6)
)
_V7 = _op("time_mix_v7", partial(plans.time_mix, 7), "r k v log_decay a b state!")


def _run(op: Op, arrays: tuple[Any, ...], seqs: Sequences | None, out: AnyArray, state_axes: int = 2) -> AnyArray:
    """The state is the last of the arrays."""
    if seqs is None or arrays[-1] is None:
        return op.run((*arrays, None, None), (), out)
    if not isinstance(seqs, Sequences):
        raise TypeError(f"{op.name}: seqs is {kind_of(seqs)}, expected an nkern.Sequences")
    return op.run((*arrays, *seqs._tables_for(arrays[-1], op.name, "state", state_axes)), (), out)


def token_shift(
    x: AnyArray,
    mix: AnyArray,
    state: AnyArray,
    *,
    seqs: Sequences | None = None,
    update: bool = False,
    out: AnyArray = None,
) -> AnyArray:
    """`mix * x + (1 - mix) * previous`, where the token before a sequence's first is `state[slot]`.

    `x` is (B, T, C), or (A, C) with `seqs`; `mix` is (C,) or of `x`'s shape; `state` is (slots, C).
    With `update`, each sequence's last `x` is then stored in its slot.

    >>> state = np.array([[8.0]])
    >>> nk.token_shift(np.array([[[2.0], [4.0]]]), np.array([0.5]), state, update=True).ravel(), state
    (array([5., 3.]), array([[4.]]))
    """
    return _run(_SHIFT_AND_UPDATE if update else _SHIFT, (x, mix, state), seqs, out)


def token_shifts(x: AnyArray, mixes: AnyArray, state: AnyArray, *, seqs: Sequences | None = None) -> AnyArray:
    """For models: `token_shift` with `update`, by each of `mixes`, (G, C) or (G, *x.shape), into (G, *x.shape)."""
    return _run(_SHIFTS, (x, mixes, state), seqs, None)


def channel_mix(
    r: AnyArray, v: AnyArray, x: AnyArray, state: AnyArray, *, seqs: Sequences | None = None, out: AnyArray = None
) -> AnyArray:
    """`sigmoid(r) * v`, and each sequence's last `x` stored in its slot of `state`, which is (slots, C).

    >>> state, ones = np.zeros((1, 1)), np.ones((1, 2, 1))
    >>> nk.channel_mix(0 * ones, 6 * ones, 7 * ones, state).ravel(), state
    (array([3., 3.]), array([[7.]]))
    """
    return _run(_CHANNEL_MIX, (r, v, x, state), seqs, out)


def time_mix_v4(
    r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, first: AnyArray, state: AnyArray, *,
    seqs: Sequences | None = None, out: AnyArray = None,
) -> AnyArray:  # fmt: skip
    """RWKV-4's weighted mean of past values. `r`, `k` and `v` are (..., C); `w = log_decay` and `u = first` are (C,).

    `state` is (slots, 3, C), with rows `num`, `den` and `p` that start at 0, 0 and -1e30. For each token:

        m = max(p, u + k);  y = sigmoid(r) * (e^(p-m) num + e^(u+k-m) v) / (e^(p-m) den + e^(u+k-m))
        m = max(p + w, k);  num = e^(p+w-m) num + e^(k-m) v;  den = e^(p+w-m) den + e^(k-m);  p = m

    >>> v, state = np.array([[[2.0], [6.0]]]), np.array([[[0.0], [0.0], [-1e30]]])
    >>> nk.time_mix_v4(0 * v, 0 * v, v, np.zeros(1), np.zeros(1), state).ravel()
    array([1., 2.])
    """
    return _run(_V4, (r, k, v, log_decay, first, state), seqs, out, state_axes=3)


def time_mix_v5(
    r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, first: AnyArray, state: AnyArray, *,
    seqs: Sequences | None = None, out: AnyArray = None,
) -> AnyArray:  # fmt: skip
    """RWKV-5's linear attention. `r`, `k` and `v` are (..., H, N); `w = log_decay` and `u = first` are (H, N).

    `state` is (slots, H, N, N), as [key, value], and starts at 0. N is at most 128. For each token and head:

        y[j] = sum_i r[i] (S[i,j] + u[i] k[i] v[j]);  S[i,j] = e^w[i] S[i,j] + k[i] v[j]

    >>> ones, zero = np.ones((1, 3, 1, 1)), np.zeros((1, 1))
    >>> nk.time_mix_v5(ones, ones, ones, zero, zero, np.zeros((1, 1, 1, 1))).ravel()
    array([0., 1., 2.])
    """
    return _run(_V5, (r, k, v, log_decay, first, state), seqs, out, state_axes=4)


def time_mix_v6(
    r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, first: AnyArray, state: AnyArray, *,
    seqs: Sequences | None = None, out: AnyArray = None,
) -> AnyArray:  # fmt: skip
    """`time_mix_v5` with a `log_decay` for each token, of `r`'s shape.

    >>> ones, zero = np.ones((1, 3, 1, 1)), np.zeros((1, 1))
    >>> nk.time_mix_v6(ones, ones, ones, np.log(ones / 2), zero, np.zeros((1, 1, 1, 1))).ravel()
    array([0. , 1. , 1.5])
    """
    return _run(_V6, (r, k, v, log_decay, first, state), seqs, out, state_axes=4)


def time_mix_v7(
    r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, a: AnyArray, b: AnyArray, state: AnyArray, *,
    seqs: Sequences | None = None, out: AnyArray = None,
) -> AnyArray:  # fmt: skip
    """RWKV-7's delta rule. The inputs are all (..., H, N), with `w = log_decay`.

    `state` is (slots, H, N, N), as [key, value], and starts at 0. N is at most 128. For each token and head:

        z[j] = sum_i a[i] S[i,j];  S[i,j] = e^w[i] S[i,j] + b[i] z[j] + k[i] v[j];  y[j] = sum_i r[i] S[i,j]

    >>> ones = np.ones((1, 3, 1, 1))
    >>> nk.time_mix_v7(ones, ones, ones, 0 * ones, -ones, ones / 2, np.zeros((1, 1, 1, 1))).ravel()
    array([1.  , 1.5 , 1.75])
    """
    return _run(_V7, (r, k, v, log_decay, a, b, state), seqs, out, state_axes=4)
