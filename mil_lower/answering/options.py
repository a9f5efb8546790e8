"""Checking what the user passes to a pipeline."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real
from typing import Any

from mil_lower.graph.errors import InvalidError


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InvalidError(f"{name} is {value!r}, not a whole number from {least}")
    return int(value)


def number(name: str, value: Any, expected: str, most: float = math.inf) -> float:
    """A finite one, from 0."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= most or math.isinf(value):
        raise InvalidError(f"{name} is {value!r}, not {expected}")
    return float(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """A name in any case, or a member of one of transformers' enums."""
    if (chosen := str(getattr(value, "value", value)).lower()) not in choices:
        raise InvalidError(f"{name} is {value!r}, not one of {', '.join(choices)}")
    return chosen


def unnested(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """With those that the option `name` holds, such as generate_kwargs, in its place. The outer ones win."""
    if not isinstance(inner := options.get(name), Mapping | None):
        raise InvalidError(f"{name} is {inner!r}, not a mapping of options")
    return {**(inner or {}), **{key: value for key, value in options.items() if key != name}}


def refuse_url(given: Any) -> None:
    if isinstance(given, str) and given.lower().startswith(("http://", "https://")):
        raise InvalidError(f"{given} is a URL, and a pipeline fetches nothing: download it, and pass the file")
