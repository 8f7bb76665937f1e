"""A model's settings, each checked as it is read."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, Any]
    source: str
    spelled: Mapping[str, str] = field(default_factory=dict)
    """The source's own names, for messages."""

    def has(self, key: str) -> bool:
        return self.values.get(key) is not None

    def count(self, key: str, least: int = 1) -> int:
        value: Any = self.values.get(key)
        if type(value) not in (int, float) or not (least <= value < 2**31 and value == int(value)):
            raise self.refusal(key, f"an integer of at least {least}")
        return int(value)

    def number(self, key: str) -> float:
        value: Any = self.values.get(key)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.refusal(key, "a number above 0")
        return float(value)

    def flag(self, key: str) -> bool:
        if not isinstance(value := self.values.get(key), bool | None):
            raise self.refusal(key, "true or false")
        return bool(value)

    def choice(self, key: str, choices: Collection[str]) -> str:
        if not isinstance(value := self.values.get(key), str) or value not in choices:
            raise self.refusal(key, f"one that nkern implements: {', '.join(choices)}")
        return value

    def table(self, key: str) -> dict[str, Any]:
        if not isinstance(value := self.values.get(key), dict | None):
            raise self.refusal(key, "an object")
        return dict(value or {})

    def refusal(self, key: str, expected: str) -> ValueError:
        name = self.spelled.get(key, key)
        found = f"has {name} = {self.values[key]!r:.80}" if key in self.values else f"lacks {name}"
        return ValueError(f"load: {self.source} {found}, expected {expected}")

    def refuse_all_but(self, known: Collection[str]) -> None:
        for key in self.values:
            if key not in known and self.has(key):
                raise self.refusal(key, "only settings that nkern implements; remove it if it changes no logit")
