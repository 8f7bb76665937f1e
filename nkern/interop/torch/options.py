"""An op's options as its custom op takes them. Dynamo reads `to_torch`, so that stays plain."""

from collections.abc import Sequence
from typing import Any

import torch

from nkern.core.dtypes import DType, DTypeLike, as_dtype
from nkern.core.scalars import as_float
from nkern.ir.schema import Axes, Number, Schema

SPELLINGS = {
    int: "int",
    int | None: "int?",
    float: "float",
    float | None: "float?",
    bool: "bool",
    str: "str",
    str | None: "str?",
    DType: "ScalarType?",
    Axes: "int[]?",
    Number: "str",  # In hexadecimal, as torch's passes over a graph take -0.0 for 0.0.
}


def to_torch(op: Schema, options: Sequence[Any]) -> list[Any]:
    spelled = []
    for (name, kind), option in zip(op.options.items(), options):
        if kind is Number:
            option = as_float(option).hex()
        elif name.endswith("dtype") and option is not None:
            option = getattr(torch, _dtype_name(option, f"{op.name}: {name}"))
        spelled.append(option)
    return spelled


def from_torch(op: Schema, options: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(
        float.fromhex(option) if kind is Number else tuple(option) if isinstance(option, list) else option
        for kind, option in zip(op.options.values(), options)
    )


@torch.compiler.assume_constant_result
def _dtype_name(dtype: DTypeLike, subject: str) -> str:
    return as_dtype(dtype, subject).name
