"""`nkern bench`: a transformer's ops on each device, checked against the reference and timed."""

from nkern.bench.matmul import Layer, Weights
from nkern.bench.problem import Problem, WrongResult
from nkern.bench.timer import Timer, bytes_moved
from nkern.bench.workloads import WORKLOADS
from nkern.core import display
from nkern.core.device import Device

OPS = (
    "rms_norm",
    "fused_add_rms_norm",
    "layer_norm",
    "softmax",
    "gelu",
    "silu_mul",
    "add",
    "rms_norm_bwd",
    "layer_norm_bwd",
    "softmax_bwd",
    "silu_mul_bwd",
)

MATMULS = ((None, False), ("nf4", False), (None, True))
"""Each `linear`: its weight's format, if that is not the dtype, and whether it has many rows or one."""


def run(devices: list[Device], dtype: str) -> bool:
    """Print a table for each device, and return whether every result was right."""
    faults = []
    for device in devices:
        print(f"{device}: {device.describe()}", flush=True)
        timer = Timer(device.name, device.is_software)
        faults += _run_ops(timer, dtype) + _run_matmuls(timer, dtype)
    print("\n".join(faults) or "Every result agrees with the float64 reference.")
    return not faults


def _run_ops(timer: Timer, dtype: str) -> list[str]:
    rows, width = timer.shape
    print(f"{rows} x {width} {dtype}", flush=True)
    display.progress(f"[0/{len(OPS)}] making the inputs")
    problem = Problem(timer, rows, width, dtype)
    lines, faults = [("op", "time", "GB/s", "share of a copy")], []
    for number, name in enumerate(OPS, 1):
        display.progress(f"[{number}/{len(OPS)}] compiling and timing {name}")
        try:
            call = problem.checked(WORKLOADS[name])
        except WrongResult as error:
            lines.append((name, "wrong", "", ""))
            faults.append(f"{name} on {timer.device} is {error}")
        else:
            seconds = timer.compare({"op": call, "copy": problem.copy})
            rate, copy_rate = bytes_moved(call) / seconds["op"], problem.copied_bytes / seconds["copy"]
            lines.append((name, display.duration(seconds["op"]), f"{rate / 1e9:.1f}", f"{rate / copy_rate:.2f}"))
    display.progress("")
    print(display.table(lines), end="\n\n", flush=True)
    return faults


def _run_matmuls(timer: Timer, dtype: str) -> list[str]:
    lines, faults = [("linear, {} x {}".format(*timer.shape), "time", "GB/s", "GFLOP/s")], []
    for form, many in MATMULS:
        rows = timer.many_rows if many else 1
        name = f"{rows} row{'s' * many}, {form or dtype}"
        display.progress(f"compiling and timing linear: {name}")
        layer = Layer(Weights(timer, timer.shape, form or dtype), rows, dtype)
        try:
            seconds = timer.compare({name: layer.checked()[0]})[name]
        except WrongResult as error:
            lines.append((name, "wrong", "", ""))
            faults.append(f"linear ({name}) on {timer.device} is {error}")
        else:
            rates = layer.nbytes / seconds / 1e9, layer.flops / seconds / 1e9
            lines.append((name, display.duration(seconds), f"{rates[0]:.1f}", f"{rates[1]:.1f}"))
    display.progress("")
    print(display.table(lines), end="\n\n", flush=True)
    return faults
