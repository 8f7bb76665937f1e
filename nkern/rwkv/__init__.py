"""Whole RWKV language models, versions 4 to 7, on any device. Start with `load`."""

from nkern.rwkv.model import Model, load
from nkern.rwkv.state import State

__all__ = ["Model", "State", "load"]
