"""A user's own op: a NumPy function, traced once and run as one kernel.

tracer      calls the function on stand-ins, and records an expression
graph       restates that for a call's shapes, and `gradient` derives another from it
schedule    cuts a graph into tasks, each with a formula that a target composes or prints
"""

import inspect
from collections.abc import Callable
from typing import Any

from nkern.arrays.array import Array
from nkern.errors import kind_of
from nkern.ops.fuse import operators
from nkern.ops.fuse.function import Fused

__all__ = ["fuse"]

Array._operators = operators


def fuse(function: Callable[..., Any]) -> Fused:
    """Make a NumPy function an op: one kernel on any device, with a gradient. Use it as a decorator.

    The function is traced at its first call. Arrays broadcast, and Python numbers are run-time values. It may use

    - `+ - * / **`, `abs`, comparisons, and `& | ~`;
    - `np.where`, `maximum`, `minimum`, `clip`, `sign`, `square`, `sqrt`, `exp`, `expm1`, `log`, `log1p`, `tanh`,
      `sin` and `cos`;
    - nkern's activations and gates, and other fused functions;
    - `sum`, `mean`, `var`, `max` and `min` over the last axis.

    Anything else is a TypeError. A result has the first floating array's dtype, or is bool. The op takes `out`, and its
    `bwd(grad, *arguments)` gives a gradient for each array.

    >>> @nk.fuse
    ... def centred(x, gain):
    ...     return (x - x.mean(-1, keepdims=True)) * gain
    >>> centred(np.array([1.0, 2.0, 6.0]), 2)
    array([-4., -2.,  6.])
    >>> centred.bwd(np.array([3.0, 0.0, 0.0]), np.array([1.0, 2.0, 6.0]), 2)
    array([ 4., -2., -2.])
    """
    if not callable(function):
        raise TypeError(f"fuse: function is {kind_of(function)}, expected a function")
    if inspect.isfunction(function) and "out" in inspect.signature(function, follow_wrapped=False).parameters:
        raise TypeError(f"fuse: {function.__name__} has a parameter called out, expected another name; the op adds one")
    return Fused(function)
