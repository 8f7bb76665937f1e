"""Fine-tuning alone and under torchrun. Every process is on this machine's loopback."""

import subprocess
import sys

import numpy as np
import pytest

from tests.support.language_models import seeded, transformers

finetune = pytest.importorskip("examples.finetune")

TOLERANCE = 1e-4  # Of a loss, after steps that each round differently.


def curves(report):
    """The patched and the unpatched losses, having checked the rest of the report."""
    patched, _, *steps, times, peaks = report.splitlines()
    assert "norm" in patched and times.startswith("ms/step") and peaks.startswith("peak MiB")
    ours, theirs = np.array([line.split()[1:] for line in steps], float).T
    assert len(ours) == 20 and ours[-5:].mean() < 0.9 * ours[:5].mean()
    np.testing.assert_allclose(ours, theirs, TOLERANCE)
    return ours


def test_two_processes_learn_what_one_does(tmp_path, capsys):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "the": 1, "and": 2, "a": 3, "of": 4}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    seeded().save_pretrained(tmp_path)
    arguments = ["--model", str(tmp_path), "--device", "cpu", "--length", "8", "--learning-rate", "1e-4"]
    finetune.main(arguments)
    alone = curves(report := capsys.readouterr().out)
    assert "'fused_loss': 1" in report
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", finetune.__file__]
    done = subprocess.run(torchrun + arguments, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(curves(done.stdout), alone, TOLERANCE)


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:patch fused no loss")
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def test_a_real_model_follows_the_unpatched_curve(model, capsys):
    finetune.main(["--model", model])
    curves(capsys.readouterr().out)
