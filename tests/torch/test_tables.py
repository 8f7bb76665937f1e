"""An op of `torch.ops.nkern` may be given any tensors for the tables of a `Sequences`, and kernels index by them."""

import pytest

import nkern as nk
from nkern.ir.schema import OPS
from tests.support.torch_twins import torch

pytest.importorskip("nkern.torch")
pytestmark = pytest.mark.on("cpu", "cuda")

ROWS, SLOTS = 5, 3
TABLED = [op for op in OPS.values() if op.shapes and {"table", "sequences"} & set(op.inputs)]
INDICES = {"table": [[0, 2, 2, 0], [2, 3, 0, 0]], "marks": [[2, 2], [-1, 0], [0, 3], [-1, 0], [-1, 0]]}
INDICES |= {"sequences": INDICES["table"], "page_table": [[0], [1], [2]], "lengths": [3] * SLOTS}


def arguments(op, device):
    entry = (4,) if "shift" in op.name or "v4" in op.name else (1, 4)
    state = (SLOTS, *(3,) * ("v4" in op.name), *entry, *entry[1:])
    shapes = {"first": entry, "state": state, "new_state": state, "lse": (ROWS, 1)}
    shapes |= dict.fromkeys(("k_pages", "v_pages"), (SLOTS, 8, *entry))
    shapes |= {"log_decay": entry} if "v4" in op.name or "v5" in op.name else {}

    def array(name):
        if name in INDICES:
            return torch.tensor(INDICES[name], dtype=torch.int32, device=device)
        return torch.rand(shapes.get(name, (ROWS, *entry)), device=device) if name in op.required else None

    return {name: array(name) for name in op.inputs} | {
        name: False if name == "causal" else None for name in op.options
    }


def assert_refused(op, given, error, message):
    before = {name: x.clone() for name, x in given.items() if torch.is_tensor(x)}
    with pytest.raises(error, match=f"^{op.name}: .*{message}"):
        getattr(torch.ops.nkern, op.key)(*given.values())
    assert all(torch.equal(given[name], x) for name, x in before.items())


@pytest.mark.parametrize("op", TABLED, ids=lambda op: op.key)
def test_a_table_that_no_sequences_could_give_is_refused(device, op):
    name, has_slots = "table" if "table" in op.inputs else "sequences", {"state", "page_table"} & set(op.inputs)
    for column, value, error, message in [
        (0, 4, ValueError, "starts sequence 1 at row 4, expected 2"),
        (1, 4, nk.ShapeError, "the lengths of seqs sum to 6, expected .* 5 rows"),
        (1, -3, ValueError, "lengths holds -3"),
        (2, -1, ValueError, "slots holds -1"),
        (2, 2, ValueError, "slots holds 2 more than once"),
        *[(2, SLOTS, nk.ShapeError, "slot 3 is out of range")] * len(has_slots),
    ]:
        given = arguments(op, device)
        given[name][1, column] = value
        assert_refused(op, given, error, message)
    given = arguments(op, device)
    assert_refused(op, given | {name: given[name].long()}, nk.DTypeError, "is int64, expected int32")
    for table in given[name][:, :3].clone(), given[name].T.contiguous().T, given[name][0]:
        assert_refused(op, given | {name: table}, nk.ShapeError, "expected contiguous rows of 4")


def test_tables_that_have_passed_are_checked_again_when_anything_changes(device):
    op = OPS["token_shift_update"]
    given = arguments(op, device)
    torch.ops.nkern.token_shift_update(*given.values())
    assert torch.equal(given["state"][[2, 0]], given["x"][[1, 4]])
    assert_refused(op, given | {"state": given["state"][:2]}, nk.ShapeError, "slot 2 is out of range")
    assert_refused(op, given | {"x": given["x"][:4]}, nk.ShapeError, "sum to 5, expected x's 4 rows")
    assert_refused(op, given | {"marks": None}, TypeError, "marks is None, expected both")
    assert_refused(op, given | {"table": None}, TypeError, "table is None, expected both")
    given["marks"][2, 0] = SLOTS
    assert_refused(op, given, ValueError, "marks do not match table")


def test_a_new_state_is_kept_only_in_a_state_of_its_shape(device):
    op = OPS["token_shift_keep"]
    given = arguments(op, device)
    assert_refused(op, given | {"state": given["state"][:2]}, nk.ShapeError, r"new_state has shape \(3, 4\)")
