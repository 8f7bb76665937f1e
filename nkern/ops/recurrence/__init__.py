"""RWKV's steps along sequences, and their gradients.

Inputs are dense, (B, T, ...) with sequence b in slot b, or packed, (A, ...) with `seqs`. A `state` is float32 (float64
with float64 inputs), has an entry for each slot, may be a view, and is updated in place in the slots that are named.
With `return_state` it is only read, and the result, and `out`, is `(y, new_state)`.

A `_bwd` takes the gradient of `y`, the forward op's arrays with the state as it was at the start, and `grad_state`,
the gradient of `new_state`. It gives a gradient for each of those arrays.
"""

from functools import partial
from typing import Any

from nkern.arrays.adapters import AnyArray
from nkern.ir.schema import like
from nkern.ops.recurrence import plan as plans
from nkern.ops.recurrence.forms import Recurrence, declared, tables
from nkern.sequences import Sequences

__all__ = [
    "channel_mix", "time_mix_v4", "time_mix_v4_bwd", "time_mix_v5", "time_mix_v5_bwd", "time_mix_v6", "time_mix_v6_bwd",
    "time_mix_v7", "time_mix_v7_bwd", "token_shift", "token_shift_bwd",
]  # fmt: skip


def _time_mix(version: int, inputs: str) -> Recurrence:
    planners = partial(plans.time_mix, version), partial(plans.time_mix_bwd, version)
    return Recurrence(f"time_mix_v{version}", planners, inputs, 3 if version == 4 else 4, has_d_state=version > 4)


_SHIFT = Recurrence("token_shift", (plans.shift, plans.shift_bwd), "x mix", 2, variant="update")
_READING_SHIFT = declared("token_shift", partial(plans.shift, "read"), "x mix state", shapes=like("x"))
_SHIFTS = declared("token_shifts", plans.shifts, "x mixes state!")
_CHANNEL_MIX = declared("channel_mix", plans.channel_mix, "r v x state!")
_V4, _V5, _V6 = (_time_mix(version, "r k v log_decay first") for version in (4, 5, 6))
_V7 = _time_mix(7, "r k v log_decay a b")


def token_shift(
    x: AnyArray, mix: AnyArray, state: AnyArray, *, seqs: Sequences | None = None, update: bool = False,
    return_state: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """`mix * x + (1 - mix) * previous`, where the token before a sequence's first is `state[slot]`.

    `x` is (B, T, C), or (A, C) with `seqs`; `mix` is (C,) or of `x`'s shape; `state` is (slots, C).
    With `update`, each sequence's last `x` is then stored in its slot. With `return_state` it is stored in a copy
    instead, whatever `update` is, and the result is `(y, new_state)`.

    >>> state = np.array([[8.0]])
    >>> nk.token_shift(np.array([[[2.0], [4.0]]]), np.array([0.5]), state, update=True).ravel(), state
    (array([5., 3.]), array([[4.]]))
    """
    return _SHIFT.forward((x, mix, state), seqs, return_state, out, None if update else _READING_SHIFT)


def token_shift_bwd(
    grad: AnyArray, x: AnyArray, mix: AnyArray, state: AnyArray, *, seqs: Sequences | None = None,
    grad_state: AnyArray = None, out: Any = None,
) -> tuple[AnyArray, AnyArray, AnyArray]:  # fmt: skip
    """`(d_x, d_mix, d_state)`. `state` is as it was before the shift, and `grad_state` the gradient of the new one.

    >>> x = np.array([[[2.0], [4.0]]])
    >>> [d.ravel() for d in nk.token_shift_bwd(np.ones_like(x), x, np.array([0.75]), np.array([[8.0]]))]
    [array([1.  , 0.75]), array([-4.]), array([0.25])]
    """
    return _SHIFT.backward((grad, x, mix, state), seqs, grad_state, out)


def token_shifts(x: AnyArray, mixes: AnyArray, state: AnyArray, *, seqs: Sequences | None = None) -> AnyArray:
    """For models: `token_shift` with `update`, by each of `mixes`, (G, C) or (G, *x.shape), into (G, *x.shape)."""
    return _SHIFTS.run((x, mixes, state, *tables(_SHIFTS, seqs, (state,))), (), None)


def channel_mix(
    r: AnyArray, v: AnyArray, x: AnyArray, state: AnyArray, *, seqs: Sequences | None = None, out: AnyArray = None
) -> AnyArray:
    """`sigmoid(r) * v`, and each sequence's last `x` stored in its slot of `state`, which is (slots, C).

    >>> state, ones = np.zeros((1, 1)), np.ones((1, 2, 1))
    >>> nk.channel_mix(0 * ones, 6 * ones, 7 * ones, state).ravel(), state
    (array([3., 3.]), array([[7.]]))
    """
    return _CHANNEL_MIX.run((r, v, x, state, *tables(_CHANNEL_MIX, seqs, (state,))), (), out)


def time_mix_v4(
    r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, first: AnyArray, state: AnyArray, *,
    seqs: Sequences | None = None, return_state: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """RWKV-4's weighted mean of past values. `r`, `k` and `v` are (..., C); `w = log_decay` and `u = first` are (C,).

    `state` is (slots, 3, C), with rows `num`, `den` and `p` that start at 0, 0 and -1e30. For each token:

        m = max(p, u + k);  y = sigmoid(r) * (e^(p-m) num + e^(u+k-m) v) / (e^(p-m) den + e^(u+k-m))
        m = max(p + w, k);  num = e^(p+w-m) num + e^(k-m) v;  den = e^(p+w-m) den + e^(k-m);  p = m

    With `return_state`, `state` is only read, and the result is `(y, new_state)`.

    >>> v, state = np.array([[[2.0], [6.0]]]), np.array([[[0.0], [0.0], [-1e30]]])
    >>> nk.time_mix_v4(0 * v, 0 * v, v, np.zeros(1), np.zeros(1), state).ravel()
    array([1., 2.])
    """
    return _V4.forward((r, k, v, log_decay, first, state), seqs, return_state, out)


def time_mix_v4_bwd(
    grad: AnyArray, r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, first: AnyArray,
    state: AnyArray, *, seqs: Sequences | None = None, out: Any = None,
) -> tuple[AnyArray, ...]:  # fmt: skip
    """`(d_r, d_k, d_v, d_log_decay, d_first, None)`, from the state as it was before the first token.

    The state has no gradient, so none passes from one call to the one before.

    >>> zeros, state = np.zeros((1, 2, 1)), np.array([[[0.0], [0.0], [-1e30]]])
    >>> nk.time_mix_v4_bwd(zeros + 1, zeros, zeros, zeros, np.zeros(1), np.zeros(1), state)[2].ravel()
    array([0.75, 0.25])
    """
    return _V4.backward((grad, r, k, v, log_decay, first, state), seqs, None, out)


def time_mix_v5(
    r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, first: AnyArray, state: AnyArray, *,
    seqs: Sequences | None = None, return_state: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """RWKV-5's linear attention. `r`, `k` and `v` are (..., H, N); `w = log_decay` and `u = first` are (H, N).

    `state` is (slots, H, N, N), as [key, value], and starts at 0. N is at most 128. For each token and head:

        y[j] = sum_i r[i] (S[i,j] + u[i] k[i] v[j]);  S[i,j] = e^w[i] S[i,j] + k[i] v[j]

    With `return_state`, `state` is only read, and the result is `(y, new_state)`.

    >>> ones, zero = np.ones((1, 3, 1, 1)), np.zeros((1, 1))
    >>> nk.time_mix_v5(ones, ones, ones, zero, zero, np.zeros((1, 1, 1, 1))).ravel()
    array([0., 1., 2.])
    """
    return _V5.forward((r, k, v, log_decay, first, state), seqs, return_state, out)


def time_mix_v5_bwd(
    grad: AnyArray, r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, first: AnyArray,
    state: AnyArray, *, seqs: Sequences | None = None, grad_state: AnyArray = None, out: Any = None,
) -> tuple[AnyArray, ...]:  # fmt: skip
    """`(d_r, d_k, d_v, d_log_decay, d_first, d_state)`.

    `state` is as it was before the first token, and `grad_state` is the gradient of the state after the last.

    >>> ones, zero = np.ones((1, 3, 1, 1)), np.zeros((1, 1))
    >>> nk.time_mix_v5_bwd(ones, ones, ones, ones, zero, zero, np.zeros((1, 1, 1, 1)))[2].ravel()
    array([2., 1., 0.])
    """
    return _V5.backward((grad, r, k, v, log_decay, first, state), seqs, grad_state, out)


def time_mix_v6(
    r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, first: AnyArray, state: AnyArray, *,
    seqs: Sequences | None = None, return_state: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """`time_mix_v5` with a `log_decay` for each token, of `r`'s shape.

    With `return_state`, `state` is only read, and the result is `(y, new_state)`.

    >>> ones, zero = np.ones((1, 3, 1, 1)), np.zeros((1, 1))
    >>> nk.time_mix_v6(ones, ones, ones, np.log(ones / 2), zero, np.zeros((1, 1, 1, 1))).ravel()
    array([0. , 1. , 1.5])
    """
    return _V6.forward((r, k, v, log_decay, first, state), seqs, return_state, out)


def time_mix_v6_bwd(
    grad: AnyArray, r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, first: AnyArray,
    state: AnyArray, *, seqs: Sequences | None = None, grad_state: AnyArray = None, out: Any = None,
) -> tuple[AnyArray, ...]:  # fmt: skip
    """`time_mix_v5_bwd` with a `log_decay`, and its gradient, for each token.

    >>> ones, zero = np.ones((1, 3, 1, 1)), np.zeros((1, 1))
    >>> nk.time_mix_v6_bwd(ones, ones, ones, ones, np.log(ones / 2), zero, np.zeros((1, 1, 1, 1)))[3].ravel()
    array([0. , 0.5, 0. ])
    """
    return _V6.backward((grad, r, k, v, log_decay, first, state), seqs, grad_state, out)


def time_mix_v7(
    r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, a: AnyArray, b: AnyArray, state: AnyArray, *,
    seqs: Sequences | None = None, return_state: bool = False, out: Any = None,
) -> Any:  # fmt: skip
    """RWKV-7's delta rule. The inputs are all (..., H, N), with `w = log_decay`.

    `state` is (slots, H, N, N), as [key, value], and starts at 0. N is at most 128. For each token and head:

        z[j] = sum_i a[i] S[i,j];  S[i,j] = e^w[i] S[i,j] + b[i] z[j] + k[i] v[j];  y[j] = sum_i r[i] S[i,j]

    With `return_state`, `state` is only read, and the result is `(y, new_state)`.

    >>> ones = np.ones((1, 3, 1, 1))
    >>> nk.time_mix_v7(ones, ones, ones, 0 * ones, -ones, ones / 2, np.zeros((1, 1, 1, 1))).ravel()
    array([1.  , 1.5 , 1.75])
    """
    return _V7.forward((r, k, v, log_decay, a, b, state), seqs, return_state, out)


def time_mix_v7_bwd(
    grad: AnyArray, r: AnyArray, k: AnyArray, v: AnyArray, log_decay: AnyArray, a: AnyArray, b: AnyArray,
    state: AnyArray, *, seqs: Sequences | None = None, grad_state: AnyArray = None, out: Any = None,
) -> tuple[AnyArray, ...]:  # fmt: skip
    """`(d_r, d_k, d_v, d_log_decay, d_a, d_b, d_state)`.

    `state` is as it was before the first token, and `grad_state` is the gradient of the state after the last.

    >>> ones = np.ones((1, 3, 1, 1))
    >>> nk.time_mix_v7_bwd(ones, ones, ones, ones, 0 * ones, -ones, ones / 2, np.zeros((1, 1, 1, 1)))[2].ravel()
    array([1.75, 1.5 , 1.  ])
    """
    return _V7.backward((grad, r, k, v, log_decay, a, b, state), seqs, grad_state, out)
