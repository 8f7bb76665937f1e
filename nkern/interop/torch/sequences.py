"""The table of a `Sequences` as a tensor, which autograd can keep and a compiler can trace. Dynamo reads this."""

import torch

from nkern.arrays.adapters import is_traced
from nkern.sequences import Sequences


def table_beside(seqs: Sequences, x: torch.Tensor) -> torch.Tensor:
    if torch.compiler.is_compiling() or is_traced(x):
        return torch.from_numpy(seqs._table).to(x.device)
    if x.device not in seqs._tensors:
        seqs._tensors[x.device] = torch.tensor(seqs._table, device=x.device)
    seqs._note_use()
    return seqs._tensors[x.device]
