"""Seeded random RWKV checkpoints in which every tensor matters. They share one geometry, and so their kernels."""

import functools

import numpy as np
import pytest
from safetensors.numpy import save_file

from nkern.models.files.tensors import Given, Source
from nkern.models.rwkv.model import built
from tests.support.models import VOCABULARY

VERSIONS = ("4", "5.0", "5.1", "5.2", "6", "7")
"""5.0 has one decay a head and no gate, 5.1 adds the gate, and 5.2 has a decay for each channel."""

LAYERS, HEADS, HEAD_SIZE, HIDDEN, RANK = 3, 4, 16, 256, 32
WIDTH = HEADS * HEAD_SIZE


@functools.cache
def checkpoint(version):
    """Float32 arrays by name. They are shared, so change only a copy."""
    rng, found = np.random.default_rng(VERSIONS.index(version)), {}
    vector, by_head = (1, 1, WIDTH), (HEADS, HEAD_SIZE)

    def normal(name, shape, std, mean=0):
        found[name] = rng.normal(mean, std, shape).astype(np.float32)

    def uniform(name, shape, low=0, high=1):
        found[name] = rng.uniform(low, high, shape).astype(np.float32)

    def linear(name, rows=WIDTH, columns=WIDTH):
        normal(f"{name}.weight", (rows, columns), columns**-0.5)

    def norm(name):
        normal(f"{name}.weight", WIDTH, 0.2, 1)
        normal(f"{name}.bias", WIDTH, 0.2)

    def adapter(stem, rank):
        normal(f"{stem}1", (WIDTH, rank), WIDTH**-0.5)
        normal(f"{stem}2", (rank, WIDTH), rank**-0.5)

    linear("emb", VOCABULARY)
    linear("head", VOCABULARY)
    norm("blocks.0.ln0")
    norm("ln_out")
    mix, gated = {"6": "time_maa_", "7": "x_"}.get(version, "time_mix_"), version in ("5.1", "5.2", "6")
    for layer in range(LAYERS):
        att, ffn = f"blocks.{layer}.att.", f"blocks.{layer}.ffn."
        norm(f"blocks.{layer}.ln1")
        norm(f"blocks.{layer}.ln2")
        for name in ["receptance", "key", "value", "output"] + ["gate"] * gated:
            linear(att + name)
        for letter in {"6": "xwkvrg", "7": "rwkvag"}.get(version, "kvr" + "g" * gated):
            uniform(att + mix + letter, vector)
        linear(ffn + "key", HIDDEN)
        linear(ffn + "value", WIDTH, HIDDEN)
        uniform(f"{ffn}{mix}k", vector)
        if version != "4":
            norm(att + "ln_x")
        if version == "7":
            for stem, rank in {"w": 12, "a": 16, "v": 8, "g": RANK}.items():
                adapter(att + stem, rank)
            for name in ("w0", "a0", "v0", "k_k", "k_a"):
                normal(att + name, vector, 1)
            normal(att + "r_k", by_head, 0.3)
            continue
        linear(ffn + "receptance")
        uniform(f"{ffn}{mix}r", vector)
        shape = {"4": WIDTH, "5.0": HEADS, "5.1": HEADS}.get(version, by_head)
        uniform(att + "time_decay", vector if version == "6" else shape, -5, 1)
        normal(att + ("time_first" if version in ("4", "5.0") else "time_faaaa"), shape, 0.5)
        if version == "6":
            adapter(att + "time_decay_w", RANK)
            normal(att + "time_maa_w1", (WIDTH, 5 * RANK), WIDTH**-0.5)
            normal(att + "time_maa_w2", (5, RANK, WIDTH), 0.05)
    return found


def tuned(version):
    """The checkpoint, with a trained state for each layer to start from."""
    states = np.random.default_rng(9).normal(size=(LAYERS, HEADS, HEAD_SIZE, HEAD_SIZE)).astype(np.float32)
    return checkpoint(version) | {f"blocks.{layer}.att.time_state": state for layer, state in enumerate(states)}


def saved(tensors, path):
    """As a .safetensors or a .pth file, by `path`."""
    if path.suffix != ".pth":
        save_file(tensors, path)
        return path
    torch = pytest.importorskip("torch")
    dtypes = {name: getattr(torch, x.dtype.name) for name, x in tensors.items()}
    torch.save({name: torch.tensor(x.astype(np.float32)).to(dtypes[name]) for name, x in tensors.items()}, path)
    return path


def from_tensors(tensors, device, dtype=None, quantize=None, **settings):
    return built(Source("the checkpoint", "rwkv", settings, lambda: Given(tensors)), device, dtype, quantize)


@functools.cache
def model_of(version, device, dtype=None, quantize=None):
    return from_tensors(checkpoint(version), device, dtype, quantize)
