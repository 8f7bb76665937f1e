"""The table in docs/ops.md, from what each op's planner accepts. `python -m tests.op_table` rewrites it."""

import inspect
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

import nkern as nk
from nkern.core import registry
from nkern.cpu.device import Cpu
from nkern.cuda.runtime.kernel import CudaDevice
from nkern.dispatch import op as dispatch
from nkern.dispatch.cache import ProgramCache
from nkern.ir.schema import OPS
from nkern.wgsl.runtime.gpu import WebGpu
from tests.support import cases, rope_cases, scan_cases
from tests.support.checking import BF16, F16, F32, F64

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
TABLE = re.compile(r"\| Op \| Arguments .*?\n\n", re.DOTALL)
_DTYPES = {F32: "f32", F16: "f16", BF16: "bf16", F64: "f64"}


class _Planning(Cpu):
    """Takes any plan, and compiles and runs none of it."""

    def allocate(self, nbytes, stream=0):
        memory = np.zeros(nbytes + 1, np.uint8)
        return memory, memory.ctypes.data

    def launcher(self, family):
        return SimpleNamespace(prepare=lambda *_: 1, splits=lambda *_: 1, prefers_copy=lambda *_: False)


def _call(name, dtype):
    op, ones = getattr(nk, name), nk.asarray(np.ones((2, 64), dtype))
    usual = cases.EVERY_OP + scan_cases.EVERY_OP + rope_cases.EVERY_OP
    case = next((case for case in usual if case.op == name), None)
    if name == "dequantize":
        return op(nk.quantize_int8(np.ones((2, 64), F32)), dtype=dtype)
    if case is None:
        return op(ones, ones[:, 0]) if name == "sample" else op(ones)
    arrays = {name: x if x.dtype.kind == "i" else x.astype(dtype) for name, x in case.inputs().items()}
    if hasattr(case, "state"):
        arrays |= {"state": case.state().astype(F64 if dtype == F64 else F32), "seqs": case.sequences()}
    return op(**arrays, **case.options)


def _accepts(name, dtype):
    try:
        _call(name, dtype)
    except nk.DTypeError:
        return False
    return True


def _line(name):
    signature = inspect.signature(getattr(nk, name))
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "out"]
    accepted = [dtype for dtype in _DTYPES if _accepts(name, dtype)]
    cells = [
        " ".join(_DTYPES[dtype] for dtype in accepted if dtype != F64 or target.has_float64)
        for target in (Cpu, CudaDevice, WebGpu)
    ]
    cells = ["all" if cell == " ".join(_DTYPES.values()) else cell for cell in cells]
    in_torch = "" if name not in OPS or not OPS[name].shapes else "autograd" if OPS[name].vjp else "compile"
    return f"| `{name}` | `{str(inspect.Signature(plain))[1:-1]}` | {' | '.join(cells)} | {in_torch} |"


def table():
    ops = sorted(
        cases.PUBLIC_OPS, key=lambda name: (getattr(nk, name).__module__, getattr(nk, name).__code__.co_firstlineno)
    )
    with (
        mock.patch.dict(registry._opened, {("cpu", 0): _Planning()}),
        mock.patch.object(dispatch, "_programs", ProgramCache()),
    ):
        lines = [_line(name) for name in ops]
    return "\n".join(["| Op | Arguments | CPU | CUDA | WebGPU | In torch |", "|---" * 6 + "|", *lines, "\n"])


if __name__ == "__main__":
    PAGE.write_text(TABLE.sub(lambda _: table(), PAGE.read_text("utf-8")), "utf-8")
