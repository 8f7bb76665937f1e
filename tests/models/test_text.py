"""Tokenizers, chat templates, and `nkern generate` with them."""

import io
import json
import re
import sys

import pytest

from nkern import models
from nkern.cli import generate, main
from nkern.core import cache
from nkern.models.memory import Transaction
from nkern.models.text.conversation import Writing
from tests.support.gguf_models import contents, gguf_of
from tests.support.transformers_models import byte_tokenizer, folder_of, model_of

TEXT = "naïve 日本語 🙂 of the theme, and a little more"
START, TURN, END = 253, 254, 255
TEMPLATE = """{{ bos_token }}
{%- for message in messages %}
    {% if message.role == "tool" %}{{ raise_exception("no tools") }}{% endif %}
<turn>{{ message.role }}: {% generation %}{{ message.content }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<turn>assistant: {% endif %}"""
MESSAGES = [{"role": "system", "content": "Be <brief>."}, {"role": "user", "content": TEXT}]


@pytest.fixture
def folder(tmp_path):
    tokenizer = byte_tokenizer("<s>", "<turn>", "</s>")
    processors = pytest.importorskip("tokenizers").processors
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    files = {"tokenizer_config": settings, "generation_config": {"eos_token_id": [END, TURN]}}
    return folder_of(tmp_path / "model", tokenizer=json.loads(tokenizer.to_str()), **files)


def vocabulary_of(tmp_path, **keys):
    tensors, metadata = contents()
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return models.load_tokenizer(gguf_of(tmp_path / "model.gguf", tensors, metadata))


def test_a_folders_tokenizer_agrees_with_transformers_and_is_saved_with_the_model(folder, tmp_path):
    theirs = pytest.importorskip("transformers").PreTrainedTokenizerFast.from_pretrained(folder)
    models.load(folder).save(tmp_path / "saved")
    for ours in map(models.load_tokenizer, (folder, tmp_path / "saved")):
        assert ours.encode(TEXT) == theirs.encode(TEXT) == [START, *ours.encode(TEXT, start=False)]
        assert ours.decode(ours.encode(TEXT)) == f"<s>{TEXT}"
        assert ours.encode_chat(MESSAGES) == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids
        assert ours.stop_tokens == [END, TURN]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "SecurityError"),
        ("{{ raise_exception.__globals__['re'] }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "TemplateSyntaxError"),
    ],
)
def test_a_template_runs_in_a_sandbox(folder, template, message):
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    with pytest.raises(ValueError, match=f"the chat template of .* failed with .*{message}"):
        models.load_tokenizer(folder).render(MESSAGES)


@pytest.mark.parametrize(("flags", "start"), [({}, []), ({"add_bos_token": True}, [6]), ({"pre": "llama-bpe"}, [6])])
def test_a_gguf_vocabulary_of_bytes(tmp_path, flags, start):
    pieces, roles = ["a", "b", "Ġ", "ab", "Ġab", "1", "<s>", "<|im_end|>", "<tool>"], [1] * 6 + [3, 3, 4]
    keys = {"model": "gpt2", "pre": "qwen2", "tokens": pieces, "token_type": roles, "merges": ["a b", "Ġ ab"]}
    tokenizer = vocabulary_of(tmp_path, **keys | flags, bos_token_id=6, eos_token_id=6)
    assert tokenizer.encode(text := "ab ab1<|im_end|>b<tool>") == [*start, 3, 4, 5, 7, 1, 8]
    assert tokenizer.decode(tokenizer.encode(text, start=False)) == text
    assert tokenizer.stop_tokens == [6, 7]
    with pytest.raises(ValueError, match=r"tokenizer\.ggml\.pre is 'falcon'"):
        vocabulary_of(tmp_path, **keys | {"pre": "falcon"})


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [({}, [1, 4, 5, 9, 2, 3, 10]), ({"add_bos_token": False, "add_space_prefix": False}, [5, 9, 2, 3, 10])],
)
def test_a_gguf_vocabulary_of_sentencepiece(tmp_path, flags, tokens):
    pieces = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "<end_of_turn>"]
    keys = {"tokens": pieces, "token_type": [2, 3, 6, 6] + [1] * 6 + [3], "scores": [0.0] * 8 + [-2.0, -1.0, 0.0]}
    tokenizer = vocabulary_of(tmp_path, model="llama", bos_token_id=1, **keys | flags)
    assert tokenizer.encode("abcé<end_of_turn>") == tokens
    assert list(filter(None, tokenizer.stream([4, 5, 2, 3], prompt=[6]))) == [" ", "a", "é"]
    assert "".join(tokenizer.stream([2, 3, 5], prompt=[3, 2, 3])) == "éa"
    assert tokenizer.decode([5, 2, 3, 2, 3, 2]) == "aéé\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize(
    ("stops", "pieces"),
    [(["cd"], ["a", "b"]), (["bx", "dex"], ["a", "bc", "de"]), (["e", "bcde"], ["a"]), (["a"], [])],
    ids=str,
)
def test_stop_strings_hold_back_only_what_may_begin_one(folder, stops, pieces):
    tokenizer = models.load_tokenizer(folder)

    class Fixed:
        def stream(self, *_, **__):
            return enumerate(tokenizer.encode("abcde", start=False))

    assert list(filter(None, Writing(Fixed(), tokenizer, [1], stops, stop_tokens=[]))) == pieces


def test_the_command_streams_to_a_stop_and_ends_with_its_speed(folder, capsys):
    tokenizer = models.load_tokenizer(folder)
    options = {"temperature": 2, "top_k": 30, "min_p": 0.01, "frequency_penalty": 0.5, "seed": 1, "max_new_tokens": 40}
    text = tokenizer.decode(model_of("llama").generate([tokenizer.encode(TEXT)], **options)[0])
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", str(value))]
    command = ["generate", str(folder), "--device", "cpu", "--prompt", TEXT, *flags, "--stop-tokens"]
    assert main(command) == 0
    output, errors = capsys.readouterr()
    assert output == f"{TEXT}{text}\n" and re.fullmatch(r"40 tokens at [\d.]+ tokens a second on cpu\n", errors)
    stop = re.findall("[a-zA-Z]", text)[-1]
    assert main([*command, "--stop", "never written", "--stop", stop]) == 0
    assert capsys.readouterr().out == f"{TEXT}{text.partition(stop)[0]}\n"


@pytest.mark.parametrize("ending", ["length", "stop token"])
def test_a_chat_reads_each_token_once(folder, capsys, monkeypatch, ending):
    tokenizer, model = models.load_tokenizer(folder), model_of("llama")
    whole, replies, options = tokenizer.encode_chat(MESSAGES), [], {"frequency_penalty": 9}
    stops = model.generate([whole], 6, **options)[0][-1:] if ending == "stop token" else []
    lengths = [len(whole)]
    for _ in range(2):
        (tokens,) = model.generate([whole], 8, stop_tokens=stops, **options)
        replies.append([token for token in tokens if token not in stops])
        turn = tokenizer.encode("</s>\n<turn>user: And then?</s>\n<turn>assistant: ", start=False)
        whole, lengths = whole + replies[-1] + turn, [*lengths, len(turn) + (not stops)]

    read, seen = Transaction.read, []
    monkeypatch.setattr(Transaction, "read", lambda self, prompts: seen.append(len(prompts[0])) or read(self, prompts))
    monkeypatch.setattr(sys, "stdin", io.StringIO("\nAnd then?\r\n"))
    flags = ["--max-new-tokens", "8", "--frequency-penalty", "9", "--stop-tokens", *map(str, stops)]
    assert main(["generate", str(folder), "--chat", "--system", "Be <brief>.", "--prompt", TEXT, *flags]) == 0
    assert capsys.readouterr().out == "".join(f"{tokenizer.decode(reply)}\n" for reply in replies)
    assert seen == lengths[:2]


def test_a_terminal_shows_loading_and_compiling(folder, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "stderr", terminal := type("Terminal", (io.StringIO,), {"isatty": lambda _: True})())
    read = Transaction.read
    monkeypatch.setattr(Transaction, "read", lambda *given: cache.save(tmp_path / "kernel", b"") or read(*given))
    assert main(["generate", str(folder), "--device", "cpu", "--prompt", TEXT, "--max-new-tokens", "2"]) == 0
    assert re.search(r"Loading: .*Compiling kernels.*: 1 done.*\r\x1b\[K2 tokens at", terminal.getvalue(), re.DOTALL)


@pytest.mark.parametrize(
    ("found", "chosen"),
    [({"cuda": False, "webgpu": False}, "cuda"), ({"webgpu": False}, "webgpu"), ({"webgpu": True}, "cpu"), ({}, "cpu")],
)
def test_the_fastest_device_is_a_real_gpu(monkeypatch, found, chosen):
    def resolve(name):
        if name not in found:
            raise generate.nk.DeviceError(name)
        return type("Device", (), {"name": name, "is_software": found[name]})

    monkeypatch.setattr(generate.registry, "resolve", resolve)
    assert generate._fastest_device() == chosen


def test_failures_are_one_line_that_names_the_cause(folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    bare = str(folder_of(tmp_path / "bare"))
    for arguments, cause in [
        ([], "from HuggingFaceTB/SmolLM2-135M-Instruct needs a package"),
        ([bare, "--prompt", "a"], "has no tokenizer.json and no vocabulary of its own, so it needs --tokenizer"),
        ([bare, "--tokenizer", "bytes"], "has no chat template"),
        ([bare, "--tokenizer", str(folder), "--prompt", "a" * 700], "has 701 tokens, expected at most the 700"),
        (["--stop", "", str(folder)], "--stop is empty"),
        ([str(folder), "--top-k", "0"], "--top-k is 0"),
        ([str(folder), "--group-norm-eps", "1"], "--group-norm-eps is for RWKV"),
    ]:
        assert main(["generate", "--device", "cpu", *arguments]) == 1
        output, errors = capsys.readouterr()
        assert (output, errors.count("\n")) == ("", 1)
        assert cause in errors
