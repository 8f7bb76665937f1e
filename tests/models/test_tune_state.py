"""The example that tunes an RWKV-7's initial state."""

import numpy as np
import pytest

import nkern as nk
from nkern import cli, rwkv

pytest.importorskip("torch")

import torch

from examples import tune_state

pytestmark = pytest.mark.on("cpu", "cuda")


@pytest.mark.thorough
def test_the_curves_agree_and_the_checkpoint_runs(target, device, tmp_path, capsys):
    path = tmp_path / "tuned.safetensors"
    tune_state.main(f"--device {target} --pretraining 5 --steps 8 --length 12 --output {path}".split())
    _, ours, theirs = np.loadtxt(capsys.readouterr().out.splitlines()[1:-1]).T
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[-1] < 0.95 * ours[0]
    weights, tokens = tune_state.load_file(path), list(b"THE STATE")
    assert weights["blocks.1.att.time_state"].abs().max() > 0.1
    want = tune_state.logits_of(
        tune_state.PLAIN, {name: x.double() for name, x in weights.items()}, torch.tensor([tokens])
    )
    got = rwkv.load(path, device=device, dtype="float32").forward([tokens], all_logits=True)
    np.testing.assert_allclose(nk.to_numpy(got), want[0].numpy(), atol=1e-4 * want.abs().max().item())
    assert not cli.main(["generate", str(path), "--device", device, "--prompt", "THE ", "--max-new-tokens", "4"])
    assert capsys.readouterr().out.startswith("THE ")


@pytest.mark.on("cpu")
@pytest.mark.parametrize("flags", ["--model {}/absent", "--text {}/absent", "--output {}/absent/file", "--steps 0"])
def test_a_mistake_ends_it_before_any_training(device, tmp_path, monkeypatch, flags):
    monkeypatch.setattr(tune_state, "train", lambda *_: pytest.fail("it trained"))
    with pytest.raises(SystemExit) as ended:
        tune_state.main(flags.format(tmp_path).split())
    assert ended.value.code
