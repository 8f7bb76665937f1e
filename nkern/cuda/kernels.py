"""What `launch` needs of a GPU: kernels that can be bound to their arguments."""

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


def bound(loader: Loader, template: str, tree: Any, block: Block, blocks: int, *maps: TensorMap) -> Launch:
    """The launch of `template(*tree)`."""
    arguments = split((tree, Function(template)))
    return loader.kernel(arguments.signature, block).bind(blocks, arguments, *maps)
