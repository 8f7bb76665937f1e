"""The cases that the `onnx` package publishes for its Attention operator, where they map to ours."""

import ml_dtypes
import numpy as np
import pytest

import nkern as nk
from tests.support.checking import F32, on
from tests.support.onnx_cases import onnx_cases

_INPUTS = "q", "k", "v", "mask", "past_key", "past_value", "lengths"


def attended(device, arrays, attributes):
    """A sequence at a time, in float32. ONNX's queries follow the past, so later keys are left out of a causal call."""
    q, k, v = (
        x.reshape(*x.shape[:2], attributes[heads], -1) if x.ndim == 3 else x.swapaxes(1, 2)
        for x, heads in zip(map(arrays.get, "qkv"), ("q_num_heads", "kv_num_heads", "kv_num_heads"))
    )
    new = k.shape[1]
    if "past_key" in arrays:
        k, v = (np.concatenate([arrays[past].swapaxes(1, 2), x], 1) for past, x in [("past_key", k), ("past_value", v)])
    causal, window = bool(attributes.get("is_causal")), attributes.get("left_window_size", -1) + 1
    options = {"scale": attributes.get("scale"), "softcap": attributes.get("softcap"), "window": window or None}
    lengths = arrays.get("lengths", [k.shape[1] - (new - q.shape[1]) * causal] * len(q))
    found = []
    for b, length in enumerate(lengths):
        if (mask := arrays.get("mask")) is not None:
            mask = np.broadcast_to(mask, (len(q), q.shape[2], q.shape[1], mask.shape[-1]))[b]
            mask = np.pad(mask, [(0, 0), (0, 0), (0, length)], constant_values=mask.dtype != bool and -np.inf)
            mask = on(device, mask[..., :length], bool if mask.dtype == bool else F32)
        sequence = (on(device, x[None]) for x in (q[b], k[b, :length], v[b, :length]))
        found.append(nk.to_numpy(nk.attention(*sequence, causal=causal, mask=mask, **options)))
    y = np.concatenate(found)
    return y.reshape(*y.shape[:2], -1) if arrays["q"].ndim == 3 else y.swapaxes(1, 2)


@pytest.mark.parametrize("target", ["cpu", "cuda", pytest.param("webgpu", marks=pytest.mark.thorough)])
def test_the_published_results(device):
    checked = 0
    for case in onnx_cases("Attention"):
        arrays = {_INPUTS[place]: x for place, x in zip(case.places, case.inputs)}
        attributes, want = case.attributes, case.outputs[0]
        is_lopsided = attributes.get("right_window_size", -1) >= 0
        has_spare_queries = attributes.get("is_causal") and arrays["q"].shape[-2] > arrays["k"].shape[-2]
        if not (is_lopsided or has_spare_queries):
            tolerance = max(4 * float(ml_dtypes.finfo(want.dtype).eps), 1e-5)  # Theirs rounds at every step.
            found = attended(device, arrays, attributes)
            np.testing.assert_allclose(found, want.astype(F32), tolerance, 1e-7, err_msg=case.name)
            checked += 1
    assert checked > 60
