"""A case of the sections that time whole models."""

from typing import NamedTuple


class Case(NamedTuple):
    device: str
    work: str
    size: str
    dtype: str
    quantize: str | None
    sequences: int
    tokens: int
    """Of each sequence, in one timed step."""
