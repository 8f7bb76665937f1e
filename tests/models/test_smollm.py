"""A real model, by its name on Hugging Face, against transformers."""

import pytest

from nkern import models
from nkern.cli import main
from tests.support.models import error_of

pytestmark = pytest.mark.thorough

NAME, QUESTION = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France, and what is it known for?"


@pytest.mark.on("cpu", "cuda")
def test_the_default_models_logits_and_greedy_text(device, capsys, monkeypatch):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    try:
        model = models.load(NAME, device=device, dtype="float32")
    except OSError as error:
        pytest.skip(str(error))
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    tokenizer, messages = transformers.AutoTokenizer.from_pretrained(NAME), [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids
    with torch.no_grad():
        whole = theirs.generate(torch.tensor([prompt]), max_new_tokens=60, do_sample=False)
        assert error_of(model.forward(whole.tolist(), all_logits=True), theirs(whole).logits[0].numpy()) < 1e-4
    monkeypatch.setattr("sys.stdin.readline", lambda: "")
    flags = ["--device", device, "--dtype", "float32", "--max-new-tokens", "60"]
    assert main(["generate", "--chat", "--prompt", QUESTION, *flags]) == 0
    assert capsys.readouterr().out == tokenizer.decode(whole[0, len(prompt) :], skip_special_tokens=True) + "\n"
