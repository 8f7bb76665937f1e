"""The public ops: signatures, checks and result shapes, one file a family. Nothing here knows a target."""

from typing import Any

AnyArray = Any
"""A NumPy, torch, CuPy, JAX or Numba array, an nkern.Array, or anything with DLPack or an array interface."""
