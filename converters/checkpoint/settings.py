"""Typed reads from a JSON object of settings, which remember what was never asked for."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from mil_lower.graph.errors import InvalidError, UnsupportedError


class Settings:
    """A setting that is null or absent takes its default. Without a default it is required."""

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        self.values, self.where = values, where
        self._asked: set[str] = set()

    @property
    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in self._asked}

    def get(self, name: str, default: Any = None) -> Any:
        self._asked.add(name)
        return default if self.values.get(name) is None else self.values[name]

    def count(self, name: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(name, default)
        if type(value) not in (int, float) or not least <= value < 2**31 or value % 1:
            raise self.invalid(name, f"a whole number from {least}")
        return int(value)

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            raise self.invalid(name, "a positive number")
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        if (value := self.get(name, default)) not in (True, False):
            raise self.invalid(name, "true or false")
        return bool(value)

    def expect(self, name: str, *supported: Any) -> None:
        """Refuse a setting unless it is absent or has one of these values."""
        if self.get(name, supported[0]) not in supported:
            raise self.unsupported(name, f"it must be {' or '.join(map(json.dumps, supported))}")

    def invalid(self, name: str, wanted: str) -> InvalidError:
        found = json.dumps(self.values[name]) if name in self.values else "missing"
        return InvalidError(f"'{name}' in {self.where} is {found}, but must be {wanted}")

    def unsupported(self, name: str, advice: str) -> UnsupportedError:
        value = json.dumps(self.values[name])
        value = value if len(value) <= 80 else f"{value[:77]}..."
        return UnsupportedError(f"'{name}': {value} in {self.where} is not supported: {advice}")
