"""A run's outputs in brief, as JSON data and as text."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mil_lower.graph.types import Array, DType

_TOP = 5
_SHOWN = 8  # An output with up to this many numbers is printed whole.


class Brief(NamedTuple):
    data: dict[str, Any]
    lines: list[str]


def brief_of(name: str, output: Any) -> Brief:
    if isinstance(output, dict):
        return _of_classes(name, output)
    if isinstance(output, Image.Image):
        data = {"image": output.mode, "width": output.width, "height": output.height}
        return Brief(data, [f"{name}: {output.mode} image, {output.width}x{output.height}"])
    data, text = _of_array(np.asarray(output))
    return Brief(data, [f"{name}: {text}"])


def _of_classes(name: str, probabilities: Mapping[Any, float]) -> Brief:
    top = sorted(probabilities.items(), key=lambda item: -item[1])[:_TOP]
    data: dict[str, Any] = {"top": [{"label": label, "probability": value} for label, value in top]}
    if count := int(np.sum(~np.isfinite(list(probabilities.values())))):
        data["not_finite"] = count
    return Brief(data, [f"{name}:", *(f"  {value:.4f}  {label}" for label, value in top)])


def _of_array(array: Array) -> tuple[dict[str, Any], str]:
    if array.dtype.kind == "U":
        return {"value": array.tolist()}, str(array)
    tally = Tally()
    tally.add(array)
    entry, text = tally.described(array.dtype, array.shape)
    if array.size > _SHOWN:
        return entry, text
    entry = {key: entry[key] for key in entry if key not in ("min", "max", "mean")} | {"value": listed(array)}
    numbers = np.array2string(array.ravel(), separator=", ", precision=5, max_line_width=200)
    return entry, f"{array.dtype}{list(array.shape)} = {numbers}"


def listed(array: Array) -> Any:
    """As JSON data."""
    return (np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array).tolist()


class Tally:
    """The figures of an array, which may come in parts."""

    def __init__(self) -> None:
        self._low, self._high, self._sum, self._finite = math.inf, -math.inf, 0.0, 0

    def add(self, part: Array) -> None:
        numbers = np.abs(part) if part.dtype.kind == "c" else part
        if (finite := numbers[np.isfinite(numbers)]).size:
            self._low, self._high = min(self._low, finite.min().item()), max(self._high, finite.max().item())
            self._sum, self._finite = self._sum + float(finite.sum(dtype=float)), self._finite + finite.size

    def described(self, dtype: DType, shape: Sequence[int]) -> tuple[dict[str, Any], str]:
        entry: dict[str, Any] = {"dtype": dtype.name, "shape": list(shape)}
        text = f"{dtype}{list(shape)}"
        if self._finite:
            entry |= {"min": self._low, "max": self._high, "mean": self._sum / self._finite}
            what = "magnitudes " if dtype.kind == "c" else ""
            text += f", {what}{entry['min']:.5g} to {entry['max']:.5g}, mean {entry['mean']:.5g}"
        if lost := math.prod(shape) - self._finite:
            return entry | {"not_finite": lost}, f"{text}, {lost:,} NaN or infinite"
        return entry, text
