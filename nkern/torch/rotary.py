"""The attention layers of transformers, with our rotary embedding.

Each calls a global function, which all models of its family share. So a patched layer runs a copy of its own `forward`
that finds our function under that name, and all else that a family or a release does in there stays as it is.
"""

import inspect
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import Tensor

import nkern as nk
from nkern.torch.support import Fused, takes

_NAME = "apply_rotary_pos_emb"

Rotary = Callable[..., tuple[Tensor, Tensor]]


class Attention(Fused):
    _kind = "rope"
    _keeps_name = True
    _interleaved = False

    @classmethod
    def _obstacle(cls, module: Any) -> str | None:
        own = type(module)
        if _NAME not in inspect.unwrap(own.forward).__code__.co_names:
            return f"does not call {_NAME}"
        # The package `kernels`, where it is installed, wraps the function in a module of its own.
        home = getattr(getattr(sys.modules[own.__module__], _NAME), "__module__", "")
        return None if home == own.__module__ or home.startswith("kernels.") else f"has had its {_NAME} replaced"

    @classmethod
    def _members(cls, original: Any) -> dict[str, Any]:
        ours = _in_place_of(sys.modules[original.__module__], cls._interleaved)
        return {"forward": _with_global(original.forward, _NAME, ours)}


class InterleavedAttention(Attention):
    _interleaved = True


def _in_place_of(module: Any, interleaved: bool) -> Rotary:
    def rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *others: Any, **options: Any) -> tuple[Tensor, Tensor]:
        """For heads of (B, H, T, D), and tables of (B, T, R) that hold each column twice."""
        is_usual = takes(q, k, cos, sin) and q.ndim == 4 and cos.ndim == 3 and cos.shape[1] == q.shape[2]
        if others or options or not is_usual or cos.requires_grad or sin.requires_grad:
            return getattr(module, _NAME)(q, k, cos, sin, *others, **options)
        half = cos.shape[2] // 2
        cos, sin = cos[..., :half], sin[..., :half]
        q = nk.rope(q.transpose(1, 2), cos, sin, interleaved=interleaved)
        k = nk.rope(k.transpose(1, 2), cos, sin, interleaved=interleaved)
        return q.transpose(1, 2), k.transpose(1, 2)

    return rotary


def _with_global(function: Any, name: str, value: Any) -> FunctionType:
    """A copy of `function`, within copies of its decorators, that reads `value` for the global `name`."""
    names, cells, attributes = function.__globals__, function.__closure__, vars(function)
    if wrapped := getattr(function, "__wrapped__", None):
        inner = _with_global(wrapped, name, value)
        cells = cells and tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in cells)
        attributes = attributes | {"__wrapped__": inner}
    else:
        # Given a `__name__`, Dynamo would read that module's globals and not these.
        names = {key: each for key, each in names.items() if key != "__name__"} | {name: value}
    copy = FunctionType(function.__code__.replace(), names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, __name__
    vars(copy).update(attributes)
    return copy
