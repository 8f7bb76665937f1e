"""A GGUF file's own vocabulary, as a tokenizer of the `tokenizers` package."""

from collections.abc import Mapping
from typing import Any

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

_TAIL = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*" + _TAIL
_CASED = r"LEADUPPER*LOWER+|LEADUPPER+LOWER*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _TAIL
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_TEKKEN = (
    _CASED.replace("LEAD", r"[^\r\n\p{L}\p{N}]?")
    .replace("UPPER", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]")
    .replace("LOWER", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]")
)
_LLAMA3 = "llama-bpe", "llama3", "llama-v3"
_SPLITS = {
    **dict.fromkeys(_LLAMA3, (_WORDS.replace("DIGITS", r"\p{N}{1,3}"),)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_WORDS.replace("DIGITS", r"\p{N}"),)),
    "tekken": (_TEKKEN,),
    "smollm": (r"\p{N}", _GPT2),
    "gpt-2": (_GPT2,),
}
"""How text is cut before pairs are merged, by `tokenizer.ggml.pre`."""
_WHOLE_WORDS = *_LLAMA3, "tekken"
"""These take a word that is in the vocabulary as it is, and by default begin a text with a start token."""

_ENDS = "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"
"""A file names one or two of its tokens that end a reply, and a model may write the others."""


def tokenizer_of(metadata: Mapping[str, Any], tokenizers: Any) -> Any:
    """`metadata` is what lies under "tokenizer.", and `tokenizers` is the package."""
    pieces, kind, split = metadata["ggml.tokens"], metadata.get("ggml.model"), metadata.get("ggml.pre")
    vocabulary = {piece: token for token, piece in reversed(list(enumerate(pieces)))}
    if kind == "gpt2":
        tokenizer = _of_bytes(vocabulary, metadata["ggml.merges"], split, tokenizers)
    elif kind == "llama":
        has_prefix = metadata.get("ggml.add_space_prefix", True)
        tokenizer = _of_sentencepiece(vocabulary, metadata["ggml.scores"], has_prefix, tokenizers)
    else:
        raise ValueError(f"tokenizer.ggml.model is {kind!r}, expected 'gpt2' or 'llama'")
    tokenizer.add_tokens([
        tokenizers.AddedToken(piece, special=role != _USER_DEFINED, normalized=False)
        for piece, role in zip(pieces, metadata.get("ggml.token_type", ()))
        if role in (_UNKNOWN, _CONTROL, _USER_DEFINED)
    ])  # fmt: skip
    if metadata.get("ggml.add_bos_token", kind == "llama" or split in _WHOLE_WORDS):
        start = [("start", metadata["ggml.bos_token_id"])]
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("start $A", special_tokens=start)
    return tokenizer


def stop_tokens(metadata: Mapping[str, Any]) -> list[int]:
    named = [metadata[key] for role in ("eos", "eot", "eom") if (key := f"ggml.{role}_token_id") in metadata]
    roles = enumerate(zip(metadata["ggml.tokens"], metadata.get("ggml.token_type", ())))
    return named + [token for token, (piece, role) in roles if role in (_CONTROL, _USER_DEFINED) and piece in _ENDS]


def special_tokens(metadata: Mapping[str, Any]) -> dict[str, str]:
    keys = {f"{role}_token": f"ggml.{role}_token_id" for role in ("bos", "eos")}
    return {name: metadata["ggml.tokens"][metadata[key]] for name, key in keys.items() if key in metadata}


def _of_bytes(vocabulary: dict[str, int], merges: list[str], split: Any, tokenizers: Any) -> Any:
    if split not in _SPLITS:
        raise ValueError(f"tokenizer.ggml.pre is {split!r}, expected one of {', '.join(_SPLITS)}")
    pairs, cutters = [tuple(merge.split(" ")) for merge in merges], tokenizers.pre_tokenizers
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, ignore_merges=split in _WHOLE_WORDS))
    cuts = [cutters.Split(tokenizers.Regex(pattern), "isolated") for pattern in _SPLITS[split]]
    tokenizer.pre_tokenizer = cutters.Sequence([*cuts, cutters.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def _of_sentencepiece(vocabulary: dict[str, int], scores: list[float], has_prefix: bool, tokenizers: Any) -> Any:
    """SentencePiece merges whichever neighbours make the piece with the best score."""
    ranked = sorted(vocabulary, key=lambda piece: -scores[vocabulary[piece]])
    cuts = ((piece[:at], piece[at:]) for piece in ranked for at in range(len(piece) - 1, 0, -1))
    pairs = [pair for pair in cuts if pair[0] in vocabulary and pair[1] in vocabulary]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, byte_fallback=True))
    normalizers, decoders = tokenizers.normalizers, tokenizers.decoders
    prefix, strip = [normalizers.Prepend(_SPACE)] * has_prefix, [decoders.Strip(" ", 1)] * has_prefix
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
    steps = decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, *strip])
    return tokenizer
