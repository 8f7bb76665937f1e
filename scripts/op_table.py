"""Rewrites the table in docs/ops.md from the registry of ops. Run it as `python scripts/op_table.py`."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import nkern as nk
from nkern.ir.schema import OPS

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
_HEADING = "| Family | Op | Gradient | In torch |\n|---|---|---|---|\n"


def rewritten(page: str) -> str:
    text, count = re.subn(rf"{re.escape(_HEADING)}(\|.*\n)*", lambda _: _HEADING + "".join(_rows()), page)
    if count != 1:
        raise ValueError(f"the page has {count} tables of ops, expected 1")
    return text


def _rows() -> Iterator[str]:
    for family, names in sorted(_families().items()):
        gradients = {f"{name}_bwd" for name in names}
        for place, name in enumerate(name for name in names if name not in gradients):
            gradient = _call(f"{name}_bwd") if f"{name}_bwd" in names else ""
            yield f"| {'' if place else family} | {_call(name)} | {gradient} | {_in_torch(name)} |\n"


def _families() -> dict[str, list[str]]:
    """Each one's public functions, in the source's order. One that has no Op goes with the Ops of its module."""
    functions = {name: getattr(nk, name) for name in nk.__all__ if inspect.isfunction(getattr(nk, name))}
    of_op = {op.name: op.family for op in OPS.values() if op.name in functions}
    of_module = {functions[name].__module__: family for name, family in of_op.items()}
    families: dict[str, list[str]] = {}
    for name in sorted(
        functions, key=lambda name: (functions[name].__module__, functions[name].__code__.co_firstlineno)
    ):
        if family := of_op.get(name) or of_module.get(functions[name].__module__):
            families.setdefault(family, []).append(name)
    return families


def _call(name: str) -> str:
    parameters = inspect.signature(getattr(nk, name)).parameters.values()
    plain = [each.replace(annotation=each.empty) for each in parameters if each.name != "out"]
    return f"`{name}{inspect.Signature(plain)}`"


def _in_torch(name: str) -> str:
    ops = [op for op in OPS.values() if op.name == name]
    return "autograd" if any(op.vjp for op in ops) else "compile" if any(op.shapes for op in ops) else ""


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text("utf-8")), "utf-8")
