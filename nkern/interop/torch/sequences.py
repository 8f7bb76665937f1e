"""The tables of a `Sequences` as tensors, which autograd can keep and a compiler can trace. Dynamo reads this."""

import torch

from nkern.arrays.adapters import is_traced
from nkern.sequences import Sequences


def table_beside(seqs: Sequences, x: torch.Tensor, slots: int | None = None) -> torch.Tensor:
    """For an op that has so many `slots`, if it has any."""
    return _beside(seqs, "_table", x, slots)


def marks_beside(seqs: Sequences, x: torch.Tensor) -> torch.Tensor:
    return _beside(seqs, "_marks", x, None)


def _beside(seqs: Sequences, name: str, x: torch.Tensor, slots: int | None) -> torch.Tensor:
    if torch.compiler.is_compiling() or is_traced(x):
        return torch.from_numpy(getattr(seqs, name)).to(x.device)
    if (name, x.device) not in seqs._tensors:
        seqs._tensors[name, x.device] = torch.tensor(getattr(seqs, name), device=x.device)
    seqs._note_use(*[] if slots is None else [slots])
    return seqs._tensors[name, x.device]
