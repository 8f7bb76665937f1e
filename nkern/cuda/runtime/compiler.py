"""Compiles a kernel to machine code. Its parameters are its signature's words. No GPU is needed."""

import re
from collections.abc import Callable
from typing import Any

from cuda.bindings import nvjitlink, nvrtc, nvvm
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba import cuda, types
from numba.cuda.extending import intrinsic

from nkern.cuda.params.hardware import MAP_ALIGNMENT, MAP_BYTES, MAPS_PARAMETER, has_pdl
from nkern.cuda.primitives.lookahead import fetch_span
from nkern.cuda.primitives.threads import pdl_launch_dependents, pdl_wait
from nkern.cuda.primitives.tile import TileType, static_map
from nkern.cuda.runtime.compat import global_compiler_lock, row_stack, targeting
from nkern.jit import lowering
from nkern.jit.arguments import Signature

_HOPPER_PTX = "8.0"  # The first version with Hopper's own instructions. Every driver that nkern takes reads it.


def load_libraries() -> None:
    """Each is loaded by its first call, which raises if it is missing."""
    for version in (nvvm.version, nvrtc.nvrtcVersion, nvjitlink.version):
        version()


def to_ptx(signature: Signature, threads: int, min_blocks_per_sm: int, capability: int) -> str:
    """The kernel for a tree of what `kernel.calling` lists."""
    entry = _entry(lowering.unpacker(signature, "nkern.cuda", TileType, intrinsic), has_pdl(capability))
    words = types.UniTuple(types.int64, signature.constants + signature.addresses)
    version = divmod(capability, 10)
    with global_compiler_lock, targeting(version), row_stack():
        options = {"device": False, "abi": "numba", "cc": version, "launch_bounds": (threads, min_blocks_per_sm)}
        ptx = cuda.compile(entry, (words,), debug=False, opt=True, **options)[0]
    return _for_hopper_alone(ptx) if MAPS_PARAMETER in ptx else ptx


def to_image(ptx: str, capability: int) -> bytes:
    """What the driver loads: machine code, or PTX if its warps trade registers.

    nvJitLink assembles a kernel as one unit among others, and so ignores `setmaxnreg`. The driver takes it whole.
    """
    return _versioned(ptx, _HOPPER_PTX).encode() + b"\0" if "setmaxnreg" in ptx else to_cubin(ptx, capability)


def to_cubin(ptx: str, capability: int) -> bytes:
    """Assembled here, as the driver's own assembler refuses PTX that is newer than itself."""
    try:
        return _assembled(ptx, capability)
    except nvjitlink.nvJitLinkError as error:
        # torch pins the assembler and leaves NVVM free to be newer. NVVM marks all its PTX with its own version,
        # whatever that uses, and an assembler still refuses any instruction that it does not know.
        if not (known := re.search(r"Unsupported \.version [\d.]+; current version is '([\d.]+)'", str(error))):
            raise
    return _assembled(_versioned(ptx, known[1]), capability)


def _versioned(ptx: str, version: str) -> str:
    return re.sub(r"(?m)^\.version .*", f".version {version}", ptx)


def _assembled(ptx: str, capability: int) -> bytes:
    arch = f"sm_{capability}a" if MAPS_PARAMETER in ptx else f"sm_{capability}"
    return bytes(Linker(ObjectCode.from_ptx(ptx.encode()), options=LinkerOptions(arch=arch)).link("cubin").code)


def _for_hopper_alone(ptx: str) -> str:
    """Numba cannot declare an aligned parameter, and only its PTX shows that a kernel needs this target."""
    last = max(map(int, re.findall(rf"{MAPS_PARAMETER};[^}}]*, (\d+); }}", ptx)))
    parameter = f".param .align {MAP_ALIGNMENT} .b8 {MAPS_PARAMETER}[{last + MAP_BYTES}],"
    ptx, entries = re.subn(r"\.entry \S+\(", rf"\g<0>{parameter}", ptx.replace(".target sm_90", ".target sm_90a"))
    assert entries == 1
    return ptx


def _entry(unpack: Any, use_pdl: bool) -> Callable[..., None]:
    def entry(words: Any) -> None:
        arguments, template, prelude, signals, waits, spans = unpack(words)
        if use_pdl:
            if signals:
                pdl_launch_dependents()
            static_map(fetch_span, spans, ())
            _call_any(arguments, prelude)
            if waits:
                pdl_wait()
        template(*arguments)

    return entry


@cuda.jit(device=True, forceinline=True)
def _call_any(arguments: Any, function: Any) -> None:
    if function is not None:
        function(*arguments)
