"""A run's outputs in brief, as JSON data and as text."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mil_lower.graph.types import Array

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
    entry: dict[str, Any] = {"dtype": array.dtype.name, "shape": list(array.shape)}
    text = f"{array.dtype}{list(array.shape)}"
    numbers = np.abs(array) if array.dtype.kind == "c" else array
    finite = numbers[np.isfinite(numbers)]
    if finite.size < array.size:
        entry["not_finite"] = array.size - finite.size
    if array.size <= _SHOWN:
        entry["value"] = (np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array).tolist()
        return entry, f"{text} = {np.array2string(array.ravel(), separator=', ', precision=5, max_line_width=200)}"
    if finite.size:
        entry |= {"min": finite.min().item(), "max": finite.max().item(), "mean": float(finite.mean(dtype=float))}
        what = "magnitudes " if array.dtype.kind == "c" else ""
        text += f", {what}{entry['min']:.5g} to {entry['max']:.5g}, mean {entry['mean']:.5g}"
    return entry, f"{text}, {entry['not_finite']:,} NaN or infinite" if "not_finite" in entry else text
