"""Checkpoints from web-rwkv's converter, seen as BlinkDL's trainers save them.

The converter saves float16 safetensors, and leaves no mark of its own in them. It renames `time_faaaa` to `time_first`
and `time_maa` to `time_mix`, and transposes the low-rank adapters and `time_state`. It also spreads version 5.1's
decays over each head's channels, which makes a version 5.2 model with the same logits.
"""

import re
from typing import Any

import nkern as nk
from nkern.core.dtypes import FLOAT16
from nkern.models.files.checkpoints import Checkpoint
from nkern.models.files.tensors import Tensors

_ADAPTER = re.compile(r"blocks\.\d+\.att\.(time_mix_w|time_decay_w|[vwag])[12]")
_ATT = "blocks.0.att."


def is_converted(file: Checkpoint) -> bool:
    """False too for version 4, and 5 without a gate, in which the converter changes nothing."""
    shapes = file.shapes
    if not file.is_safetensors:
        return False
    if f"{_ATT}time_mix_w1" in shapes:
        return True
    if f"{_ATT}gate.weight" in shapes and f"{_ATT}time_first" in shapes:
        # The trainers' own `time_first` is a logarithm, with one entry for each head.
        return len(shapes[f"{_ATT}time_first"]) > 1 or file[f"{_ATT}time_first"].dtype == FLOAT16
    return f"{_ATT}r_k" in shapes and _has_transposed_adapters(file, if_square=file.path.endswith(".st"))


class Restored(Tensors):
    """A converted checkpoint's tensors, with their first names and shapes."""

    def __init__(self, file: Checkpoint) -> None:
        mix = "time_maa" if f"{_ATT}time_mix_w1" in file.shapes else "time_mix"
        # Some copies of the converter transpose version 6's adapters twice.
        adapters = _has_transposed_adapters(file, if_square=True)
        self._file = file
        self._names = {name.replace("time_first", "time_faaaa").replace("time_mix", mix): name for name in file}
        self._transposed = {
            name for name in file if name.endswith(".time_state") or (adapters and _ADAPTER.fullmatch(name))
        }
        self.shapes = {name: self._ordered(stored, file.shapes[stored]) for name, stored in self._names.items()}

    def __getitem__(self, name: str) -> Any:
        tensor = nk.asarray(self._file[stored := self._names[name]])
        return tensor.transpose(self._ordered(stored, tuple(range(tensor.ndim))))

    def _ordered(self, stored: str, axes: tuple[int, ...]) -> tuple[int, ...]:
        return axes[:-2] + axes[-2:][::-1] if stored in self._transposed else axes


def _has_transposed_adapters(file: Checkpoint, if_square: bool) -> bool:
    """An adapter's first matrix is saved as (width, rank), and converted to (rank, width)."""
    width = file.shapes.get("emb.weight", ())[-1:]
    firsts = (shape for name, shape in file.shapes.items() if _ADAPTER.fullmatch(name) and name.endswith("1"))
    return next((shape[:1] != width for shape in firsts if shape != 2 * width), if_square)
