"""A kernel that comes with its task, as a fused function's does, and is not written in a target's kernels/."""

from typing import NamedTuple

REDUCTIONS = ("sum", "max")
_SUMS_A_PASS = 4  # What `PASS_BYTES` has room for.


class Step(NamedTuple):
    """`name = function(*args)`, where the function is one of these:

    load                from `operand`
    a ufunc             of primitives/ufuncs; truth is 1 or 0
    activation.silu     or another function of kernels/activation
    sum, max            over the row
    store, accumulate   to `operand`, which is an output or a sum over rows

    An argument is an earlier step, or one of the task's scalars.
    """

    name: str
    function: str
    args: tuple[str, ...]
    varies: bool
    """Whether it is worked out for each element, and not once for a row."""
    operand: str = ""


class Loop(NamedTuple):
    """One walk along a row. It keeps nothing but its reductions, so a later one repeats the steps that it needs."""

    before: tuple[Step, ...]
    body: tuple[Step, ...]
    reductions: tuple[Step, ...]
    """Some sums, or one maximum. The last loop has none, and writes."""


Formula = tuple[Loop, ...]


def in_loops(steps: list[Step]) -> Formula:
    """The steps in few passes. Each step follows its arguments."""
    loops, known = [], set[str]()

    def needed(last: list[Step]) -> list[Step]:
        names = {step.name for step in last}
        for step in reversed(steps):
            if step.name in names:
                names.update(arg for arg in step.args if arg not in known)
        return [step for step in steps if step.name in names]

    def is_pending(step: Step) -> bool:
        return step.function in REDUCTIONS and step.name not in known

    while True:
        ready = [step for step in filter(is_pending, steps) if not any(map(is_pending, needed([step])[:-1]))]
        reductions = [step for step in ready if step.function == "max"][:1] or ready[:_SUMS_A_PASS]
        writes = [step for step in steps if step.function in ("store", "accumulate")]
        work = [step for step in needed(reductions or writes) if step not in reductions]
        before, body = (tuple(step for step in work if step.varies == varies) for varies in (False, True))
        loops.append(Loop(before, body, tuple(reductions)))
        if not reductions:
            return tuple(loops)
        known.update(step.name for step in (*before, *reductions))
