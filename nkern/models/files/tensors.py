"""What every kind of file is opened as."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from nkern.core.strides import Shape
from nkern.matrices import Quantized


class Tensors(Mapping[str, Any]):
    """Dense tensors by name, each read when it is asked for. It may lie in a file's mapping, so copy what is kept."""

    shapes: Mapping[str, Shape]
    """Of the quantised ones too."""

    def is_quantized(self, name: str) -> bool:
        return False

    def runs(self, names: list[str]) -> list[list[str]]:
        """These matrices, cut where they cannot be joined."""
        return [names]

    def quantized(self, run: Sequence[str]) -> Any:
        """One of those runs that is quantised, as a matrix."""
        raise KeyError(run)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


class Given(Tensors):
    """Arrays on any device. A mapping that makes them on demand should have their `shapes`."""

    def __init__(self, arrays: Mapping[str, Any]) -> None:
        self._arrays = arrays
        self.shapes = getattr(arrays, "shapes", None) or {name: tuple(array.shape) for name, array in arrays.items()}

    def __getitem__(self, name: str) -> Any:
        return self._arrays[name]


class Joined(Tensors):
    """Those of a model that has been loaded before, whose quantised matrices are these runs."""

    def __init__(self, shapes: Mapping[str, Shape], runs: Iterable[Sequence[str]]) -> None:
        self.shapes, self._runs = shapes, {name: list(run) for run in runs for name in run}

    def is_quantized(self, name: str) -> bool:
        return name in self._runs

    def runs(self, names: list[str]) -> list[list[str]]:
        if not any(map(self.is_quantized, names)):
            return [names]
        return [run for name in names if (run := self._runs.get(name, [name]))[0] == name]


class Kept(NamedTuple):
    """A loaded model's tensors, by its source's names."""

    shapes: Mapping[str, Shape]
    tensors: dict[tuple[str, ...], Any]
    """A quantised matrix may be several of them, one above another."""


class Held(Joined):
    def __init__(self, kept: Kept) -> None:
        super().__init__(kept.shapes, (run for run, x in kept.tensors.items() if isinstance(x, Quantized)))
        self._tensors = kept.tensors

    def __getitem__(self, name: str) -> Any:
        return self._tensors[(name,)]

    def quantized(self, run: Sequence[str]) -> Any:
        return self._tensors[tuple(run)]


@dataclass(frozen=True)
class Source:
    name: str
    """For messages."""
    kind: Literal["transformers", "gguf", "rwkv"]
    """Whose words the settings and the tensors' names are in."""
    settings: Mapping[str, Any]
    open: Callable[[], Tensors]
    """It may first fetch them."""
    text: Mapping[str, bytes] = field(default_factory=dict)
    """The tokenizer's files, by name."""
    dtype: str | None = None
    """Of a saved model, whose matrices may all be quantised."""
