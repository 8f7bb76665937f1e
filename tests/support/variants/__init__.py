"""Random kernel variants of every op in the registry, and drawn cases for each.

A variant fixes what a kernel is compiled for: the op, the dtypes, how each operand's rows lie and about how wide they
are. That costs a second or a few, and each case then only milliseconds.
"""

import math
import random
from collections import Counter

from nkern.ir.schema import OPS
from tests.support.checking import BF16, F16, F32, F64
from tests.support.variants import attention, autograd, loss, products, recurrence, rows

LEAST_CASES = 30
"""That a variant is worth compiling for."""

_KINDS = (
    *(autograd.MlpGateVariant, autograd.KeepVariant, autograd.RescaleVariant),
    *(products.ProductVariant, products.QuantizeVariant, products.DecodeVariant),
    *(rows.RowVariant, rows.SumVariant, rows.RopeVariant, rows.SampleVariant, rows.StepVariant),
    *(loss.LossVariant, attention.PagedVariant, attention.AttentionVariant, recurrence.ScanVariant),
)
"""An op is the first's that gives it any variants."""


def every_variant(target, seed):
    turns, found = Counter(), []
    floats = (F32, F32, F16, F16, BF16, BF16) + (F64,) * (target != "webgpu")
    for schema in OPS.values():
        kind = next((kind for kind in _KINDS if kind.count(schema)), None)
        for number in range(kind.count(schema) if kind else 0):
            found.append(kind(schema, number, turns[kind], f"{target} {seed}", floats))
            turns[kind] += 1
    return found


def variants_for(target, cases, seed):
    """With its share of so many cases, each of them; or for a few cases, some that are quick to compile."""
    if target == "simulator":
        return []
    found = every_variant(target, seed)
    found.sort(key=lambda variant: (variant.compiles_slowly, random.Random(variant.seed).random()))
    found = found[: max(cases // LEAST_CASES, 1)]
    weights = sum(variant.weight for variant in found)
    for variant in found:
        variant.share = math.ceil(cases * variant.weight / weights)
    return found
