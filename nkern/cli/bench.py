"""`nkern bench`: a transformer's ops on each device, checked against the reference and timed."""

from nkern.cli import display
from nkern.cli.problem import Problem, WrongResult
from nkern.cli.rig import Rig
from nkern.cli.workloads import WORKLOADS
from nkern.targets import Device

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


def shape_for(device: Device) -> tuple[int, int]:
    """Tokens and model width: too large for the device's caches, unless it is a GPU that the CPU emulates."""
    if getattr(device, "is_software", False):
        return 256, 1024
    return (4096 if device.name == "cpu" else 16384), 4096


def run(devices: list[Device], dtype: str) -> bool:
    """Print a table for each device, and return whether every result was right."""
    faults = [fault for device in devices for fault in _run_on(device, dtype)]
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
