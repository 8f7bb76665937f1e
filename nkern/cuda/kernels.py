"""What launches need of a GPU: kernels that can be bound to their arguments."""

from dataclasses import dataclass
from typing import Any, Protocol

from nkern.jit.arguments import Arguments, Function, Signature, split
from nkern.strides import Shape
from nkern.tasks import Launch


@dataclass(frozen=True)
class Block:
    """What one block of a kernel takes. The first two are compiled in."""

    threads: int
    least_blocks: int = 1
    shared_bytes: int = 0
    cluster: int = 1


@dataclass(frozen=True)
class TensorMap:
    """How the copy engine finds boxes of 16-bit elements in a slot's memory. The innermost axis comes first."""

    slot: int
    offset: int
    sizes: Shape
    strides: Shape
    """Of all the axes but that one."""
    box: Shape


class Kernel(Protocol):
    def resident(self) -> int:
        """How many blocks the GPU can run at once."""

    def bind(self, blocks: int, arguments: Arguments, *maps: TensorMap) -> Launch: ...


class Loader(Protocol):
    capability: int
    """As 90 for 9.0."""
    multiprocessors: int

    def kernel(self, signature: Signature, block: Block) -> Kernel: ...


def calling(template: str, tree: Any, prelude: str | None = None) -> Arguments:
    """A kernel that is `template(*tree)`.

    On Hopper, `prelude(*tree)` runs before the stream's earlier kernels have finished. All that it may do with
    memory is to prefetch into the L2 cache, which their stores reach too.
    """
    return split((tree, Function(template), prelude and Function(prelude)))


def bound(loader: Loader, arguments: Arguments, block: Block, blocks: int, *maps: TensorMap) -> Launch:
    return loader.kernel(arguments.signature, block).bind(blocks, arguments, *maps)
