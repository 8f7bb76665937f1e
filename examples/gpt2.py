"""Write text with distilgpt2, on any of nkern's devices.

    python examples/gpt2.py --device webgpu --prompt "The best thing about a fused kernel is"
    python examples/gpt2.py --dtype float16 --quantize nf4 --perplexity examples/perplexity.txt

The whole model runs on nkern, and each new token is one replay of a recorded graph, through a paged cache. It needs
nkern's `examples` extra, and downloads 350 MB of weights the first time.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import nkern as nk

MODEL = "distilbert/distilgpt2"
PAGE_SIZE = 16
QUANTIZERS = {"int8": nk.quantize_int8, "nf4": nk.quantize_nf4}


class GPT2:
    """One sequence's pass through the model. `config` and `weights` are as Hugging Face stores them.

    Matrices and activations have `dtype`, while the residual stream, the attention scores and the logits stay float32.
    `quantize` applies to the blocks' matrices. The head is the embedding table, which is needed whole anyway.
    """

    def __init__(
        self,
        config: dict[str, Any],
        weights: dict[str, np.ndarray],
        device: str,
        dtype: str = "float32",
        quantize: str | None = None,
    ) -> None:
        self.layers, self.heads, self.context = config["n_layer"], config["n_head"], config["n_positions"]
        self.eps, self.head_size = config["layer_norm_epsilon"], config["n_embd"] // config["n_head"]
        self.device, self.dtype = device, dtype
        self.weights: dict[str, Any] = {}
        for stored, array in weights.items():
            name = stored.removeprefix("transformer.")
            if array.ndim == 1 or name == "wpe.weight":
                self.weights[name] = nk.asarray(array, device=device)
            elif name == "wte.weight":
                self.weights[name] = nk.asarray(array, dtype=dtype, device=device)
            elif name.startswith("h.") and array.ndim == 2:
                matrix = nk.asarray(array, device=device).T  # GPT-2 stores (inputs, outputs).
                self.weights[name] = QUANTIZERS[quantize](matrix) if quantize else nk.copy(matrix, dtype=dtype)
        pages = math.ceil(self.context / PAGE_SIZE)
        shape = 2, pages, PAGE_SIZE, self.heads, self.head_size
        self.pools = [nk.empty(shape, dtype=dtype, device=device) for _ in range(self.layers)]
        self.page_table = nk.asarray([list(range(pages))], dtype="int32", device=device)
        self.lengths = nk.zeros((self.layers, 1), dtype="int32", device=device)
        self.length = 0
        self.token = nk.zeros(1, dtype="int32", device=device)
        self.step: tuple[Any, nk.Array] | None = None

    def reset(self) -> None:
        nk.copy(np.zeros(self.lengths.shape, np.int32), out=self.lengths)
        self.length = 0

    def forward(self, tokens: list[int]) -> nk.Array:
        """Append `tokens` to the sequence, and return the logits that follow each of them."""
        start, stop = self.length, self.length + len(tokens)
        if not start < stop <= self.context:
            raise ValueError(f"got {len(tokens)} tokens, expected 1 to {self.context - start}")
        logits = self.decode(tokens[0]) if len(tokens) == 1 else self.run(tokens, range(start, stop))
        self.length = stop
        return logits

    def decode(self, token: int) -> nk.Array:
        """One graph serves every position, as that is the cache's length, which only the device reads."""
        if not 0 <= token < (vocabulary := len(self.weights["wte.weight"])):
            raise IndexError(f"got token {token}, expected 0 to {vocabulary - 1}")
        if self.step is None:
            with nk.capture(self.device) as graph:
                self.step = graph, self.run(self.token, self.lengths[0])
        graph, logits = self.step
        nk.copy(np.array([token], np.int32), out=self.token)
        graph.replay()
        return nk.copy(logits)

    def run(self, tokens: Any, positions: Any) -> nk.Array:
        embedded = nk.copy(nk.take(self.weights["wte.weight"], tokens), dtype="float32")
        stream = nk.add(embedded, nk.take(self.weights["wpe.weight"], positions))
        for layer in range(self.layers):
            x = self.attend(layer, self.norm(f"h.{layer}.ln_1", stream))
            self.linear(f"h.{layer}.attn.c_proj", x, residual=stream, out=stream)
            x = self.linear(f"h.{layer}.mlp.c_fc", self.norm(f"h.{layer}.ln_2", stream), activation="gelu_tanh")
            self.linear(f"h.{layer}.mlp.c_proj", x, residual=stream, out=stream)
        return nk.linear(self.norm("ln_f", stream), self.weights["wte.weight"], out_dtype="float32")

    def norm(self, name: str, x: nk.Array) -> nk.Array:
        weight, bias = self.weights[f"{name}.weight"], self.weights[f"{name}.bias"]
        return nk.layer_norm(x, weight, bias, self.eps, out_dtype=self.dtype)

    def linear(self, name: str, x: nk.Array, **epilogue: Any) -> nk.Array:
        return nk.linear(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], **epilogue)

    def attend(self, layer: int, x: nk.Array) -> nk.Array:
        """The heads are views throughout: only the cache is copied to."""
        projected = self.linear(f"h.{layer}.attn.c_attn", x)
        q, k, v = projected.reshape(1, len(x), 3, self.heads, self.head_size).transpose(2, 0, 1, 3, 4)
        cache = *self.pools[layer], self.page_table, self.lengths[layer]
        nk.append_kv(k, v, *cache)
        return nk.paged_attention(q, *cache).reshape(len(x), -1)


def generate(model: GPT2, prompt: list[int], count: int, temperature: float, seed: int) -> Iterator[int]:
    """The `count` tokens that follow the prompt. At temperature 0 each is the likeliest."""
    random, tokens = np.random.default_rng(seed), prompt
    for _ in range(count):
        logits = model.forward(tokens)[-1]
        if temperature == 0:
            token = nk.to_numpy(logits).argmax()
        else:
            chances = nk.to_numpy(nk.softmax(logits, scale=1 / temperature)).astype(np.float64)
            token = random.choice(len(chances), p=chances / chances.sum())
        tokens = [int(token)]
        yield tokens[0]


def perplexity(model: GPT2, tokens: list[int]) -> float:
    """Of each token but the first. A text that is longer than the context starts afresh each time that is full."""
    surprise = 0.0
    for start in range(0, len(tokens) - 1, model.context):
        model.reset()
        window = tokens[start : start + model.context + 1]
        for logits, token in zip(nk.to_numpy(model.forward(window[:-1])), window[1:]):
            shifted = logits.astype(np.float64) - logits.max()
            surprise += math.log(np.exp(shifted).sum()) - shifted[token]
    return math.exp(surprise / (len(tokens) - 1))


def download() -> tuple[dict[str, Any], dict[str, np.ndarray], Any]:
    """The model's configuration, weights and tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    config, weights, tokenizer = (
        hf_hub_download(MODEL, name) for name in ("config.json", "model.safetensors", "tokenizer.json")
    )
    return json.loads(Path(config).read_text()), load_file(weights), Tokenizer.from_file(tokenizer)


def read_text(path: str) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error}") from None


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write text with distilgpt2, on any of nkern's devices.")
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:N or webgpu (default: %(default)s)")
    parser.add_argument(
        "--dtype", choices=("float32", "float16", "bfloat16"), default="float32", help="default: %(default)s"
    )
    parser.add_argument("--quantize", choices=QUANTIZERS, help="the format of the blocks' matrices (default: dense)")
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument("--prompt", help="the text to continue")
    task.add_argument("--perplexity", type=read_text, metavar="FILE", help="measure it on this UTF-8 text instead")
    parser.add_argument("--tokens", type=int, default=40, help="the most to write (default: %(default)s)")
    parser.add_argument("--temperature", type=float, default=0.7, help="0 is greedy (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    options = parser.parse_args(argv)
    for name in ("tokens", "temperature", "seed"):
        if not getattr(options, name) >= 0:
            parser.error(f"--{name} is {getattr(options, name)}, expected 0 or more")

    try:
        nk.synchronize(options.device)  # A missing device should not wait for the download.
        config, weights, tokenizer = download()
    except nk.DeviceError as error:
        sys.exit(f"gpt2: {error}")
    except ImportError as error:
        sys.exit(f"gpt2: {error}; in nkern's source folder, run: pip install '.[examples]'")
    except OSError as error:
        sys.exit(f"gpt2: cannot download {MODEL}: {error}")

    from tokenizers.decoders import DecodeStream

    model = GPT2(config, weights, options.device, options.dtype, options.quantize)
    if options.perplexity is not None:
        tokens = tokenizer.encode(options.perplexity).ids
        if len(tokens) < 2:
            parser.error(f"the text has {len(tokens)} tokens, expected 2 or more")
        print(f"perplexity {perplexity(model, tokens):.3f} on {len(tokens)} tokens")
        return

    prompt = tokenizer.encode(options.prompt).ids or [config["bos_token_id"]]
    if len(prompt) + options.tokens > model.context:
        parser.error(
            f"{len(prompt)} tokens of prompt and {options.tokens} new ones exceed the {model.context} that fit"
        )

    # A character's bytes may be spread over several tokens, so text comes only once it is whole.
    text = DecodeStream(skip_special_tokens=True)
    print(options.prompt, end="", flush=True)
    for token in generate(model, prompt, options.tokens, options.temperature, options.seed):
        if token == config["eos_token_id"]:
            break
        print(text.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
