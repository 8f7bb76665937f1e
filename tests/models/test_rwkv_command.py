"""`nkern generate`, and its vocabularies."""

import json
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from nkern.cli import main
from nkern.models.text import vocabularies
from tests.support.rwkv_checkpoints import checkpoint, model_of, saved
from tests.support.transformers_models import byte_tokenizer

TEXT = "naïve 日本語 🙂 the theme"
WORDS = [" the", " them", "日", "' \\", "\u2028"]


PIECES = dict(enumerate([bytes([byte]) if byte > 127 else chr(byte) for byte in range(256)] + WORDS, 1))


def world_lines():
    sizes = [len(piece if isinstance(piece, bytes) else piece.encode()) for piece in PIECES.values()]
    return [f"{token} {piece!r} {size}" for (token, piece), size in zip(PIECES.items(), sizes)]


def json_lines():
    """As web-rwkv has it, with a list of bytes for what is not UTF-8."""
    return json.dumps(PIECES, default=list, indent=4).split("\n")


@pytest.fixture
def model(tmp_path):
    return str(saved(checkpoint("7"), tmp_path / "model.safetensors"))


@pytest.fixture
def described(tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.save(str(path := tmp_path / "tokenizer.json"))
    return path, tokenizer


def assert_streams_whole_characters(vocabulary):
    tokens = vocabulary.encode(TEXT)
    rest = iter(tokens)
    pieces = vocabulary.decode(vocabulary.encode("é"), rest)
    assert next(pieces) == "n"
    assert rest.__length_hint__() == len(tokens) - 1
    assert "".join(pieces) == TEXT[1:]
    assert "".join(vocabulary.decode([], vocabulary.encode("a🙂")[:-1])) == "a\N{REPLACEMENT CHARACTER}"


@pytest.mark.parametrize(("ending", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")])
@pytest.mark.parametrize("lines", [world_lines, json_lines])
def test_a_world_vocabulary_takes_the_longest_pieces(tmp_path, lines, ending, encoding):
    (path := tmp_path / "vocabulary.txt").write_bytes(ending.join([*lines(), "", ""]).encode(encoding))
    vocabulary = vocabularies.read(path)
    assert vocabulary.encode("日 the theme' \\\u2028") == [259, 257, 258, ord("e") + 1, 260, 261]
    assert vocabulary.end == 0
    assert_streams_whole_characters(vocabulary)


def test_the_published_world_vocabulary_agrees_with_the_package():
    package = pytest.importorskip("rwkv.rwkv_tokenizer")
    path = Path(package.__file__).with_name("rwkv_vocab_v20230424.txt")
    text = TEXT + Path(__file__).read_text("utf-8")
    assert vocabularies.read(path).encode(text) == package.TRIE_TOKENIZER(path).encode(text)


@pytest.mark.parametrize("line", ["300 'a' + str(1) + 'b' 3", "300 'ab' 3", "300 'ab", "300 'a', 'b' 2", "1 'z' 1"])
def test_a_bad_line_is_named_and_not_evaluated(tmp_path, line):
    (path := tmp_path / "vocabulary.txt").write_text("\n".join([*world_lines()[:2], line]), "utf-8")
    with pytest.raises(ValueError, match=r"vocabulary\.txt, line 3,"):
        vocabularies.read(path)


@pytest.mark.parametrize("entry", ['"a": 2', '"2": 2', '"2": [256]', '"2": ["a"]', '"2": ""', '"1": "b"'])
def test_a_bad_entry_of_a_json_vocabulary_is_named(tmp_path, entry):
    (path := tmp_path / "vocabulary.json").write_text(f'{{"1": "a", {entry}}}', "utf-8")
    with pytest.raises(ValueError, match=r"vocabulary\.json, entry 2,"):
        vocabularies.read(path)


def test_no_token_is_left_out_of_the_text(tmp_path, described):
    (world := tmp_path / "world.txt").write_text("\n".join(world_lines()), "utf-8")
    described[1].add_special_tokens(["<|endoftext|>"])
    described[1].save(str(described[0]))
    for path in (world, described[0]):
        vocabulary = vocabularies.read(path)
        assert "".join(vocabulary.decode([], [*vocabulary.encode("a"), vocabulary.end])) == "a<|endoftext|>"
        with pytest.raises(ValueError, match=f"token 300, which .*{path.name} lacks"):
            list(vocabulary.decode([], [300]))


def test_the_other_vocabularies_stream_whole_characters(described):
    assert_streams_whole_characters(vocabularies.of_bytes())
    assert_streams_whole_characters(vocabularies.read(described[0]))


def test_the_command_prints_the_models_bytes(model, capsys):
    flags = ["--device", "cpu", "--max-new-tokens", "30", "--temperature", "0.8", "--top-p", "0.9", "--seed", "3"]
    (tokens,) = model_of("7", "cpu").generate([TEXT.encode()], 30, 0.8, 0.9, 3)
    assert main(["generate", model, "--prompt", TEXT, *flags]) == 0
    output, errors = capsys.readouterr()
    assert output == f"{TEXT}{bytes(tokens).decode(errors='replace')}\n"
    assert re.fullmatch(r"30 tokens at [\d.]+ tokens a second on cpu\n", errors)
    assert main(["generate", model, "--prompt", TEXT, *flags, "--stop-tokens", str(tokens[9])]) == 0
    assert capsys.readouterr().out == f"{TEXT}{bytes(tokens[: tokens.index(tokens[9])]).decode(errors='replace')}\n"


def test_the_command_fails_when_it_cannot_go_on(model, tmp_path, capsys):
    head = checkpoint("7")["head.weight"].copy()
    head[200, 3] = np.nan
    (few := tmp_path / "few.json").write_text('{"1": "a"}', "utf-8")
    for arguments, cause in [
        ([str(saved(checkpoint("7") | {"head.weight": head}, tmp_path / "nan.safetensors"))], "a weight in the"),
        ([model, "--tokenizer", str(few)], "few.json lacks"),
    ]:
        assert main(["generate", "--prompt", "aa", *arguments]) == 1
        output, errors = capsys.readouterr()
        assert output in ("", "aa\n") and errors.count("\n") == 1
        assert cause in errors


@pytest.mark.parametrize("names", [["owner/name/model.st"], ["owner/name:model.st"], ["owner/name", "model.st"]])
def test_files_come_from_the_hub(model, described, names, capsys, monkeypatch):
    files = {("owner/name", "model.st"): model, ("owner/other", "a/tokenizer.json"): described[0]}
    monkeypatch.setitem(sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=lambda *key: files[key]))
    flags = ["--tokenizer", "owner/other/a/tokenizer.json", "--device", "cpu", "--max-new-tokens", "20"]
    assert main(["generate", *names, "--prompt", TEXT, *flags]) == 0
    (tokens,) = model_of("7", "cpu").generate([described[1].encode(TEXT).ids], 20)
    assert capsys.readouterr().out == f"{TEXT}{described[1].decode(tokens)}\n"


def test_failures_are_one_line_that_names_the_cause(model, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    tensors = checkpoint("4")
    wider = tensors | {name: tensors[name].repeat(2, 0) for name in ("emb.weight", "head.weight")}
    (world := tmp_path / "world.txt").write_text("\n".join(world_lines()), "utf-8")
    (binary := tmp_path / "tokenizer.model").write_bytes(b"\n\x0e\xff")
    for arguments, cause in [
        ([str(tmp_path / "absent.pth")], "absent.pth does not exist"),
        (["owner/name/model.pth"], "pip install huggingface_hub"),
        ([str(saved(wider, tmp_path / "wider.safetensors"))], "has 512 tokens, so it needs --tokenizer"),
        ([model, "--tokenizer", model], "has no tokenizer.json and no vocabulary of its own"),
        ([model, "--tokenizer", str(binary)], "expected a tokenizer.json or a World vocabulary"),
        ([model, "--tokenizer", str(world)], "holds token 257"),
        ([model, "--top-p", "2"], "--top-p is 2.0"),
        ([model, "--device", "tpu"], "device is 'tpu'"),
        ([model, "--prompt", ""], "--prompt is empty"),
    ]:
        assert main(["generate", "--prompt", "of the", *arguments]) == 1
        output, errors = capsys.readouterr()
        assert (output, errors.count("\n")) == ("", 1)
        assert cause in errors
