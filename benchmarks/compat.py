"""All that the benchmarks take from nkern's internals. Unless it says so, each holds from commit f8b40e7 on."""

import contextlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import nkern as nk
from benchmarks import ROOT
from nkern.bench.timer import Call

_LACK = re.compile(r"(module|named|from) 'nkern\b|unexpected keyword argument")


@contextlib.contextmanager
def skipping_what_is_lacking() -> Iterator[None]:
    """Another commit may lack an op, a format or an option. In the working tree that would be a benchmark's mistake."""
    try:
        yield
    except (AttributeError, ImportError, TypeError) as error:
        if Path(nk.__file__).resolve().parents[1] == ROOT or not _LACK.search(str(error)):
            raise
        raise NotImplementedError(f"this commit is too old: {error}") from None


def _device(name: str) -> Any:
    return inspect.getmodule(nk.synchronize).resolve(name)


def describe(device: str) -> str:
    return _device(device).describe()


def is_software(device: str) -> bool:
    return getattr(_device(device), "is_software", False)


def allocated_bytes(device: str, call: Call) -> int:
    """What `call` allocates on a GPU. A program keeps the method that it was planned with, so a patch would miss it."""
    allocate, sizes = _device(device).allocate.__code__, []

    def watch(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code is allocate:
            sizes.append(frame.f_locals["nbytes"])

    before = sys.getprofile()
    sys.setprofile(watch)
    try:
        call()
    finally:
        sys.setprofile(before)
    nk.synchronize(device)
    return sum(sizes)


@contextlib.contextmanager
def before_hopper(device: str) -> Iterator[None]:
    """Have a CUDA device take the kernels of an sm_80 GPU, assembled for its own. This needs a later commit."""
    from nkern.dispatch import cache, op

    loader = _device(device).loader
    older = mock.patch.object(loader, "capability", min(loader.capability, 80))
    with older, mock.patch.object(op, "_programs", cache.ProgramCache()):
        yield


def wgpu_buffer(x: nk.Array) -> tuple[Any, Any]:
    """wgpu's device, and the buffer that `x` lies in."""
    runtime = _device("webgpu").runtime
    return runtime.gpu, runtime.pool.locate(x._address)[0]


def rwkv_model(tensors: Mapping[str, Any], device: str, dtype: str, quantize: str | None) -> Any:
    """`rwkv.load` without a file, which for a large model would take minutes to write."""
    if importlib.util.find_spec("nkern.models") is None:
        return importlib.import_module("nkern.rwkv.model").from_tensors(tensors, device, dtype, quantize)
    return model("rwkv", {}, tensors, device, dtype, quantize)


def model(
    kind: str, settings: Mapping[str, Any], tensors: Mapping[str, Any], device: str, dtype: str, quantize: str | None
) -> Any:
    """`models.load` likewise. This needs a later commit."""
    from nkern.models.files.tensors import Given, Source
    from nkern.models.loading import built

    return built(Source("the seeded model", kind, settings, lambda: Given(tensors)), device, dtype, quantize)


def model_step(name: str) -> tuple[Call, Call]:
    """One of the fused steps of `nkern.ops.recurrence.fused`, and its reference. This needs a later commit."""
    from nkern.ops.recurrence import fused
    from nkern.reference import rwkv

    return getattr(fused, name), getattr(rwkv, name)


def token_shifts() -> Call:
    """The models' shift by several mixes at once."""
    from nkern.ops.recurrence import token_shifts

    return token_shifts
