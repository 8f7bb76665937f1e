"""Drawn shapes, dtypes, strides, outs, overlaps and special values for every op, against float64 and among guards.

`--cases` sets how many different ones each target gets, and `--seed` which.
"""

import random
from unittest import mock

import numpy as np
import pytest

from nkern.dispatch import op as dispatch
from nkern.ir.schema import OPS
from tests.support.planning import only_planning, planned_only, templates_of
from tests.support.variants import every_variant, variants_for

_MOST_FAILURES = 10


@pytest.mark.listed.with_args(variants_for, options=("cases", "seed"))
def test_drawn_cases(target, device, case, request):
    variant, failures, passed = case, [], 0
    with variant.entered(device), np.errstate(all="ignore"):
        for drawn, draw in variant.cases():
            try:
                variant.check(drawn, device, draw)
                passed += 1
            except Exception as error:
                error.add_note(f"in {drawn}, after {passed} cases had passed")
                failures.append((drawn.size, error))
            if len(failures) == _MOST_FAILURES:
                break
    request.node.user_properties.append(("drawn", (target, variant.schema.key, passed)))
    if failures:
        raise min(failures, key=lambda failure: failure[0])[1]


def test_every_op_is_drawn():
    called = set()
    for variant in every_variant("cpu", 0):
        draw = random.Random(0)
        with mock.patch.object(dispatch.Op, "run", autospec=True, side_effect=InterruptedError) as run:
            with pytest.raises(InterruptedError):
                variant.check(variant.case(draw), "cpu", draw)
            called.add(run.call_args.args[0].key)
    assert called == set(OPS), "each op needs a class in tests/support/variants"


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["cpu", "webgpu", "cuda"])
def test_every_template_is_drawn(name, request):
    with only_planning(name) as (device, found):
        for variant in every_variant(name, request.config.getoption("seed")):
            variant.share = 10 if variant.compiles_slowly else 3
            with variant.entered(device):
                for case, draw in variant.cases():
                    planned_only(variant.check, case, device, draw)
    assert sorted(templates_of(name) - found) == []
