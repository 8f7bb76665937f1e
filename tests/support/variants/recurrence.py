"""Variants of the recurrences and their gradients."""

from tests.families import recurrence
from tests.families.recurrence import Scan, ScanBwd
from tests.support.checking import BF16, F32, check
from tests.support.variants.base import Variant, count_in, sizes_near

_LIKE_THE_FIRST = ("k", "v", "a", "b")
_LONG = 270  # Tokens: past two of any target's chunks.
_SPLIT = 1400, 2100  # One sequence so long is split along time on CUDA.
_COUNTS = {"time_mix_v6": 2, "time_mix_v6_bwd": 2, "time_mix_v7": 3, "time_mix_v7_bwd": 3}
"""Of the ops that have more than one variant. The second has only such sequences."""


class ScanVariant(Variant):
    @staticmethod
    def count(schema):
        return _COUNTS.get(schema.key, 1) * (schema.family == "recurrence")

    def _choose(self):
        forward, variant = self.op.removesuffix("_bwd"), self.schema.variant
        is_gradient = self.compiles_slowly = forward != self.op
        self.kind = ScanBwd if is_gradient else Scan
        self.options = {"return_state": True} if variant == "return_state" else {}
        self.options |= {"update": True} if variant == "update" else {}
        self.has_heads = recurrence.CHANNELS[forward] == recurrence.HEADS
        choose = self._random.choice
        self.sizes = [choose([8, 16, 33, 64, 64])] if self.has_heads else sizes_near(choose([31, 64, 300]))
        self.is_packed, self.is_split = self._one_in(2), self.number == 1
        self.large = self.large and not (is_gradient or self.is_split)  # A head's tokens must fit in one binding.
        if self.is_split:
            self.weight, self.on_few_multiprocessors, self.dtype = 0.2, False, choose([F32, BF16])

        names = [
            name
            for name in (recurrence.bwd if is_gradient else recurrence.usual)(forward).arrays
            if "state" not in name
        ]
        first = next(name for name in names if name != "grad")
        alike = [name for name in names if name in (first, *_LIKE_THE_FIRST)]
        # Broadcast, the directions that version 7 removes would no longer be of unit length.
        self.arrays = {name: self._argument(self.dtype, written=name in ("a", "b")) for name in names}
        alike = [] if is_gradient or self.op == "token_shifts" else alike
        self.outs = (self._choose_out(alike) or self._argument(written=True),)
        self.state = self._strides(written=True)

    def case(self, draw):
        """The reference takes a token at a time, so few sequences are long."""
        most = draw.choice([9] * 10 + [40, 40, _LONG])
        if self.is_split:
            most, tokens = _LONG, count_in(draw, *_SPLIT)
            batch = [tokens] if self.is_packed else (1, tokens)
        elif self.is_packed:
            batch = [draw.randint(0, 9) for _ in range(draw.randint(0, 3))]
            batch.insert(draw.randint(0, len(batch)), count_in(draw, 0, most))
        else:
            batch = draw.randint(1, 1 if most == _LONG else 3), count_in(draw, 0 if draw.random() < 0.2 else 1, most)
        size = draw.choice(self.sizes)
        channels = (draw.randint(1, 1 if most == _LONG else 3), size) if self.has_heads else size
        return self.kind(
            self.op, batch, channels, self.dtype, **self._given(draw), state=self.state.moved(draw), **self.options
        )

    def check(self, case, device, draw):
        check(case, device)
