"""`nkern info`: the devices, what a missing one needs, and the versions that a bug report should name."""

import contextlib
import os
import platform
from collections.abc import Iterator
from importlib import metadata

import nkern
from nkern.core import cache, registry

_PACKAGES = (
    "numpy",
    "ml_dtypes",
    "numba",
    "llvmlite",
    "numba-cuda",
    "cuda-core",
    "cuda-bindings",
    "wgpu",
    "torch",
    "jax",
)


def run() -> None:
    print(f"nkern {nkern.__version__} on Python {platform.python_version()}, {platform.platform(terse=True)}")
    with _without_cache():
        _section("Devices", [line for target in registry.TARGETS for line in _devices_of(target)])
    _section("Packages", [(name, _version_of(name)) for name in _PACKAGES])
    print(f"\nCompiled kernels are kept in {cache.folder()}")


def _section(title: str, lines: list[tuple[str, str]]) -> None:
    print(f"\n{title}")
    width = max(len(name) for name, _ in lines)
    for name, text in lines:
        print(f"  {name:<{width}}  {text}")


def _devices_of(target: str) -> list[tuple[str, str]]:
    try:
        count = registry.module_of(target).count()
    except nkern.DeviceError as error:
        return [(target, f"missing: {error}")]
    return [_tried(target, index) for index in range(count)]


def _tried(target: str, index: int) -> tuple[str, str]:
    """A device is listed only once it has compiled and run a kernel."""
    name = f"{target}:{index}" if target == "cuda" else target
    try:
        device = registry.opened(target, index)
        sums = nkern.to_numpy(nkern.add(nkern.asarray([1, 2], dtype="float32", device=name), 2)).tolist()
    except nkern.DeviceError as error:
        return name, f"missing: {error}"
    except Exception as error:  # From a compiler or a driver, whose errors have no common class.
        return name, f"missing: a kernel fails with {type(error).__name__}: {' '.join(str(error).split())}"
    return name, device.describe() if sums == [3, 4] else f"missing: a kernel gives {sums}, expected [3.0, 4.0]"


@contextlib.contextmanager
def _without_cache() -> Iterator[None]:
    """A kernel from the cache would hide a compiler that has broken since."""
    named = os.environ.get("NKERN_CACHE_DIR", "")
    os.environ["NKERN_CACHE_DIR"] = os.devnull
    try:
        yield
    finally:
        os.environ["NKERN_CACHE_DIR"] = named


def _version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
