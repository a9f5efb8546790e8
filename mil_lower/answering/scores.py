"""From a model's scores to probabilities and ranked labels."""

from __future__ import annotations

from typing import Any

import numpy as np

from mil_lower.answering.options import choice, count
from mil_lower.graph.types import Array
from mil_lower.workflow.meanings import ClassScores


def softmax(logits: Array) -> Array:
    wide = np.asarray(logits, np.float64)
    return np.asarray(np.exp(wide - np.logaddexp.reduce(wide, -1, keepdims=True)))


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -np.asarray(logits, np.float64))))


def ranked(scores: Array, meaning: ClassScores, top_k: int | None, activation: Any = None) -> list[dict[str, Any]]:
    """The best `top_k` classes of one row, or all. `activation` is transformers' `function_to_apply`."""
    functions: dict[str, Any] = {"softmax": softmax, "sigmoid": sigmoid, "none": np.asarray}
    row = functions[choice("function_to_apply", activation or meaning.activation, functions)](scores)
    best = np.argsort(-row, kind="stable")[: None if top_k is None else count("top_k", top_k)]
    return [{"label": meaning.labels[n] if meaning.labels else f"LABEL_{n}", "score": float(row[n])} for n in best]


def ranking_lines(answer: list[dict[str, Any]]) -> list[str]:
    return [f"{found['score']:.4f}  {found['label']}" for found in answer]
