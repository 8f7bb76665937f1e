"""Seeded inputs for the losses, and the check of a loss and its gradients on them.

Each token is one of a few, and so is each row of the weight. The reference then knows every result from those few.
"""

from functools import partial
from typing import Any

import numpy as np

import nkern as nk
from nkern import reference
from nkern.bench.problem import as_tuple, require_close, tolerance_of
from nkern.bench.timer import AnyArray, Call, Timer

_TOKENS, _CLASSES = 16, 509
_SAMPLE = slice(-3, None)
_ROUNDINGS = 4  # Of the logits, of their gradient, and of a result.


class Loss:
    """The mean over `rows` tokens. With a `depth`, the logits are those of a linear layer."""

    def __init__(self, timer: Timer, rows: int, classes: int, dtype: str, depth: int = 0) -> None:
        self.timer, self.op = timer, "linear_cross_entropy" if depth else "cross_entropy"
        self._tolerance = tolerance_of(dtype) * (_ROUNDINGS if depth else 1)
        random = np.random.default_rng(0)
        tokens, labels = random.integers(_TOKENS, size=rows), random.integers(classes, size=_TOKENS)
        x = (2 * random.standard_normal((_TOKENS, depth or classes))).astype(dtype)
        self.arrays, logits = [timer.gather(x, tokens)], x
        if depth:
            weight = (random.standard_normal((_CLASSES, depth)) / depth**0.5).astype(dtype)
            picks = random.integers(_CLASSES, size=classes)
            self.arrays.append(timer.gather(weight, picks))
            logits = reference.linear(x, weight)[:, picks]
        self.target, self.grad = timer.put(labels[tokens]), timer.put(np.ones((), np.float32))

        shares = np.bincount(tokens, minlength=_TOKENS) / rows
        self._loss = shares @ reference.cross_entropy(logits, labels, reduction="none")
        slopes = reference.cross_entropy_bwd(np.ones(()), logits, labels, reduction="sum")
        gradients = [slopes[tokens[_SAMPLE]] / rows]
        if depth:
            by_pick = np.stack([np.bincount(picks, row, _CLASSES) for row in gradients[0]])
            gradients = [by_pick @ weight.astype(float), (slopes[:, _SAMPLE].T * shares) @ x.astype(float)]
        self._gradients = [gradient.astype(dtype).astype(float) for gradient in gradients]

    def forward(self) -> Call:
        call = partial(getattr(nk, self.op), *self.arrays, self.target)
        self.check_loss(call())
        return call

    def backward(self) -> Call:
        call = partial(getattr(nk, f"{self.op}_bwd"), self.grad, *self.arrays, self.target)
        self.check_gradients(call())
        return call

    def check_loss(self, loss: AnyArray, slack: float = 1) -> None:
        require_close(self.timer.fetch(loss), self._loss, slack * self._tolerance)

    def check_gradients(self, gradients: Any, slack: float = 1) -> None:
        for found, expected in zip(as_tuple(gradients), self._gradients):
            require_close(self.timer.fetch(found[_SAMPLE]), expected, slack * self._tolerance)
