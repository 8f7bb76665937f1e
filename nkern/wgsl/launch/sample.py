"""Steps for the sampling template."""

from collections.abc import Iterator
from dataclasses import replace

from nkern.errors import DeviceError
from nkern.ir.plan import Plan
from nkern.ir.sampling import SampleTask
from nkern.ir.task import MapTask
from nkern.wgsl.launch import bindings
from nkern.wgsl.params import work
from nkern.wgsl.params.steps import Step
from nkern.wgsl.runtime.adapter import MOST_THREADS
from nkern.wgsl.runtime.gpu import WebGpu

# Tokens are compared as float32 numbers. This also keeps a thread's loops under the 65535 turns that Mesa 22 allows.
_LARGEST_VOCABULARY = 1 << 24
_SMALL_VOCABULARY, _FEW_THREADS = 512, 8  # Such rows would leave a whole workgroup little but its barriers.
_DIGITS = {"float32": 8, "float16": 5, "bfloat16": 4}  # Hexadecimal ones, that tell two logits apart as float32.
_OTHER_PASSES = 3  # Over a row, beside the one for each digit.


def prepare(plan: Plan[WebGpu], sampling: SampleTask) -> None:
    plan.device.launch(plan, _steps(plan, sampling))


def _steps(plan: Plan[WebGpu], sampling: SampleTask) -> Iterator[Step]:
    tuning, max_binding_size = plan.device.tuning, plan.device.max_binding_size
    logits = sampling.logits
    most = min(_LARGEST_VOCABULARY, max_binding_size // logits.dtype.itemsize)
    if logits.shape[1] > most:
        raise DeviceError(f"sample: logits has {logits.shape[1]} tokens in a row, expected at most {most} on webgpu")
    uniform, tokens = (x.unsqueezed().broadcast(logits.shape) for x in (sampling.uniform, sampling.tokens))
    task = MapTask("sample", logits.shape, {"logits": logits, "draws": uniform}, {"tokens": tokens})
    threads = _FEW_THREADS if logits.shape[1] <= _SMALL_VOCABULARY else MOST_THREADS
    constants = {"threads": threads, "threads_per_row": threads, "ahead": max(tuning.loads_ahead, 4)}
    searches = bool(sampling.top_k), bool(sampling.top_p < 1)
    constants |= {"greedy": not sampling.temperature, "digits": _DIGITS[logits.dtype.name]}
    constants |= {"counts": searches[0], "weighs": searches[1]}
    numbers = {
        "coldness": 1 / (sampling.temperature or 1.0),
        "top_p": sampling.top_p,
        "top_k": float(sampling.top_k),
        "min_p": sampling.min_p,
    }

    row_work = logits.shape[1] * (constants["digits"] * sum(searches) + _OTHER_PASSES) * work.LOGIT

    def fits(piece: MapTask) -> bool:
        is_brief = piece.rows == 1 or piece.rows * row_work <= tuning.most_work
        return is_brief and all(bindings.span(operand) <= max_binding_size for operand in piece.present)

    for piece, _ in bindings.pieces(task, fits, lambda piece: (0, 1)):
        step = Step("sample", constants, piece.shape, piece.inputs, piece.outputs, numbers, piece.rows)
        yield replace(step, short_quads=False, work=piece.rows * row_work)
