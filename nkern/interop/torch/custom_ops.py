"""Declares a custom op in `torch.ops.nkern` for each op with a shape rule. A compiled or exported graph holds them."""

from typing import Any

import torch

from nkern.arrays.tensors import torch_dtype
from nkern.interop.torch import autograd
from nkern.interop.torch.options import SPELLINGS, from_torch
from nkern.interop.torch.sequences import check_tables
from nkern.ir.schema import OPS, Schema, ShapeDtype

_LIBRARY = torch.library.Library("nkern", "DEF")
_declared: set[str] = set()


def declare(op: Schema) -> None:
    """A fused function's op is declared only once torch traces it."""
    if op.shapes is None or op.key in _declared:
        return
    _declared.add(op.key)
    marks = [f"(a{arg}!)" * (arg in op.updated) + "?" * (name not in op.required) for arg, name in enumerate(op.inputs)]
    arrays = [f"Tensor{mark} {name.replace('.', '_')}" for mark, name in zip(marks, op.inputs)]
    parameters = arrays + [f"{SPELLINGS[kind]} {name}" for name, kind in op.options.items()]
    results = "Tensor" if op.results == 1 else f"({', '.join(['Tensor'] * op.results)})"
    _LIBRARY.define(f"{op.key}({', '.join(parameters)}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))

    def run(*given: Any) -> Any:
        check_tables(op, given)
        return op.run(given[: len(arrays)], from_torch(op, given[len(arrays) :]), None)

    def fake(*given: Any) -> Any:
        def empty(result: ShapeDtype | None) -> torch.Tensor | None:
            return result and given[0].new_empty(result.shape, dtype=torch_dtype(result.dtype))

        assert op.shapes
        found = op.shapes(**dict(zip([*op.inputs, *op.options], given)))
        return empty(found) if op.results == 1 else tuple(map(empty, found)) or None

    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(op.key, run, device)
    name = f"nkern::{op.key}"
    torch.library.register_fake(name, fake, lib=_LIBRARY)
    if op.vjp:
        torch.library.register_autograd(name, autograd.backward, setup_context=autograd.recorder(op), lib=_LIBRARY)


for _op in OPS.values():
    declare(_op)
