"""Drawing tokens from logits."""

from typing import Any

import numpy as np

from nkern.arrays.adapters import AnyArray
from nkern.core import strides
from nkern.core.dtypes import INT32
from nkern.dispatch.op import Op
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.ir.sampling import SampleTask
from nkern.ops import checks

__all__ = ["sample"]

_MOST_TOKENS = 2**31 - 1


def _plan_sample(
    plan: Plan, temperature: Any, top_p: Any, top_k: Any, min_p: Any, *, logits: Operand, uniform: Operand
) -> None:
    checks.floats(plan, logits)
    checks.floats(plan, uniform)
    checks.has_rank(plan, logits, 1)
    *shape, vocabulary = logits.shape
    if not 0 < vocabulary <= _MOST_TOKENS:
        raise checks.misshapen(plan, logits, f"1 to {_MOST_TOKENS} tokens in a row")
    checks.has_shape(plan, uniform, tuple(shape), f"for logits of shape {logits.shape}")
    temperature = checks.finite(plan, "temperature", temperature, least=0)
    top_p, min_p = checks.finite(plan, "top_p", top_p, 0, 1), checks.finite(plan, "min_p", min_p, 0, 1)
    top_k = checks.count_or_none(plan, "top_k", top_k)
    tokens = plan.result(tuple(shape), INT32, (INT32,), in_place=False)
    if not (rows := tokens.size):
        return
    axes, (pitches,) = strides.merged(tuple(shape), [logits.strides[:-1]])
    if len(axes) > 1 or (vocabulary > 1 and logits.access != "contiguous"):
        logits, pitches = plan.contiguous_input(logits), (vocabulary * logits.dtype.itemsize,)
    draws = uniform.flattened(0)
    if not draws or draws.dtype != plan.arithmetic:
        draws = plan.scratch((rows,), plan.arithmetic)
        plan.copy(uniform, draws.view(uniform.shape, strides.packed(uniform.shape, draws.dtype.itemsize)))
    chosen = tokens.flattened(0) or plan.contiguous_output(tokens).flattened(0)
    assert chosen is not None
    tiny = float(np.finfo(plan.arithmetic).tiny)
    temperature = min(temperature, 0.25 / tiny) if temperature > tiny else 0.0  # A GPU may flush what is subnormal.
    logits = logits.view((rows, vocabulary), (*pitches, logits.dtype.itemsize))
    plan.add(SampleTask(logits, draws, chosen, temperature, top_p, top_k if top_k and top_k < vocabulary else 0, min_p))


_OPTIONS = {"temperature": float, "top_p": float, "top_k": int | None, "min_p": float}
_SAMPLE = Op("sample", _plan_sample, "logits uniform", _OPTIONS, family="sample")


def sample(
    logits: AnyArray, uniform: AnyArray, *, temperature: float = 1.0, top_p: float = 1.0, top_k: int | None = None,
    min_p: float = 0.0, out: AnyArray = None,
) -> AnyArray:  # fmt: skip
    """An int32 token for each row of `logits`, chosen by that row's number in `uniform`, from [0, 1).

    The chances are `softmax(logits / temperature)`. Only the `top_k` likeliest tokens are kept; then as few of them as
    make up `top_p` of their total; then those with at least `min_p` of the greatest chance. No cut parts tokens that
    tie. Taken in the vocabulary's order, the token is the first at which their running sum exceeds `uniform` times
    their total; or the last that is kept, if none does.

    At temperature 0, or if the greatest logit is infinite, it is the first of the greatest. NaN counts as -inf.

    >>> nk.sample(np.log([[0.1, 0.5, 0.4]] * 2), np.array([0.05, 0.7]), top_p=0.8)
    array([1, 2], dtype=int32)
    """
    return _SAMPLE.run((logits, uniform), (temperature, top_p, top_k, min_p), out)
