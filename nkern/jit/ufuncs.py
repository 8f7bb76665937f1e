"""The functions of a fused kernel that are the same on both Numba targets. Truth is 1 or 0."""

from nkern.jit.values import Value


def negative(x: Value) -> Value:
    return -x


def sign(x: Value) -> Value:
    return (x > 0).choose(1, (x < 0).choose(-1, x))


def maximum(a: Value, b: Value) -> Value:
    return b.is_nan().choose(b, (a < b).choose(b, a))


def minimum(a: Value, b: Value) -> Value:
    return b.is_nan().choose(b, (a > b).choose(b, a))


def less(a: Value, b: Value) -> Value:
    return (a < b).choose(a.like(1), 0)


def less_equal(a: Value, b: Value) -> Value:
    return (a <= b).choose(a.like(1), 0)


def equal(a: Value, b: Value) -> Value:
    return a.equals(b).choose(a.like(1), 0)


def where(condition: Value, yes: Value, no: Value) -> Value:
    return condition.equals(0).choose(no, yes)


COMPARING = maximum, minimum, less, less_equal, equal
