"""The launch of one of Hopper's attention kernels: its pipelines, its tensor maps and its warps' roles."""

from typing import Any

from nkern.core import symbolic
from nkern.core.dtypes import INT32
from nkern.cuda.launch.attention_layouts import Layouts
from nkern.cuda.launch.layouts import matrix, shared, tensor_map, tma_operand
from nkern.cuda.params.attention import Piped, Roles, Statistics
from nkern.cuda.params.hardware import MBARRIER_BYTES, VECTOR_BYTES, WARP
from nkern.cuda.params.mma import BOX, SWIZZLE_BYTES, WARPGROUP, Boxes, Pipeline, Wgmma
from nkern.cuda.runtime.kernel import Block, CudaDevice, TensorMap, calling, launch
from nkern.ir.operand import Operand
from nkern.ir.plan import Plan
from nkern.jit.arguments import Address, Const, Function, Tag

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = {2: 40, 3: 32}, {2: 232, 3: 160}
"""Of a thread, by the number of consumer warpgroups."""


def counters(plan: Plan[CudaDevice], *kernels: Layouts) -> list[Operand]:
    """One for each kernel. Where every work tile has a block of its own, nobody reads them."""
    every = plan.scratch((1, len(kernels)), INT32)
    if any(kernel.work_tiles > plan.device.loader.multiprocessors for kernel in kernels):
        tree = (matrix(every, kernels[0].spec),)
        launch(plan, calling("templates.attention.roles.run_clear", tree), Block(WARP), 1)
    return [every.sliced(1, number, number + 1) for number in range(len(kernels))]


def launch_sm90(
    plan: Plan[CudaDevice], kernel: Layouts, counter: Operand, consumer: str, held: tuple[Operand, ...],
    streamed: tuple[Operand, Operand], given: tuple[Any, ...], statistics: Statistics | None = None,
) -> None:  # fmt: skip
    """`consumer` takes the scoring, the shape of the scores, and then what is `given`."""
    tiles, maps, pipelines = kernel.tiles, list[TensorMap](), list[Pipeline]()

    def pipeline(stages: int, stage_bytes: int, alignment: int, readers: int = 1) -> Pipeline:
        offset = kernel.allocate(stages * (stage_bytes + 2 * MBARRIER_BYTES), alignment)
        pipelines.append(Pipeline(Const(offset), Const(stages), Const(stage_bytes), Const(readers)))
        return pipelines[-1]

    def piped(operand: Operand, lines: int, stages: int) -> Piped:
        maps.append(_map_of(operand, lines, bool(kernel.task.sequences)))
        width, name = tiles.padded(operand), operand.dtype.name
        return Piped(
            tma=tma_operand(len(maps) - 1, maps[-1], 0, width // BOX),
            pipeline=pipeline(stages, lines * width * operand.dtype.itemsize, SWIZZLE_BYTES),
            dotted=Tag(Wgmma(name, width, Boxes(tiles.rows), Boxes(lines), accumulates=False)),
            summed=Tag(Wgmma(name, lines, None, Boxes(lines, transposed=True))),
            sums=kernel.accumulator(width),
        )

    rows = (*(piped(operand, tiles.rows, tiles.held_stages) for operand in held), None)[:2]
    columns = tuple(piped(operand, tiles.columns, tiles.stages) for operand in streamed)
    by_step = statistics and (statistics, pipeline(tiles.stages, 2 * statistics.shared.pitch.value, VECTOR_BYTES, WARP))
    blocks = symbolic.apply(min, kernel.work_tiles, plan.device.loader.multiprocessors)
    roles = Roles(
        warpgroups=Const(tiles.warpgroups),
        producer_registers=Const(_PRODUCER_REGISTERS[tiles.warpgroups]),
        consumer_registers=Const(_CONSUMER_REGISTERS[tiles.warpgroups]),
        blocks=blocks,
        counter=Address.of(counter),
        tickets=pipeline(2, MBARRIER_BYTES, MBARRIER_BYTES, WARP),
        ticket=shared(0, 0, kernel.spec, INT32),
    )
    consume, given = Function(f"templates.attention.{consumer}"), (kernel.scoring(), kernel.scores, *given)
    tree = roles, kernel.schedule(), rows, columns, by_step, tuple(pipelines), consume, given
    block = Block((tiles.warpgroups + 1) * WARPGROUP, 1, kernel.shared_bytes)
    launch(plan, calling("templates.attention.roles.run_roles", tree), block, blocks, *maps)


def _map_of(operand: Operand, lines: int, is_packed: bool) -> TensorMap:
    """Batch b of a packed array is as many rows as it has in all, which end at its row b."""
    if is_packed:
        _, rows, *rest = operand.shape
        operand = operand.sliced(1, -rows, 0).view((rows + 1, rows, *rest), (operand.strides[1], *operand.strides[1:]))
    return tensor_map(operand, (3, 1, 2, 0), lines)
