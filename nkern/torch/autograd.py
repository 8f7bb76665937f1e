"""Follows an op's rule when autograd records it and when it runs it backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nkern.dispatch import OPS, Op
from nkern.errors import kind_of
from nkern.program import Program
from nkern.torch.rules import RULES


@functools.cache
def recorder(key: str) -> Callable[[Any, Sequence[Any], Any], None]:
    """What notes a call in autograd's context. It takes the call's arrays and options together, and its results."""
    op, rule = OPS[key], RULES[key]
    count, names = len(op.inputs), [*op.inputs, "0", "1"]
    saves = [names.index(name) for name in rule.saves.split()]

    def record(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arrays = inputs[:count]
        tensors = (*arrays, *output) if op.results > 1 else (*arrays, output)
        ctx.save_for_backward(*[tensors[slot] for slot in saves])
        ctx.set_materialize_grads(False)
        wanted = [(x.shape, x.dtype) if x is not None and x.requires_grad else None for x in arrays]
        ctx.call = op.name, rule.backward, wanted, inputs[count:]

    return record


def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    """A gradient for each of the call's arrays, and a None for each of its options."""
    name, differentiate, wanted, options = ctx.call
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name}: nkern has no double backward, expected create_graph=False")
    if grads[0] is None and grads[-1] is None:
        return (None,) * (len(wanted) + len(options))
    return differentiate(wanted, *grads, *ctx.saved_tensors, *options) + (None,) * len(options)


def program(op: Op, arrays: Sequence[Any], options: tuple[Any, ...]) -> Program | None:
    """What serves a call whose tensors require grad, if the op is differentiable."""
    if op.key not in RULES or not RULES[op.key].backward:
        return None
    for name, array in zip(op.inputs, arrays):
        if array is not None and not isinstance(array, torch.Tensor):
            raise TypeError(f"{op.name}: {name} is {kind_of(array)}, expected a tensor, as another requires grad")
    apply = _function(op).apply
    return lambda given, addresses: apply(*given, *options)


@functools.cache
def _function(op: Op) -> Any:
    """The op's custom op would do, but its trip through torch's dispatcher takes several times as long as a launch."""
    count, record = len(op.inputs), recorder(op.key)

    def forward(ctx: Any, *inputs: Any) -> Any:
        results = op.run(inputs[:count], inputs[count:], None)
        record(ctx, inputs, results)
        return results

    name = f"Nkern{op.name.title().replace('_', '')}"  # A result's grad_fn is named after it.
    return type(
        name, (torch.autograd.Function,), {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    )
