"""Whole models give the `rwkv` package's logits, and those recorded for five trained checkpoints."""

import contextlib
import functools
import importlib.util
import io
import itertools
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import nkern as nk
from nkern import rwkv
from tests.support.models import error_of, prompts
from tests.support.rwkv_checkpoints import LAYERS, VERSIONS, checkpoint, from_tensors, model_of, saved, tuned
from tests.support.targets import HARDWARE

pytestmark = pytest.mark.on(*HARDWARE)

PROMPTS = prompts(21, 5, 14)
LARGE_MATRICES = tuple(f"{name}.weight" for name in ("receptance", "key", "value", "gate", "output"))


@functools.cache
def package(is_v7):
    """A private copy of its module, which reads its settings on import and changes torch's."""
    torch, _ = pytest.importorskip("torch"), pytest.importorskip("rwkv")
    spec = importlib.util.find_spec("rwkv.model")
    module = importlib.util.module_from_spec(spec)
    with (
        mock.patch.multiple(torch.jit, script=lambda f: f, script_method=lambda f: f, ScriptModule=torch.nn.Module),
        mock.patch.object(torch, "backends"),
        mock.patch.object(torch._C, "_jit_set_autocast_mode", create=True),
    ):
        spec.loader.exec_module(module)
    return torch, module


def peer_logits(tensors, is_v7):
    """After every token of each prompt."""
    settings = mock.patch.dict(os.environ, RWKV_V7_ON=str(int(is_v7)), RWKV_JIT_ON="0", RWKV_CUDA_ON="0")
    with settings, contextlib.redirect_stdout(io.StringIO()):
        torch, module = package(is_v7)
        tensors = {name: torch.tensor(x) for name, x in tensors.items()}
        with mock.patch.object(torch, "load", return_value=dict(tensors)), mock.patch.object(module, "gc"):
            peer = module.RWKV("seeded", "cpu fp32")

        def start():
            """The package uses a tuned state by itself up to version 6, and for 7 leaves that to its caller."""
            if not is_v7:
                return None
            state = peer.generate_zero_state()
            for layer in range(LAYERS):
                state[3 * layer + 1] += tensors.get(f"blocks.{layer}.att.time_state", 0)
            return state

        return [peer.forward(prompt, start(), full_output=True)[0].numpy() for prompt in PROMPTS]


@functools.cache
def expected(version):
    return peer_logits(checkpoint(version), version == "7")


@pytest.mark.parametrize("version", VERSIONS)
def test_a_ragged_batch_gives_the_packages_logits(device, version, tmp_path):
    model = rwkv.load(saved(checkpoint(version), tmp_path / "model.safetensors"), device=device)
    logits = model.forward(PROMPTS, model.new_state(3), all_logits=True)
    assert (model.version, logits.device) == (int(version[0]), device)
    assert error_of(logits, np.concatenate(expected(version))) < 1e-4


@pytest.mark.parametrize("version", VERSIONS)
def test_decoding_gives_the_packages_logits(device, version):
    model = model_of(version, device)
    state = model.new_state(4)
    steps = [model.forward([[token] for token in tokens], state, [3, 0, 1]) for tokens in zip(*PROMPTS)]
    for step, logits in enumerate(steps):
        assert error_of(logits, np.stack([each[step] for each in expected(version)])) < 1e-4


@pytest.mark.parametrize("version", ["5.2", "6", "7"])
def test_new_and_reset_slots_start_from_a_tuned_state(device, version):
    model, want = from_tensors(tuned(version), device), np.concatenate(peer_logits(tuned(version), version == "7"))
    assert error_of(want, np.concatenate(expected(version))) > 0.1
    state = model.new_state(3)
    for _ in range(2):
        assert error_of(model.forward(PROMPTS, state, all_logits=True), want) < 1e-4
        state.reset()


@pytest.mark.on("cpu")
@pytest.mark.parametrize("version", ["4", "5.2", "6", "7"])
def test_every_tensor_of_a_random_checkpoint_matters(device, version):
    tensors, logits = checkpoint(version), model_of(version, device).forward(PROMPTS, all_logits=True)
    for name in (name for name in tensors if not name.startswith(("blocks.0.", "blocks.1."))):
        changed = from_tensors(tensors | {name: np.flip(tensors[name]).copy()}, device)
        assert error_of(changed.forward(PROMPTS, all_logits=True), logits) > 1e-3, name


def crossed(usual_targets, *options):
    """Each option compiles every kernel again, so only version 7 with the first runs without --thorough."""
    usual = [(target, "7", options[0]) for target in usual_targets]
    every = itertools.product(HARDWARE, VERSIONS, options)
    return [pytest.param(*case, marks=[] if case in usual else pytest.mark.thorough) for case in every]


@pytest.mark.parametrize(("target", "version", "dtype"), crossed(["webgpu", "cuda"], "float16", "bfloat16"))
def test_16_bits_cost_only_their_rounding(device, version, dtype):
    logits = model_of(version, device, dtype).forward(PROMPTS, all_logits=True)
    assert 1e-5 < error_of(logits, np.concatenate(expected(version))) < {"float16": 0.02, "bfloat16": 0.16}[dtype]


@pytest.mark.parametrize(("target", "version", "form"), crossed(["cpu", "cuda"], "int8", "nf4"))
def test_a_quantised_model_is_the_model_of_its_dequantised_weights(device, version, form):
    def rounded(matrix):
        return nk.to_numpy(nk.dequantize(getattr(nk, f"quantize_{form}")(nk.asarray(matrix, device=device))))

    tensors = {name: rounded(x) if name.endswith(LARGE_MATRICES) else x for name, x in checkpoint(version).items()}
    logits = model_of(version, device, None, form).forward(PROMPTS, all_logits=True)
    assert error_of(logits, np.concatenate(peer_logits(tensors, version == "7"))) < 1e-4
    assert error_of(logits, np.concatenate(expected(version))) > 1e-3


@pytest.mark.parametrize("version", ["4", "5.1", "5.2", "6", "7"])
def test_trained_models_give_their_recorded_logits(device, version):
    if not (folder := os.environ.get("NKERN_TEST_DATA")):
        pytest.skip("NKERN_TEST_DATA does not name the folder of trained RWKV checkpoints")
    path = next(Path(folder).rglob(f"tiny-v{version}.safetensors"))
    recorded = np.load(path.with_suffix(".npz"))

    def logits(**options):
        return rwkv.load(path, device=device, **options).forward([recorded["prompt"]])[0]

    # The version 7 model is barely trained, and its layers change its logits little.
    assert error_of(logits(), recorded["logits_official"]) < (1e-5 if version == "7" else 1e-4)
    if version != "6":  # Its other logits are those of 5-bit weights.
        assert error_of(logits(group_norm_eps=float(recorded.get("group_norm_eps", 0))), recorded["logits"]) < 1e-4
