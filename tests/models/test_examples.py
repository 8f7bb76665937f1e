"""The GPT-2 example against transformers, which runs the same weights in float64."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest

import nkern as nk
from examples import gpt2
from nkern import reference
from nkern.core import registry
from tests.support import ROOT
from tests.support.targets import HARDWARE

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.on(*HARDWARE)

TOLERANCE = 1e-3
PROMPT = "Alan Turing theorized that computers would one day become"
SMALL = {"n_layer": 2, "n_head": 3, "n_embd": 60, "n_positions": 48, "vocab_size": 211}
DISTILGPT2 = {"n_layer": 6, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 50257}


def seeded(sizes):
    """A new model has unit norms, zero biases and nearly even attention, all of which would hide mistakes."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, initializer_range=sizes["n_embd"] ** -0.5)
    theirs = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    for parameter in theirs.parameters():
        if parameter.ndim == 1:
            parameter += 0.2 * torch.randn_like(parameter)
    weights = {name: tensor.numpy() for name, tensor in theirs.state_dict().items()}
    return config.to_dict(), weights, theirs.double()


def is_real_gpu(device):
    found = registry.resolve(device)
    return found.name != "cpu" and not found.is_software


def logits_of(theirs, tokens):
    with torch.no_grad():
        return theirs(torch.tensor([tokens])).logits[0].numpy()


def assert_same_logits(ours, theirs, tokens, device):
    """Most of the tokens go in at once, and the rest through the cache of keys and values: two by one graph."""
    pieces = [ours.forward(piece) for piece in (tokens[:-5], tokens[-5:-4], tokens[-4:-1], tokens[-1:])]
    expected = logits_of(theirs, tokens)
    assert {piece.device for piece in pieces} == {device}
    assert expected.std() > 100 * TOLERANCE
    np.testing.assert_allclose(np.concatenate([nk.to_numpy(piece) for piece in pieces]), expected, 0, TOLERANCE)


@functools.cache
def why_no_weights():
    try:
        gpt2.download()
    except (ImportError, OSError) as error:
        return f"{gpt2.MODEL} cannot be had: {error}"
    return None


@pytest.fixture
def distilgpt2():
    if reason := why_no_weights():
        pytest.skip(reason)
    return *gpt2.download(), transformers.GPT2LMHeadModel.from_pretrained(gpt2.MODEL).eval().double()


def test_seeded_logits_match_transformers(device):
    config, weights, theirs = seeded(DISTILGPT2 if is_real_gpu(device) else SMALL)
    tokens = np.random.default_rng(0).integers(config["vocab_size"], size=37).tolist()
    assert_same_logits(gpt2.GPT2(config, weights, device), theirs, tokens, device)


@pytest.mark.parametrize("target", ["cpu", pytest.param("webgpu", marks=pytest.mark.thorough), "cuda"])
def test_distilgpt2_matches_transformers(device, distilgpt2, capsys):
    config, weights, tokenizer, theirs = distilgpt2
    tokens = tokenizer.encode(PROMPT).ids
    assert_same_logits(gpt2.GPT2(config, weights, device), theirs, tokens, device)

    for _ in range(4):
        tokens.append(int(logits_of(theirs, tokens)[-1].argmax()))
    gpt2.main(["--device", device, "--prompt", PROMPT, "--tokens", "4", "--temperature", "0"])
    assert capsys.readouterr().out == tokenizer.decode(tokens) + "\n"


@pytest.mark.parametrize(
    ("dtype", "quantize"),
    [
        ("float16", "int8"),
        *(
            pytest.param(*pair, marks=pytest.mark.thorough)
            for pair in [("float16", None), ("bfloat16", None), ("bfloat16", "nf4"), ("float32", "nf4")]
        ),
    ],
)
def test_narrow_models_match_transformers_on_the_same_weights(device, dtype, quantize):
    config, weights, theirs = seeded(SMALL)
    ours = gpt2.GPT2(config, weights, device, dtype, quantize)
    for name, weight in ours.weights.items():
        is_block = name.startswith("h.") and len(weight.shape) == 2
        assert hasattr(weight, "codes") == bool(is_block and quantize)
        held = reference.dequantize(weight.to("cpu")) if is_block and quantize else reference.copy(nk.to_numpy(weight))
        theirs.transformer.get_parameter(name).copy_(torch.tensor(held.T if is_block else held))
    tokens = np.random.default_rng(0).integers(config["vocab_size"], size=7).tolist()
    error = nk.to_numpy(ours.forward(tokens)) - (expected := logits_of(theirs, tokens))
    # Each of some twenty roundings costs about a quarter of an epsilon, and they add in squares.
    assert np.linalg.norm(error) < max(3 * float(ml_dtypes.finfo(dtype).eps), 1e-5) * np.linalg.norm(expected)


def test_perplexity_is_transformers_over_several_contexts():
    config, weights, theirs = seeded(SMALL)
    tokens = np.random.default_rng(0).integers(config["vocab_size"], size=2 * 48 + 6).tolist()
    logits = np.concatenate([logits_of(theirs, tokens[:-1][start : start + 48]) for start in (0, 48, 96)])
    expected = torch.nn.functional.cross_entropy(torch.tensor(logits), torch.tensor(tokens[1:])).exp().item()
    assert gpt2.perplexity(gpt2.GPT2(config, weights, "cpu"), tokens) == pytest.approx(expected, rel=1e-5)


@pytest.mark.thorough
@pytest.mark.on("cpu", "cuda")
def test_the_manuals_perplexities(device, distilgpt2, capsys, monkeypatch):
    monkeypatch.chdir(ROOT)
    rows = re.findall(r"\| `(--dtype .*)` \|.*\| ([\d.]+) \|\n", (ROOT / "docs" / "quantized.md").read_text("utf-8"))
    assert len(rows) >= 4
    for flags, figure in rows:
        gpt2.main(["--device", device, *flags.split(), "--perplexity", "examples/perplexity.txt"])
        assert float(capsys.readouterr().out.split()[1]) == pytest.approx(float(figure), rel=2e-3)


def test_sampling_follows_the_seed_and_the_temperature():
    config, weights, _ = seeded(SMALL)

    def written(temperature, seed):
        return list(gpt2.generate(gpt2.GPT2(config, weights, "cpu"), [5, 6, 7], 8, temperature, seed))

    assert written(1.0, seed=1) == written(1.0, seed=1) != written(1.0, seed=2)
    assert written(1e-4, seed=1) == written(0, seed=2)


@pytest.mark.parametrize("count", [0, 49])
def test_tokens_must_fit_the_context(count):
    config, weights, _ = seeded(SMALL)
    with pytest.raises(ValueError, match=f"got {count} tokens, expected 1 to 48"):
        gpt2.GPT2(config, weights, "cpu").forward([1] * count)


def test_an_unknown_device_is_refused_before_the_download(monkeypatch):
    monkeypatch.setattr(gpt2, "download", lambda: pytest.fail("it downloaded"))
    with pytest.raises(SystemExit, match="device is 'tpu', expected"):
        gpt2.main(["--device", "tpu", "--prompt", PROMPT])


def test_an_unreadable_text_is_refused_before_the_download(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(gpt2, "download", lambda: pytest.fail("it downloaded"))
    with pytest.raises(SystemExit):
        gpt2.main(["--perplexity", str(tmp_path / "absent.txt")])
    assert "cannot read" in capsys.readouterr().err
