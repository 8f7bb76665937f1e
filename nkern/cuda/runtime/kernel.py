"""What launches need of a GPU: kernels that can be bound to their arguments."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from nkern.core import symbolic
from nkern.core.device import Device, Launch
from nkern.core.dtypes import FLOAT32, UINT8
from nkern.core.strides import Shape
from nkern.cuda.params.hardware import AMPERE, HOPPER
from nkern.cuda.params.views import AccessSpec, Span
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.jit.arguments import Address, Arguments, Const, Function, Signature, Tag, split

_LONGEST_SPAN = 2 << 20  # A kernel may need little of a longer one: of a state with many slots, say.


@dataclass(frozen=True)
class Block:
    """What one block of a kernel takes. The first two are compiled in."""

    threads: int
    min_blocks_per_sm: int = 1
    shared_bytes: int = 0
    cluster: int = 1

    def __post_init__(self) -> None:
        vars(self).update({name: symbolic.concrete(value) for name, value in vars(self).items()})


@dataclass(frozen=True)
class TensorMap:
    """How TMA finds boxes of 16-bit elements in an argument's memory. The innermost axis comes first."""

    arg: int
    offset: int
    sizes: Shape
    strides: Shape
    """Of all the axes but that one."""
    box: Shape


class Kernel(Protocol):
    def resident(self) -> int:
        """How many blocks the GPU can run at once: none, if their cluster is too large for it."""

    def bind(self, plan: Plan, blocks: int, arguments: Arguments, *maps: TensorMap) -> Launch: ...


class Loader(Hashable, Protocol):
    capability: int
    """As 90 for 9.0."""
    multiprocessors: int

    def kernel(self, signature: Signature, block: Block) -> Kernel: ...


class CudaDevice(Device):
    """What launches need of a GPU. Tests have stand-ins for the rest."""

    package = "nkern.cuda"
    has_tensor_cores = True
    reduce_depth = 1 << 14
    loader: Loader


def shared_room(capability: int) -> int:
    """Bytes of a multiprocessor's shared memory that buffers may take. A row kernel's passes take 8 KiB more."""
    return (200 if capability == HOPPER else 90 if capability >= AMPERE else 56) << 10


def calling(
    template: str, tree: Any, prelude: str | None = None, early: Iterable[Operand | None] = (), waits: bool = True,
    signals: bool = True,
) -> Arguments:  # fmt: skip
    """A kernel that is `template(*tree)`.

    On Hopper, it fetches each small `early` operand and runs `prelude(*tree)` before the stream's earlier
    kernels have finished. All that a prelude may do with memory is to prefetch into the L2 cache, which their stores
    reach too. Unless `waits`, the template starts that early too, and calls `pdl_wait` itself. Unless
    `signals`, later kernels start only when it has called `pdl_launch_dependents`.
    """
    spans = tuple(_span(x) for x in early if x)
    return split((tree, Function(template), prelude and Function(prelude), Const(signals), Const(waits), spans))


def launch(plan: Plan[CudaDevice], arguments: Arguments, block: Block, blocks: int, *maps: TensorMap) -> None:
    plan.launch(plan.device.loader.kernel(arguments.signature, block).bind(plan, blocks, arguments, *maps))


def _span(operand: Operand) -> Span:
    low, high = operand.reach
    nbytes, spec = high - low, AccessSpec(UINT8.name, FLOAT32.name, HOPPER)
    return Span(Address(operand.arg, operand.offset + low), nbytes if nbytes <= _LONGEST_SPAN else 0, Tag(spec))
