"""Follows an op's rule when autograd records it and when it runs it backward."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nkern.arrays import adapters, tensors, torch_compat
from nkern.core import hooks
from nkern.dispatch.op import Op
from nkern.dispatch.program import Program
from nkern.errors import kind_of
from nkern.interop.torch import tracing
from nkern.interop.torch.gradients import Wanted
from nkern.interop.torch.rules import RULES


class _Call(NamedTuple):
    """What the backward pass needs of a call, apart from tensors."""

    op: Op
    saves: list[int]
    """Places among its arrays and then its results."""
    wanted: Wanted
    options: Sequence[Any]
    ungraded: tuple[None, ...]
    """A None for each of autograd's inputs after the arrays."""

    @classmethod
    def of(cls, op: Op, arrays: Sequence[Any], options: Sequence[Any], others: int) -> "_Call":
        wanted = [(x.shape, x.dtype) if x is not None and x.requires_grad else None for x in arrays]
        return cls(op, _saves(op), wanted, options, (None,) * others)

    def note(self, ctx: Any, arrays: Sequence[Any], output: Any) -> None:
        every = (*arrays, *output) if self.op.results > 1 else (*arrays, output)
        ctx.save_for_backward(*[every[arg] for arg in self.saves])
        ctx.set_materialize_grads(False)
        ctx.call = self
        if hooks.HOOKS and (recorder := hooks.recorder()):
            ctx.replayed = recorder.graph._replayed


@functools.cache
def _saves(op: Op) -> list[int]:
    return [[*op.inputs, "0", "1"].index(name) for name in RULES[op.key].saves.split()]


def recorder(op: Op) -> Callable[[Any, Sequence[Any], Any], None]:
    """What notes a call of the custom op. It takes the call's arrays and options together, and its results."""

    def record(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        arrays, options = inputs[: len(op.inputs)], inputs[len(op.inputs) :]
        _Call.of(op, arrays, options, len(options)).note(ctx, arrays, output)

    return record


def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
    op, _, wanted, options, ungraded = ctx.call
    if torch.is_grad_enabled():
        raise RuntimeError(f"{op.name}: nkern has no double backward, expected create_graph=False")
    if (hooks.HOOKS and hooks.recorder()) or (hasattr(ctx, "replayed") and not ctx.replayed.is_set()):
        raise RuntimeError(
            f"{op.name}: autograd would read results that nkern.capture has yet to compute; "
            "call backward after a replay, or record the _bwd ops"
        )
    if grads[0] is None and grads[-1] is None:
        return (None,) * len(wanted) + ungraded
    differentiate: Any = RULES[op.key].backward
    given = (*grads, *ctx.saved_tensors)
    if all(map(_is_plain, given)):
        return differentiate(wanted, *given, *options) + ungraded
    with tracing.through_dispatcher():
        return differentiate(wanted, *map(_materialized, given), *options) + ungraded


def _is_plain(x: Any) -> bool:
    return x is None or (type(x) in tensors.PLAIN and tensors.has_memory(x) and not x.is_neg())


def _materialized(x: Any) -> Any:
    """Autograd may hand us zeros that have no memory, a negated view or a sparse tensor."""
    if x is None or adapters.is_traced(x):
        return x
    if torch_compat.is_zero(x):
        return torch.zeros(x.shape, dtype=x.dtype, device=x.device)
    return x.resolve_neg() if x.layout == torch.strided else x.to_dense()


def is_differentiable(op: Op) -> bool:
    return op.key in RULES and RULES[op.key].backward is not None


def tracked(op: Op, arrays: Sequence[Any], options: tuple[Any, ...], prepare: Callable[[], Program]) -> Program:
    """The program that `prepare` makes, inside a trip through autograd."""
    for name, array in zip(op.inputs, arrays):
        if array is not None and not isinstance(array, torch.Tensor):
            raise TypeError(f"{op.name}: {name} is {kind_of(array)}, expected a tensor, as another requires grad")
    apply, call, program = torch_compat.direct_apply(_function(op)), _Call.of(op, arrays, options, 1), prepare()
    return lambda given, addresses: apply(*given, (call, program, addresses))


@functools.cache
def _function(op: Op) -> Any:
    """The op's custom op would do, but its trip through torch's dispatcher takes several times as long as a launch."""
    name = f"Nkern{op.name.title().replace('_', '')}"  # A result's grad_fn is named after it.
    methods = {"forward": staticmethod(_forward), "backward": staticmethod(backward)}
    return type(name, (torch.autograd.Function,), methods)


def _forward(ctx: Any, *inputs: Any) -> Any:
    arrays, (call, program, addresses) = inputs[:-1], inputs[-1]
    results = program(arrays, addresses)
    call.note(ctx, arrays, results)
    return results
