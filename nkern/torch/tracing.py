"""What an op does while torch traces it: call its custom op. Dynamo reads this code, so it stays plain."""

from typing import Any

import torch

from nkern.arrays.adapters import is_traced, is_tracked
from nkern.dispatch import Op
from nkern.dtypes import DTypeLike, as_dtype
from nkern.errors import gradient_lost
from nkern.torch.rules import RULES


def traced(op: Op, arrays: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
    rule = RULES.get(op.key)
    if rule is None or out is not None or not all(x is None or isinstance(x, torch.Tensor) for x in arrays):
        return _between_graphs(op, arrays, options, out)
    for name, x in zip(op.inputs, arrays):
        if rule.backward is None and is_tracked(x):
            raise gradient_lost(f"{op.name}: {name}")
    if rule.options.endswith("out_dtype") and options[-1] is not None:
        options = (*options[:-1], getattr(torch, _dtype_name(options[-1], f"{op.name}: out_dtype")))
    return getattr(torch.ops.nkern, op.key).default(*arrays, *options)


@torch.compiler.disable
def _between_graphs(op: Op, arrays: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> Any:
    if any(map(is_traced, (*arrays, *(out if isinstance(out, tuple | list) else [out])))):
        raise TypeError(f"{op.name}: torch cannot trace this call, expected an op of torch.ops.nkern, without out")
    return op.run(arrays, options, out)


@torch.compiler.assume_constant_result
def _dtype_name(dtype: DTypeLike, subject: str) -> str:
    return as_dtype(dtype, subject).name
