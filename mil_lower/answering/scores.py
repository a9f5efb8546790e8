"""From a model's scores to probabilities and ranked labels."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.workflow.meanings import ClassScores


def softmax(logits: Array) -> Array:
    wide = np.asarray(logits, np.float64)
    return np.asarray(np.exp(wide - np.logaddexp.reduce(wide, -1, keepdims=True)))


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -np.asarray(logits, np.float64))))


def count(name: str, value: Any, least: int = 1) -> int:
    """A whole number that the user gave as an option."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InvalidError(f"{name} is {value!r}, not a whole number from {least}")
    return int(value)


def ranked(scores: Array, meaning: ClassScores, top_k: int | None, activation: Any = None) -> list[dict[str, Any]]:
    """The best `top_k` classes of one row, or all. `activation` is transformers' `function_to_apply`."""
    functions: dict[str, Any] = {"softmax": softmax, "sigmoid": sigmoid, "none": np.asarray}
    if (name := str(activation or meaning.activation).lower()) not in functions:
        raise InvalidError(f"function_to_apply is {activation!r}, not one of {', '.join(functions)}")
    row = functions[name](scores)
    best = np.argsort(-row, kind="stable")[: None if top_k is None else count("top_k", top_k)]
    return [{"label": meaning.labels[n] if meaning.labels else f"LABEL_{n}", "score": float(row[n])} for n in best]


def ranking_lines(answer: list[dict[str, Any]]) -> list[str]:
    return [f"{found['score']:.4f}  {found['label']}" for found in answer]
