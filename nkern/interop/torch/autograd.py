"""Has autograd record an op, and run its vector-Jacobian product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from nkern.arrays import adapters, tensors, torch_compat
from nkern.core import hooks
from nkern.errors import kind_of
from nkern.interop.torch import tracing
from nkern.interop.torch.options import from_torch
from nkern.ir.schema import Schema, ShapeDtype

Program = Callable[..., Any]


def _note(ctx: Any, op: Schema, arrays: Sequence[Any], options: Sequence[Any], output: Any, others: int) -> None:
    """Keep what the backward pass needs. Autograd has seen so many `others` among the inputs, after the arrays."""
    every = (*arrays, *output) if op.results > 1 else (*arrays, output)
    ctx.save_for_backward(*[every[arg] for arg in op.saved])
    ctx.set_materialize_grads(False)
    wanted = [ShapeDtype(x.shape, x.dtype) if x is not None and x.requires_grad else None for x in arrays]
    ctx.call = op, wanted, options, (None,) * others
    if hooks.HOOKS and (recorder := hooks.recorder()):
        ctx.replayed = recorder.graph._replayed


def recorder(op: Schema) -> Callable[[Any, Sequence[Any], Any], None]:
    """What notes a call of the custom op. It takes the call's arrays and options together, and its results."""

    def record(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arrays, options = inputs[: len(op.inputs)], inputs[len(op.inputs) :]
        _note(ctx, op, arrays, from_torch(op, options), output, len(options))

    return record


def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    op, wanted, options, ungraded = ctx.call
    if (hooks.HOOKS and hooks.recorder()) or (hasattr(ctx, "replayed") and not ctx.replayed.is_set()):
        raise RuntimeError(
            f"{op.name}: autograd would read results that nkern.capture has yet to compute; "
            "call backward after a replay, or record the _bwd ops"
        )
    if grads[0] is None and all(grad is None for grad in grads):
        return (None,) * len(wanted) + ungraded
    return apply_vjp(op.name, op.vjp, wanted, (*grads, *ctx.saved_tensors), options) + ungraded


def apply_vjp(name: str, vjp: Callable[..., Any], first: Any, given: Sequence[Any], options: Sequence[Any] = ()) -> Any:
    """`vjp(first, *given, *options)`, whichever kinds of tensor autograd has given."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name}: nkern has no double backward, expected create_graph=False")
    if all(map(_is_plain, given)):
        return vjp(first, *given, *options)
    with tracing.through_dispatcher():
        return vjp(first, *map(_materialized, given), *options)


def _is_plain(x: Any) -> bool:
    return x is None or (type(x) in tensors.PLAIN and tensors.has_memory(x) and not x.is_neg())


def _materialized(x: Any) -> Any:
    """Autograd may hand us zeros that have no memory, a negated view or a sparse tensor."""
    if x is None or adapters.is_traced(x):
        return x
    if torch_compat.is_zero(x):
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return x.resolve_neg() if x.layout == torch.strided else x.to_dense()


def check_all_tensors(op: Schema, arrays: Sequence[Any]) -> None:
    for name, array in zip(op.inputs, arrays):
        if array is not None and not isinstance(array, torch.Tensor):
            raise TypeError(f"{op.name}: {name} is {kind_of(array)}, expected a tensor, as another requires grad")


def tracked(op: Schema, program: Program) -> Program:
    """`program` inside a trip through autograd."""
    apply = torch_compat.direct_apply(_function(op))
    return lambda given, options, words: apply(*given, (op, program, options, words))


@functools.cache
def _function(op: Schema) -> Any:
    """The op's custom op would do, but its trip through torch's dispatcher takes several times as long as a launch."""
    name = f"Nkern{op.name.title().replace('_', '')}"  # A result's grad_fn is named after it.
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)


def _forward(ctx: Any, *inputs: Any) -> Any:
    arrays, (op, program, options, words) = inputs[:-1], inputs[-1]
    results = program(arrays, options, words)
    _note(ctx, op, arrays, options, results, 1)
    return results
