"""Declares a custom op in `torch.ops.nkern` for each rule. They are what a compiled or exported graph holds."""

from typing import Any

import torch

from nkern.dispatch.op import OPS, Op
from nkern.interop.torch import autograd
from nkern.interop.torch.rules import RULES, Rule

_LIBRARY = torch.library.Library("nkern", "DEF")


def _declare(op: Op, rule: Rule) -> None:
    arrays = [f"Tensor{'' if name in op.required else '?'} {name}" for name in op.inputs]
    parameters = arrays + (rule.options.split(", ") if rule.options else [])
    names, count = [parameter.split()[1] for parameter in parameters], len(arrays)
    results = "Tensor" if op.results == 1 else f"({', '.join(['Tensor'] * op.results)})"
    _LIBRARY.define(f"{op.key}({', '.join(parameters)}) -> {results}", tags=(torch.Tag.pt2_compliant_tag,))

    def run(*given: Any) -> Any:
        return op.run(given[:count], tuple(tuple(x) if isinstance(x, list) else x for x in given[count:]), None)

    for device in ("CPU", "CUDA"):
        _LIBRARY.impl(op.key, run, device)
    name = f"nkern::{op.key}"
    torch.library.register_fake(name, lambda *given: rule.results(**dict(zip(names, given))), lib=_LIBRARY)
    if rule.backward:
        torch.library.register_autograd(name, autograd.backward, setup_context=autograd.recorder(op), lib=_LIBRARY)


for _key, _rule in RULES.items():
    _declare(OPS[_key], _rule)
