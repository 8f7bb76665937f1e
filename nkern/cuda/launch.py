"""Hands each kind of task to the module that binds it to a compiled kernel."""

from nkern.cuda import maps, rows, tiling
from nkern.cuda.kernels import Loader
from nkern.cuda.products import launch as products
from nkern.cuda.scans import launch as scans
from nkern.plan import Plan
from nkern.products import Product, Weight
from nkern.scans import Sampling, Scan, Shift
from nkern.targets import Device
from nkern.tasks import Launch, Operand, Task


class Launcher(Device):
    """The half of a CUDA Device that prepares launches."""

    loader: Loader
    fold_depth = 1 << 14

    def prepare_map(self, task: Task) -> Launch:
        return maps.prepare(self.loader, task)

    def prepare_folds(self, tasks: list[Task]) -> list[Launch]:
        return [maps.prepare_folds(self.loader, tasks)]

    def segments(self, task: Task) -> int:
        tiles = tiling.for_rows(task, self.loader)
        return tiles.segments if tiles.staged else 1

    def prepare_rows(self, task: Task) -> tuple[Launch, int]:
        return rows.prepare(self.loader, task)

    def multiply(self, plan: Plan, product: Product) -> None:
        products.multiply(self.loader, plan, product)

    def decode(self, plan: Plan, weight: Weight, y: Operand) -> None:
        products.decode(self.loader, plan, weight, y)

    def shift(self, plan: Plan, shift: Shift) -> None:
        plan.launch(scans.shift(self.loader, shift))

    def scan(self, plan: Plan, scan: Scan) -> None:
        plan.launch(scans.scan(self.loader, scan))

    def sample(self, plan: Plan, sampling: Sampling) -> None:
        plan.launch(scans.sample(self.loader, sampling))
