"""`nkern bench`: a transformer's ops on each device, checked against the reference and timed."""

from nkern.bench.matmul import Layer, Weights
from nkern.bench.problem import Problem, WrongResult
from nkern.bench.timer import Rig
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

PRODUCTS = ((None, False), ("nf4", False), (None, True))
"""Each `linear`: its weight's format, if that is not the dtype, and whether it has many rows or one."""


def shape_for(device: Device) -> tuple[int, int]:
    """Tokens and model width: too large for the device's caches, unless it is a GPU that the CPU emulates."""
    if getattr(device, "is_software", False):
        return 256, 1024
    return (4096 if device.name == "cpu" else 16384), 4096


def many_rows(device: Device) -> int:
    """Enough for a product's arithmetic to take longer than reading its weight."""
    return max(shape_for(device)[0] // 16, 128)


def run(devices: list[Device], dtype: str) -> bool:
    """Print a table for each device, and return whether every result was right."""
    faults = [fault for device in devices for fault in _run_on(device, dtype) + _run_products_on(device, dtype)]
    print("\n".join(faults) or "Every result agrees with the float64 reference.")
    return not faults


def _run_on(device: Device, dtype: str) -> list[str]:
    rows, width = shape_for(device)
    print(f"{device}: {device.describe()}\n{rows} x {width} {dtype}", flush=True)
    display.progress(f"[0/{len(OPS)}] making the inputs")
    problem = Problem(Rig(device.name), rows, width, dtype)
    lines, faults = [("op", "time", "GB/s", "share of a copy")], []
    for number, name in enumerate(OPS, 1):
        display.progress(f"[{number}/{len(OPS)}] compiling and timing {name}")
        try:
            timing = problem.time(WORKLOADS[name], problem.checked(WORKLOADS[name]))
        except WrongResult as error:
            lines.append((name, "wrong", "", ""))
            faults.append(f"{name} on {device} is {error}")
        else:
            lines.append((name, display.duration(timing.seconds), f"{timing.rate / 1e9:.1f}", f"{timing.share:.2f}"))
    display.progress("")
    print(display.table(lines), end="\n\n", flush=True)
    return faults


def _run_products_on(device: Device, dtype: str) -> list[str]:
    (columns, depth), faults = shape_for(device), []
    lines = [(f"linear, {columns} x {depth}", "time", "GB/s", "GFLOP/s")]
    for form, many in PRODUCTS:
        rows = many_rows(device) if many else 1
        name = f"{rows} row{'s' * many}, {form or dtype}"
        display.progress(f"compiling and timing linear: {name}")
        layer = Layer(Weights(Rig(device.name), (columns, depth), form or dtype), rows, dtype)
        try:
            seconds = layer.rig.race({name: layer.checked()[0]})[name]
        except WrongResult as error:
            lines.append((name, "wrong", "", ""))
            faults.append(f"linear ({name}) on {device} is {error}")
        else:
            rates = layer.nbytes / seconds / 1e9, layer.flops / seconds / 1e9
            lines.append((name, display.duration(seconds), f"{rates[0]:.1f}", f"{rates[1]:.1f}"))
    display.progress("")
    print(display.table(lines), end="\n\n", flush=True)
    return faults
