"""Which RWKV a checkpoint is, and the names and shapes of the tensors that it must then have."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from nkern.core.strides import Shape
from nkern.ir.scan import LARGEST_HEAD

# The newest version that has one of its marks is the checkpoint's.
_MARKS = {7: r"r_k|k_k|x_r", 6: r"time_maa_\w+", 5: r"ln_x\.\w+|time_faaaa", 4: r"time_(decay|first|mix_\w)"}
_HEADS_FROM = {5: "time_decay", 6: "time_faaaa", 7: "r_k"}
_ADAPTERS = {6: ("time_maa_w", "time_decay_w"), 7: ("v", "w", "a", "g")}


@dataclass(frozen=True)
class Config:
    version: int
    layers: int
    vocabulary: int
    width: int
    inner: int
    """Channels of the time mix."""
    hidden: int
    """Channels of the channel mix."""
    heads: int = 1
    ranks: Mapping[str, int] = field(default_factory=dict)
    """Of the low-rank adapters, by the stem of their names."""
    gated: bool = True
    decays_by_head: bool = False
    first: str = "time_faaaa"
    """These three tell the kinds of version 5 apart. Its `time_first` is the logarithm of `time_faaaa`."""
    tuned: bool = False
    """Whether each layer has a trained state to start from."""

    @property
    def head_size(self) -> int:
        return self.inner // self.heads

    @property
    def memory(self) -> Shape:
        """Of one slot of one layer's time mix."""
        return (3, self.inner) if self.version == 4 else (self.heads, self.head_size, self.head_size)

    def shapes(self) -> dict[str, Shape]:
        """Every tensor, as BlinkDL's trainers save it."""
        norms, table = ["blocks.0.ln0", "ln_out"], (self.vocabulary, self.width)
        found: dict[str, Shape] = {"emb.weight": table, "head.weight": table}
        for layer in range(self.layers):
            norms += [f"blocks.{layer}.ln1", f"blocks.{layer}.ln2"]
            found |= {f"blocks.{layer}.att.{name}": shape for name, shape in self._time_mix(layer).items()}
            found |= {f"blocks.{layer}.ffn.{name}": shape for name, shape in self._channel_mix().items()}
        return found | {f"{norm}.{part}": (self.width,) for norm in norms for part in ("weight", "bias")}

    @property
    def mix_stem(self) -> str:
        return {6: "time_maa_", 7: "x_"}.get(self.version, "time_mix_")

    @property
    def projections(self) -> list[str]:
        return ["receptance", "key", "value"] + ["gate"] * (self.version in (5, 6) and self.gated)

    def _time_mix(self, layer: int) -> dict[str, Shape]:
        width, inner, by_head = self.width, self.inner, (self.heads, self.head_size)
        letters = {6: "xwkvrg", 7: "rkvwag"}.get(self.version) or [name[0] for name in self.projections]
        found: dict[str, Shape] = {self.mix_stem + letter: (1, 1, width) for letter in letters}
        found |= {f"{name}.weight": (inner, width) for name in self.projections} | {"output.weight": (width, inner)}
        if self.version == 4:
            return found | {"time_decay": (inner,), "time_first": (inner,)}
        found |= {"ln_x.weight": (inner,), "ln_x.bias": (inner,)} | ({"time_state": self.memory} if self.tuned else {})
        if self.version == 5:
            return found | dict.fromkeys(["time_decay", self.first], by_head[:1] if self.decays_by_head else by_head)
        for stem, rank in self.ranks.items():
            if layer or stem != "v":
                up = (5, rank // 5, width) if stem == "time_maa_w" else (rank, inner)
                found |= {f"{stem}1": (width, rank), f"{stem}2": up}
        if self.version == 6:
            return found | {"time_decay": (1, 1, inner), "time_faaaa": by_head}
        vectors = ["w0", "a0", "k_k", "k_a"] + ["v0"] * (layer > 0)
        return found | dict.fromkeys(vectors, (1, 1, inner)) | {"r_k": by_head}

    def _channel_mix(self) -> dict[str, Shape]:
        width, mix = self.width, (1, 1, self.width)
        found = {"key.weight": (self.hidden, width), "value.weight": (width, self.hidden), f"{self.mix_stem}k": mix}
        return found if self.version == 7 else found | {"receptance.weight": (width, width), f"{self.mix_stem}r": mix}


def config_of(shapes: Mapping[str, Shape], source: str) -> Config:
    """Having checked that no tensor is missing, left over or of the wrong shape. `source` names it in messages."""
    subject = f"load: {source}"
    names = {match[1] for name in shapes if (match := re.fullmatch(r"blocks\.\d+\.att\.(.+)", name))}
    version = next((number for number, mark in _MARKS.items() if any(re.fullmatch(mark, n) for n in names)), None)
    if names == {"time_state"}:
        raise ValueError(f"{subject} holds only a tuned state, expected a model; merge it with its model's tensors")
    if version is None:
        held = f"tensors such as {next(iter(shapes))}" if shapes else "no tensors"
        raise ValueError(
            f"{subject} is not RWKV: it has {held}, expected BlinkDL's names, as in blocks.0.att.key.weight"
        )

    def shape_of(name: str) -> Shape:
        if name not in shapes:
            raise ValueError(f"{subject} lacks the tensor {name}, which RWKV-{version} needs")
        if not shapes[name] or 0 in shapes[name]:
            raise ValueError(f"{subject} has {name} of shape {shapes[name]}, expected a vector or a matrix")
        return shapes[name]

    layers = 1 + max(int(match[1]) for name in shapes if (match := re.match(r"blocks\.(\d+)\.", name)))
    shape_of(f"blocks.{min(layers - 1, len(shapes))}.ln1.weight")  # A stray name must not stand for endless layers.
    table, inner = shape_of("emb.weight"), shape_of("blocks.0.att.key.weight")[0]
    by_head = shape_of(f"blocks.0.att.{_HEADS_FROM[version]}") if version > 4 else (1,)
    if version > 4 and (inner % by_head[0] or inner // by_head[0] > LARGEST_HEAD):
        raise ValueError(
            f"{subject} has {by_head[0]} heads in {inner} channels, expected at most {LARGEST_HEAD} in each"
        )
    adapters = [stem for stem in _ADAPTERS.get(version, ()) if stem != "v" or layers > 1]
    config = Config(
        version=version,
        layers=layers,
        vocabulary=table[0],
        width=table[-1],
        inner=inner,
        hidden=shape_of("blocks.0.ffn.key.weight")[0],
        heads=by_head[0],
        ranks={stem: shape_of(f"blocks.{int(stem == 'v')}.att.{stem}1")[-1] for stem in adapters},
        gated=version == 6 or bool(names & {"gate.weight", "time_mix_g"}),
        decays_by_head=_squeezed(by_head[1:]) == (),
        first="time_first" if "time_first" in names else "time_faaaa",
        tuned="time_state" in names,
    )
    expected = config.shapes()
    for name, shape in expected.items():
        if _squeezed(shape_of(name)) != _squeezed(shape):
            raise ValueError(f"{subject} has {name} of shape {shapes[name]}, expected {shape}")
    if extra := [name for name in shapes if name not in expected and not _is_inert(name, shapes[name])]:
        more = f" and {len(extra) - 1} more" if extra[1:] else ""
        raise ValueError(
            f"{subject} has the tensor {extra[0]}{more}, which plain RWKV-{version} does not use, so it would run as "
            "another model. DeepEmbed, unmerged LoRA and other variants are not supported; "
            "delete any tensor that is no part of the model"
        )
    return config


def _is_inert(name: str, shape: Shape) -> bool:
    """The first layer's value adapter, which some files have as for the rest; or a number such as a count of steps."""
    return bool(re.fullmatch(r"blocks\.0\.att\.v[012]", name)) or not (shape or name.startswith("blocks."))


def _squeezed(shape: Shape) -> Shape:
    return tuple(size for size in shape if size != 1)
