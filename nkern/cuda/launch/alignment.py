"""How wide loads and stores can be, as each must be aligned to its size."""

from nkern.core import strides, symbolic
from nkern.cuda.params.hardware import VECTOR_BYTES
from nkern.ir.operand import Operand
from nkern.ir.task import GridTask

_LARGEST_COORDINATE = 2**31 - 512


def check_alignment(operand: Operand) -> None:
    distances = operand.misalignment + operand.offset, operand.extra_axis.stride, *operand.strides
    if not strides.are_multiples(distances, operand.dtype.itemsize):
        raise ValueError(f"{operand.name} is not aligned to its {operand.dtype} elements, which CUDA needs")


def is_data(operand: Operand | None) -> bool:
    return operand is not None and not operand.parameter and operand.access != "broadcast"


def largest_item(task: GridTask) -> int:
    """Weights do not count: a vector of theirs can take two loads, from cache."""
    return max((_item(operand) for operand in task.present if is_data(operand)), default=VECTOR_BYTES)


def task_vec(task: GridTask) -> int:
    """How many neighbours every operand can give or take in aligned loads and stores."""
    vec = VECTOR_BYTES // largest_item(task)
    while vec > 1 and not all(is_vectorizable(operand, vec) for operand in task.present):
        vec //= 2
    return vec


def widest_vec(vec: int, length: int, *operands: Operand | None) -> int:
    """The most neighbours, up to `vec`, that each operand gives in aligned loads, and that divide its rows."""
    vec = symbolic.gcd(vec, length)
    while vec > 1 and not all(x.access == "contiguous" and is_vectorizable(x, vec) for x in operands if x):
        vec //= 2
    return vec


def is_vectorizable(operand: Operand, vec: int) -> bool:
    if operand.access != "contiguous" and not operand.is_interleaved:
        return operand.access == "broadcast" or (operand.repeat > 1 and operand.repeat % vec == 0)
    return _is_aligned(operand, min(vec * _item(operand), VECTOR_BYTES))


def anchor_of(task: GridTask) -> Operand:
    """The operand whose alignment a ragged row follows. Loads can follow another's, and stores cannot."""
    return next(x for x in (task.outputs | task.inputs).values() if x and is_data(x))


def is_in_phase(operand: Operand, task: GridTask, vec: int) -> bool:
    """Whether its vectors are aligned wherever the anchor's are."""

    def elements(x: Operand) -> list[int]:
        return [distance // x.dtype.itemsize for distance in (x.misalignment + x.offset, *x.strides[:-1])]

    if operand.parameter or operand.access != "contiguous" or operand.extra_axis.stride % VECTOR_BYTES:
        return False
    return strides.are_multiples((a - b for a, b in zip(elements(operand), elements(anchor_of(task)))), vec)


def can_be_ragged(task: GridTask, vec: int) -> bool:
    is_contiguous = all(x.access == "contiguous" for x in task.present if is_data(x))
    return is_contiguous and all(is_in_phase(y, task, vec) for y in task.outputs.values() if y and is_data(y))


def has_plain_lines(task: GridTask) -> bool:
    """Whether each operand is contiguous along its rows, or across them where it is transposed."""
    return all(_lines(x).access == "contiguous" and not x.extra_axis.stride for x in task.present)


def can_stack(task: GridTask, vec: int, height: int) -> bool:
    """Whether a thread can move a vector from each of `height` rows of such a task, in aligned accesses."""
    is_aligned = all(is_vectorizable(_lines(x), height if x.is_transposed else vec) for x in task.present)
    return is_aligned and task.width % vec == 0 and task.shape[-2] % height == 0


def patch_height(task: GridTask, most: int) -> int:
    """How many lines of each folded operand one access can take; or 0, if there is none."""
    folded = [x for x in task.present if x.access == "folded"]
    if not folded:
        return 0
    height = symbolic.gcd(min(most, VECTOR_BYTES // largest_item(task)), task.width // folded[0].repeat)
    while height > 1 and not all(_is_aligned(x, height * x.dtype.itemsize) for x in folded):
        height //= 2
    return height


def lines_of(operand: Operand, itemsize: int = 2) -> int | None:
    """The axis that TMA can read `operand` along, if there is one whose elements lie `itemsize` apart."""
    for axis in (3, 2):
        others = [stride for other, stride in enumerate(operand.strides) if other != axis and operand.shape[other] > 1]
        aligned = strides.are_multiples([operand.misalignment + operand.offset, *others], VECTOR_BYTES)
        aligned = aligned and all(stride >= 0 for stride in others)
        distinct = operand.strides[5 - axis] > 0 or operand.shape[5 - axis] == 1
        if (
            operand.strides[axis] == itemsize
            and aligned
            and distinct
            and all(size < _LARGEST_COORDINATE * 2 // itemsize for size in operand.shape)
        ):
            return axis
    return None


def _lines(operand: Operand) -> Operand:
    return operand.transposed() if operand.is_transposed else operand


def _item(operand: Operand) -> int:
    return operand.dtype.itemsize * (2 if operand.is_interleaved else 1)


def _is_aligned(operand: Operand, nbytes: int) -> bool:
    pitch = 0 if operand.is_interleaved else operand.extra_axis.stride
    return strides.are_multiples((operand.misalignment + operand.offset, pitch, *operand.strides[:-1]), nbytes)
