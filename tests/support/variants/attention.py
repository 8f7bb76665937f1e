"""Variants of attention, its gradients and the paged cache."""

from tests.families.attention import Attention, Paged
from tests.support.checking import BF16, F16, check
from tests.support.variants.base import Variant, count_in

# Whether it is tidy, the least and most queries, and the most keys. Few queries split their keys, and Hopper's kernels
# start at 65.
_LENGTHS = [
    *((True, 1, 1, 1100), (True, 65, 200, 200), (False, 17, 100, 140), (True, 2, 64, 140)),
    *((True, 65, 140, 270), (False, 1, 8, 700), (True, 2, 8, 600), (True, 129, 270, 140)),
]


class _HeadsVariant(Variant):
    compiles_slowly, weight = True, 1

    def check(self, case, device, draw):
        check(case, device)

    def _choose_heads(self):
        choose = self._random.choice
        self.tidy, *self.queries, self.keys = _LENGTHS[self.number]
        self.on_ampere, self.large = self.number == 7, False  # The pages must fit in one binding.
        self.dtype = choose([F16, BF16]) if self.tidy else self._real if self.number == 2 else self.dtype
        self.sizes = choose([(64,), (64,), (128,), (80,), (32, 64)] if self.tidy else [(3,), (20,), (50, 33), (256, 8)])
        self.group = choose([1, 2] if self.queries[1] > 64 else [1, 3, 4])
        self.is_packed, self.caps = self._one_in(3), self._one_in(4)

    def _heads(self, draw):
        kv_heads = draw.choice([1, 1, 1, 3] if self.group * self.queries[1] > 200 else [1, 2, 3])
        return self.group * kv_heads, kv_heads, *self.sizes

    def _lengths(self, draw):
        """Of a packed batch, with an empty and a short sequence at times."""
        lengths = [count_in(draw, *self.queries) for _ in range(draw.randint(1, 1 if self.queries[1] > 64 else 3))]
        lengths += draw.choice([[], [0], [0, draw.randint(1, self.queries[1])], [count_in(draw, *self.queries)]])
        return draw.sample(lengths, len(lengths))

    def _scores(self, draw):
        return {
            "scale": draw.choice([None, draw.randint(-64, 64) / 64 / self.sizes[0] ** 0.5]),
            "window": draw.choice([None, count_in(draw, 1, self.keys)]),
            "softcap": draw.randint(4, 40) / 4 if self.caps else None,
        }


class AttentionVariant(_HeadsVariant):
    @staticmethod
    def count(schema):
        return {"attention": 8, "attention_bwd": 5}.get(schema.key, 0)

    def _choose(self):
        self._choose_heads()
        # The gradient's `y` and `lse` are worked out before a layout that repeats rows could change the others.
        names = [name for name in ("grad", "q", "k", "v", "y") if name in self.schema.inputs]
        self.arrays = {name: self._argument(self.dtype, written="y" in names) for name in names}
        if not self.is_packed and self._one_in(3):
            self.arrays["mask"] = self._argument(self._random.choice(["bool", None]), written=True)
        self.has_lse = self._one_in(2)
        if self.has_lse and "y" in names:
            self.arrays["grad_lse"] = self._argument(self._real)
        self.outs = tuple(self._argument(self.dtype, written=True) for _ in range(3 if "y" in names else 1))

    def case(self, draw):
        heads, options = self._heads(draw), self._scores(draw) | {"causal": draw.random() < 0.5}
        options |= {"return_lse": self.has_lse} if self.op == "attention" else {}
        if self.is_packed:
            return Attention(self.op, self._lengths(draw), heads, self.dtype, **self._given(draw), **options)
        batch, queries, keys = draw.choice([1, 1, 2]), count_in(draw, *self.queries), count_in(draw, 1, self.keys)
        mask = *(draw.choice([size, 1]) for size in (batch, heads[0], queries)), keys
        return Attention(
            self.op, (batch, queries, keys), heads, self.dtype, **self._given(draw, {"mask": mask}), **options
        )


class PagedVariant(_HeadsVariant):
    @staticmethod
    def count(schema):
        return {"paged_attention": 6, "append_kv": 2}.get(schema.key, 0)

    def _choose(self):
        self._choose_heads()
        self.page_size = self._random.choice([16, 16, 64] if self.tidy else [1, 7, 16, 100])
        pages = self._argument().dtype
        self.arrays = {name: self._argument(self.dtype) for name in self.schema.inputs if name in ("q", "k", "v")}
        self.arrays |= {name: self._argument(pages, written=True) for name in ("k_pages", "v_pages")}
        self.arrays |= {name: self._indices() for name in ("page_table", "lengths")}
        self.outs = (self._argument(self.dtype, written=True),) if self.schema.results else ()

    def case(self, draw):
        new = self._lengths(draw) if self.is_packed else (draw.choice([1, 1, 2]), count_in(draw, *self.queries))
        old = [count_in(draw, 0, self.keys // 2) for _ in (new if self.is_packed else range(new[0]))]
        given = self._given(draw) | (self._scores(draw) if self.schema.results else {})
        return Paged(self.op, new, old, self._heads(draw), self.dtype, page_size=self.page_size, **given)
