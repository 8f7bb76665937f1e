"""`nkern info`: the devices, what a missing one needs, and the versions that a bug report should name."""

import platform
from importlib import metadata

import nkern
from nkern import cache, targets

_PACKAGES = ("numpy", "ml_dtypes", "numba", "llvmlite", "numba-cuda", "cuda-bindings", "wgpu", "torch", "jax")


def run() -> None:
    print(f"nkern {nkern.__version__} on Python {platform.python_version()}, {platform.platform(terse=True)}")
    _section("Devices", [line for target in targets.TARGETS for line in _devices_of(target)])
    _section("Packages", [(name, _version_of(name)) for name in _PACKAGES])
    print(f"\nCompiled kernels are kept in {cache.folder()}")


def _section(title: str, lines: list[tuple[str, str]]) -> None:
    print(f"\n{title}")
    width = max(len(name) for name, _ in lines)
    for name, text in lines:
        print(f"  {name:<{width}}  {text}")


def _devices_of(target: str) -> list[tuple[str, str]]:
    try:
        return [(device.name, device.describe()) for device in targets.all_of(target)]
    except nkern.DeviceError as error:
        return [(target, f"missing: {error}")]


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
