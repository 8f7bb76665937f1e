"""RWKV-7 and Llama models with seeded weights, which are made on the device and are the same in every process."""

import functools
import math
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

import nkern as nk
from benchmarks import compat
from nkern.bench.problem import require_close
from nkern.bench.timer import Timer

HEAD_SIZE = 64
TOLERANCES = {"float32": 1e-4, "float16": 0.02, "bfloat16": 0.1, "int8": 0.1, "nf4": 0.6, "q8_0": 0.1, "q4_0": 0.6}
"""How far a whole model's logits may be from another run's, whose weights are dense."""

_CHECKED_TOKENS = 4
_TABLE_ROWS = 509
_BRANCH_GAIN = 0.3  # Of what a layer adds to the stream. With much more, a random model amplifies its rounding.
_BRANCH_ENDS = "output.weight", "ffn.value.weight", "o_proj.weight", "down_proj.weight"
_RANGES = {"x_": (0, 1), "w0": (-5, 1), "k_": (0.7, 1.1), "r_k": (-0.1, 0.1), "weight": (0.8, 1.2), "": (-0.2, 0.2)}


class Size(NamedTuple):
    layers: int
    width: int
    ranks: tuple[int, ...]
    """Of the adapters v, w, a and g."""
    vocabulary: int = 65536

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of every tensor in a checkpoint."""
        width, table = self.width, (self.vocabulary, self.width)
        block = {f"att.{name}.weight": (width, width) for name in ("receptance", "key", "value", "output")}
        block |= {"ffn.key.weight": (4 * width, width), "ffn.value.weight": (width, 4 * width)}
        block |= {"ffn.x_k": (1, 1, width), "att.r_k": (width // HEAD_SIZE, HEAD_SIZE)}
        vectors = [*(f"x_{letter}" for letter in "rkvwag"), "v0", "w0", "a0", "k_k", "k_a"]
        block |= {f"att.{name}": (1, 1, width) for name in vectors}
        for letter, rank in zip("vwag", self.ranks):
            block |= {f"att.{letter}1": (width, rank), f"att.{letter}2": (rank, width)}
        norms = [f"blocks.{layer}.{name}" for layer in range(self.layers) for name in ("ln1", "ln2", "att.ln_x")]
        found = {f"blocks.{layer}.{name}": shape for layer in range(self.layers) for name, shape in block.items()}
        found |= {
            f"{norm}.{end}": (width,) for norm in ("blocks.0.ln0", *norms, "ln_out") for end in ("weight", "bias")
        }
        found |= {"emb.weight": table, "head.weight": table}
        return {
            name: shape for name, shape in found.items() if not name.startswith("blocks.0.att.v") or "value" in name
        }

    def weights_read(self) -> int:
        """By a token: all but the embedding table."""
        return sum(math.prod(shape) for name, shape in self.shapes().items() if name != "emb.weight")

    def prompt(self, length: int = _CHECKED_TOKENS) -> list[int]:
        return np.random.default_rng(0).integers(self.vocabulary, size=length).tolist()

    def loaded(self, device: str, dtype: str, quantize: str | None) -> Any:
        return compat.rwkv_model(Checkpoint(self, device, dtype), device, dtype, quantize)


class LlamaSize(NamedTuple):
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool

    def settings(self) -> dict[str, Any]:
        names = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
        rest = {"vocab_size": self.vocabulary, "tie_word_embeddings": self.tied, "max_position_embeddings": 8192}
        return dict(zip(names, self)) | rest

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, keys, table = self.width, self.width // self.heads * self.kv_heads, (self.vocabulary, self.width)
        block = {f"self_attn.{name}_proj": (rows, width) for name, rows in zip("qkvo", (width, keys, keys, width))}
        block |= {f"mlp.{name}_proj": (self.hidden, width) for name in ("gate", "up")}
        block |= {"mlp.down_proj": (width, self.hidden), "input_layernorm": (width,)}
        block |= {"post_attention_layernorm": (width,)}
        found = {f"model.layers.{i}.{name}.weight": shape for i in range(self.layers) for name, shape in block.items()}
        found |= {"model.embed_tokens.weight": table, "model.norm.weight": (width,)}
        return found if self.tied else found | {"lm_head.weight": table}

    def weights_read(self) -> int:
        """By a token: all but an embedding table that is not the head too."""
        return sum(map(math.prod, self.shapes().values())) - (not self.tied) * self.vocabulary * self.width

    prompt = Size.prompt

    def loaded(self, device: str, dtype: str, quantize: str | None) -> Any:
        settings = self.settings() | {"model_type": "llama"}
        return compat.model("transformers", settings, Checkpoint(self, device, dtype), device, dtype, quantize)


SIZES = {
    "tiny": Size(2, 128, (32, 32, 32, 64), 1024),
    "0.1B": Size(12, 768, (32, 64, 64, 128)),
    "0.4B": Size(24, 1024, (32, 64, 64, 128)),
    "1.5B": Size(24, 2048, (64, 96, 96, 256)),
    "3B": Size(32, 2560, (64, 96, 96, 320)),
    "7B": Size(32, 4096, (96, 128, 128, 480)),
}
LLAMAS = {
    "tiny": LlamaSize(2, 64, 128, 4, 2, 256, True),
    "135M": LlamaSize(30, 576, 1536, 9, 3, 49152, True),  # SmolLM2.
    "1B": LlamaSize(16, 2048, 8192, 32, 8, 128256, True),  # Llama 3.2.
    "3B": LlamaSize(28, 3072, 8192, 24, 8, 128256, True),  # Llama 3.2.
    "8B": LlamaSize(32, 4096, 14336, 32, 8, 128256, False),  # Llama 3.
}


class Checkpoint(Mapping[str, Any]):
    """Makes each tensor when it is asked for."""

    def __init__(self, size: Size | LlamaSize, device: str, dtype: str) -> None:
        self.shapes, self._device, self._dtype = size.shapes(), device, dtype

    def __getitem__(self, name: str) -> Any:
        shape, rng, last = self.shapes[name], np.random.default_rng(zlib.crc32(name.encode())), name.split(".")[-1]
        if len(shape) != 2 or last == "r_k":
            bounds = next(bounds for start, bounds in _RANGES.items() if last.startswith(start))
            return nk.asarray(rng.uniform(*bounds, shape).astype(self._dtype))
        rows, columns = shape
        gain = _BRANCH_GAIN if name.endswith(_BRANCH_ENDS) else 1
        scale = gain * (2 * (columns if last == "weight" else rows)) ** -0.5
        if "embed_tokens" in name:  # A Llama has no norm after it, and its first branches would drown it.
            scale = 2**-0.5
        table = _table(columns, self._device, self._dtype)
        first, second = (nk.take(table, rng.integers(_TABLE_ROWS, size=rows)) for _ in range(2))
        return nk.blend(first, second, scale, scale, out=first)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


@functools.cache
def _table(columns: int, device: str, dtype: str) -> nk.Array:
    noise = np.random.default_rng(columns).standard_normal((_TABLE_ROWS, columns), np.float32)
    return nk.asarray(noise.astype(dtype), device=device)


class Model:
    """nkern's, through the calls that a user makes. Its two ways through the layers are checked against each other."""

    def __init__(self, size: Size | LlamaSize, device: str, dtype: str, quantize: str | None) -> None:
        self.size, self._timer = size, Timer(device)
        self._model = size.loaded(device, dtype, quantize)
        require_close(self.decoded_logits(1), self.prompt_logits(_CHECKED_TOKENS).astype(float), TOLERANCES[dtype])

    def decoded_logits(self, sequences: int) -> np.ndarray:
        """Of each sequence after `size.prompt()`, from the graph that decoding replays."""
        state = self._model.new_state(sequences)
        for token in self.size.prompt():
            found = self._model.forward([[token]] * sequences, state)
        return nk.to_numpy(found)

    def prompt_logits(self, tokens: int) -> np.ndarray:
        return nk.to_numpy(self._model.forward([self.size.prompt(tokens)]))

    def step_seconds(self, sequences: int, steps: int, temperature: float = 0) -> float:
        """The median step of `stream`, which draws each sequence's token and fetches it."""
        prompts = [[token] for token in self.size.prompt(sequences)]
        pairs = self._model.stream(prompts, steps + 3, temperature, top_p=0.9, seed=0)
        times = [time.perf_counter() for sequence, _ in pairs if sequence == 0]
        return float(np.median(np.diff(times[2:])))

    def prompt_call(self, tokens: int) -> Callable[[], object]:
        return functools.partial(self._model.forward, [self.size.prompt(tokens)])

    def prompt_seconds(self, tokens: int) -> float:
        call = self.prompt_call(tokens)
        call()
        return float(np.median([self._timer.seconds(call, 1) for _ in range(3)]))


model_of = functools.lru_cache(1)(Model)
