"""`load`, and the `Model` that it returns."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from tqdm import tqdm

import nkern as nk
from nkern.core import hooks, registry
from nkern.core.dtypes import FLOAT32, DType, DTypeLike, as_dtype, listed
from nkern.errors import DTypeError, ShapeError, kind_of
from nkern.ops.checks import compatible_dtypes
from nkern.rwkv import checks, web_rwkv
from nkern.rwkv.config import config_of
from nkern.rwkv.files import Checkpoint
from nkern.rwkv.generation import Pairs, Sampler, rounds
from nkern.rwkv.memory import Transaction
from nkern.rwkv.network import Network
from nkern.rwkv.state import State
from nkern.rwkv.weights import QUANTIZERS, Weights

Prompts = Iterable[Iterable[int]]
Slots = Iterable[int] | None


class Model:
    """An RWKV language model on one device. `load` makes one.

    Prompt number i goes on from `slots[i]` of `state`, by default slot i, and leaves its own state there. Other slots
    are untouched. With no `state`, every prompt starts afresh.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self.version: int = network.config.version
        self.vocab_size: int = network.config.vocabulary
        self.device: str = network.device
        self.dtype: DType = network.dtype

    def __repr__(self) -> str:
        config = self._network.config
        sizes = f"{config.layers} layers of {config.width}, {self.vocab_size} tokens"
        return f"Model(RWKV-{self.version}, {sizes}, {self.dtype} on {self.device})"

    def new_state(self, slots: int = 1) -> State:
        """Room for this many sequences, each at its start."""
        with _unrecorded():
            return State(self._network, checks.count("new_state: slots", slots))

    def forward(
        self, prompts: Prompts, state: State | None = None, slots: Slots = None, all_logits: bool = False
    ) -> nk.Array:
        """Feed prompts of any lengths, and return float32 logits on the model's device.

        They are (sequences, vocab), after each prompt's last token; or with `all_logits`, (tokens, vocab).
        """
        checks.not_recording("forward")
        fed, state, slots = self._batch("forward", prompts, state, slots, all_logits)
        return state._memory.forward("forward", fed, slots, all_logits)

    def generate(
        self, prompts: Prompts, max_new_tokens: int = 40, temperature: float = 0.0, top_p: float = 1.0,
        seed: int | None = None, stop_tokens: Iterable[int] = (), state: State | None = None, slots: Slots = None,
    ) -> list[list[int]]:  # fmt: skip
        """The new tokens of each prompt, drawn as by `nkern.sample`. A stop token ends its list, and is part of it.

        A slot is left having read all but the last of its new tokens, so that token is the prompt to go on with.
        After an exception, such as `FloatingPointError` for logits that are not finite, the slots are as they were.
        """
        options = max_new_tokens, temperature, top_p, seed, stop_tokens
        count, transaction, drawn = self._start("generate", prompts, state, slots, *options)
        found: list[list[int]] = [[] for _ in range(count)]
        for sequence, token in itertools.chain.from_iterable(drawn):
            found[sequence].append(token)
        transaction.commit()
        return found

    def stream(
        self, prompts: Prompts, max_new_tokens: int = 40, temperature: float = 0.0, top_p: float = 1.0,
        seed: int | None = None, stop_tokens: Iterable[int] = (), state: State | None = None, slots: Slots = None,
    ) -> Iterator[tuple[int, int]]:  # fmt: skip
        """`generate`, as pairs of a prompt's number and its next token, as soon as each is drawn.

        At every moment, and however the stream ends, a slot has read all but the last token returned for it; before
        the first, it is as it was. Once a sequence's last token has come, its slot is free for other calls.
        """
        options = max_new_tokens, temperature, top_p, seed, stop_tokens
        _, transaction, drawn = self._start("stream", prompts, state, slots, *options)
        return transaction.committing(drawn)

    def _start(
        self, op: str, prompts: Prompts, state: State | None, slots: Slots,
        max_new_tokens: int, temperature: float, top_p: float, seed: int | None, stop_tokens: Iterable[int],
    ) -> tuple[int, Transaction, Iterator[Pairs]]:  # fmt: skip
        checks.not_recording(op)
        steps = checks.count(f"{op}: max_new_tokens", max_new_tokens)
        temperature, top_p = checks.number(f"{op}: temperature", temperature), checks.number(f"{op}: top_p", top_p, 1)
        stops = set(checks.tokens(f"{op}: stop_tokens", stop_tokens, self.vocab_size).tolist())
        seed = None if seed is None else checks.count(f"{op}: seed", seed)
        fed, used, slots = self._batch(op, prompts, state, slots, may_be_empty=False)
        transaction = Transaction(op, used._memory, slots, private=state is None)
        sampler = Sampler(op, len(fed), temperature, top_p, seed, self.device, self.dtype)
        return len(fed), transaction, rounds(transaction, sampler, fed, steps, stops)

    def _batch(
        self, op: str, prompts: Prompts, state: State | None, slots: Slots, may_be_empty: bool
    ) -> tuple[list[np.ndarray], State, list[int]]:
        fed = checks.prompts(f"{op}: prompts", prompts, self.vocab_size, may_be_empty)
        state = self.new_state(len(fed)) if state is None else state
        if not isinstance(state, State):
            raise TypeError(f"{op}: state is {kind_of(state)}, expected a State from new_state")
        if state._network is not self._network:
            raise ValueError(f"{op}: state is another model's, expected one from this model's new_state")
        if slots is None and len(fed) > len(state):
            raise ShapeError(f"{op}: prompts has {len(fed)} entries, expected at most the state's {len(state)} slots")
        chosen = checks.slots(f"{op}: slots", range(len(fed)) if slots is None else slots, len(state))
        if len(chosen) != len(fed):
            raise ShapeError(f"{op}: slots has {len(chosen)} entries, expected {len(fed)} like prompts")
        if len(set(chosen)) < len(chosen):
            raise ValueError(
                f"{op}: slots holds {max(chosen, key=chosen.count)} more than once, expected distinct slots"
            )
        return fed, state, chosen


def load(
    path: str | os.PathLike[str],
    *,
    device: str = "cpu",
    dtype: DTypeLike = None,
    quantize: str | None = None,
    group_norm_eps: float = 64e-5,
) -> Model:
    """An RWKV 4, 5, 6 or 7 model, from BlinkDL's tensors in a .safetensors or .pth file, or from web-rwkv's .st.

    `dtype` is that of the matrices and their inputs: float32, float16 or bfloat16, and by default the file's.
    `quantize`, "int8" or "nf4", covers the large matrices of each layer. A .pth file needs PyTorch, and no code in it
    is run. On a terminal, a bar shows the progress.
    """
    file = Checkpoint(os.fspath(path))
    options = device, dtype, quantize, group_norm_eps
    with _unrecorded():
        if web_rwkv.is_converted(file):
            return from_tensors(web_rwkv.Restored(file), *options, f"{file.path}, with web-rwkv's conversion undone,")
        return from_tensors(file, *options, file.path)


def from_tensors(
    tensors: Mapping[str, Any],
    device: str,
    dtype: DTypeLike = None,
    quantize: str | None = None,
    group_norm_eps: float = 64e-5,
    source: str = "the checkpoint",
) -> Model:
    """`load`, for arrays on any device. A mapping that makes them on demand should have their `shapes`."""
    if quantize not in (None, *QUANTIZERS):
        raise ValueError(f"rwkv.load: quantize is {quantize!r}, expected None, 'int8' or 'nf4'")
    eps, device = checks.number("rwkv.load: group_norm_eps", group_norm_eps), registry.resolve(device).name
    shapes = getattr(tensors, "shapes", None) or {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    config = config_of(shapes, source)
    subject = "rwkv.load: dtype" if dtype is not None else f"rwkv.load: the dtype of {source}"
    dtype = as_dtype(tensors["blocks.0.att.key.weight"].dtype if dtype is None else dtype, subject)
    if dtype not in compatible_dtypes(FLOAT32):
        raise DTypeError(f"{subject} is {dtype}, expected {listed(compatible_dtypes(FLOAT32))}")
    expected = config.shapes()
    total = sum(map(math.prod, expected.values()))
    with tqdm(total=total, desc="Loading", unit=" weights", unit_scale=True, leave=False, disable=None) as bar:
        return Model(Network(Weights(tensors, config, expected, device, dtype, quantize, bar.update), eps))


def _unrecorded() -> contextlib.AbstractContextManager[None]:
    """What makes a new model or state runs at once, even inside `nkern.capture`."""
    return hooks.suspended() if hooks.recorder() else contextlib.nullcontext()
