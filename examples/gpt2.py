"""Write text with distilgpt2, on any of nkern's devices.

    python examples/gpt2.py --device webgpu --prompt "The best thing about a fused kernel is"

nkern does the embedding, norms, biases, residuals, GELU, mask and softmax; the matrix products are NumPy's.
It needs nkern's `examples` extra, and downloads 350 MB of weights the first time.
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


def matmul(a: nk.Array, b: nk.Array | np.ndarray) -> nk.Array:
    """`a @ b`, worked out on the host and returned on `a`'s device."""
    return nk.asarray(nk.to_numpy(a) @ nk.to_numpy(b), device=a.device)


class GPT2:
    """One sequence's pass through the model. `config` and `weights` are as Hugging Face stores them."""

    def __init__(self, config: dict[str, Any], weights: dict[str, np.ndarray], device: str) -> None:
        self.layers, self.heads, self.context = config["n_layer"], config["n_head"], config["n_positions"]
        self.eps, self.head_size = config["layer_norm_epsilon"], config["n_embd"] // config["n_head"]
        self.on_host = {name.removeprefix("transformer."): array for name, array in weights.items()}
        self.on_device = {
            name: nk.asarray(array, device=device)
            for name, array in self.on_host.items()
            if array.ndim == 1 or name in ("wte.weight", "wpe.weight")
        }
        future = np.triu(np.full((self.context, self.context), -np.inf, np.float32), 1)
        self.mask = nk.asarray(future, device=device)
        self.keys_and_values = nk.empty((self.layers, 2, self.heads, self.context, self.head_size), device=device)
        self.length = 0

    def forward(self, tokens: list[int]) -> nk.Array:
        """Append `tokens` to the sequence, and return the logits that follow each of them."""
        start, stop = self.length, self.length + len(tokens)
        if not start < stop <= self.context:
            raise ValueError(f"got {len(tokens)} tokens, expected 1 to {self.context - start}")
        # Each norm adds the last sublayer's result to the residual stream on its way in.
        x, residual = nk.take(self.on_device["wte.weight"], tokens), self.on_device["wpe.weight"][start:stop]
        for layer in range(self.layers):
            x, residual = self.add_and_norm(f"h.{layer}.ln_1", x, residual)
            x = self.attend(layer, x, start, stop)
            x, residual = self.add_and_norm(f"h.{layer}.ln_2", x, residual)
            x = nk.gelu(self.linear(f"h.{layer}.mlp.c_fc", x), approximate="tanh")
            x = self.linear(f"h.{layer}.mlp.c_proj", x)
        x, _ = self.add_and_norm("ln_f", x, residual)
        self.length = stop
        return matmul(x, self.on_host["wte.weight"].T)

    def add_and_norm(self, name: str, x: nk.Array, residual: nk.Array) -> tuple[nk.Array, nk.Array]:
        weight, bias = self.on_device[f"{name}.weight"], self.on_device[f"{name}.bias"]
        return nk.fused_add_layer_norm(x, residual, weight, bias, self.eps)

    def linear(self, name: str, x: nk.Array) -> nk.Array:
        return nk.add(matmul(x, self.on_host[f"{name}.weight"]), self.on_device[f"{name}.bias"])

    def attend(self, layer: int, x: nk.Array, start: int, stop: int) -> nk.Array:
        projected = self.linear(f"h.{layer}.attn.c_attn", x)
        qkv = projected.reshape(len(x), 3, self.heads, self.head_size).transpose(1, 2, 0, 3)
        nk.copy(qkv[1:], out=self.keys_and_values[layer, :, :, start:stop])
        keys, values = self.keys_and_values[layer, :, :, :stop]
        scores = matmul(qkv[0], keys.transpose(0, 2, 1))
        attention = nk.softmax(scores, scale=1 / math.sqrt(self.head_size), mask=self.mask[start:stop, :stop])
        mixed = matmul(attention, values).transpose(1, 0, 2).reshape(len(x), -1)
        return self.linear(f"h.{layer}.attn.c_proj", mixed)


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


def download() -> tuple[dict[str, Any], dict[str, np.ndarray], Any]:
    """The model's configuration, weights and tokenizer."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    config, weights, tokenizer = (
        hf_hub_download(MODEL, name) for name in ("config.json", "model.safetensors", "tokenizer.json")
    )
    return json.loads(Path(config).read_text()), load_file(weights), Tokenizer.from_file(tokenizer)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Write text with distilgpt2, on any of nkern's devices.")
    parser.add_argument("--device", default="cpu", help="cpu, cuda, cuda:N or webgpu (default: %(default)s)")
    parser.add_argument("--prompt", required=True, help="the text to continue")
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

    model = GPT2(config, weights, options.device)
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
