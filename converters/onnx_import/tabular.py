"""What the rules of `ai.onnx.ml` share: rows of features in, and scores or classes out.

ONNX says little of two-class models and of single scores. There we follow ONNX Runtime, which exporters test against.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import FLOAT32, INT32, INT64

ML = "ai.onnx.ml"
_MOST_DIFFERENCES = 2**26


def rows(x: Value) -> Value:
    """[rows, features] in float32. A vector is one row."""
    if x.ndim not in (1, 2):
        raise InvalidError(f"it takes rows of features, not {x.type}")
    return ops.cast(ops.with_rank(x, 2), FLOAT32)


def matrix(numbers: Sequence[float], count: int, name: str) -> Value:
    """An attribute's numbers in `count` rows."""
    if count < 1 or not numbers or len(numbers) % count:
        raise InvalidError(f"the {len(numbers)} {name} do not fill {count} rows")
    return constant(np.asarray(numbers, FLOAT32).reshape(count, -1))


def squared_distances(x: Value, points: Value) -> Value:
    """From each row of `x` to each row of `points`."""
    if dims.most(x.shape[0], *points.shape) <= _MOST_DIFFERENCES:
        return ops.square(x[:, None] - points).sum(2)
    centre = ops.mean(points, 0)  # The terms below cancel, and less so around the origin.
    x, points = x - centre, points - centre
    return ops.maximum(ops.square(x).sum(1, keepdims=True) - 2 * (x @ points.mT) + ops.square(points).sum(1), 0)


def transformed(scores: Value, post_transform: str) -> Value:
    """Scores of [rows, columns]. A single column stays as it is."""
    if post_transform not in ("NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"):
        raise UnsupportedError(f"post_transform '{post_transform}' is not supported")
    if post_transform == "NONE" or scores.shape[1] == 1:
        return scores
    if post_transform == "LOGISTIC":
        return ops.sigmoid(scores)
    return ops.softmax(scores if post_transform == "SOFTMAX" else ops.where(abs(scores) > 1e-7, scores, -np.inf))


def both_classes(score: Value, post_transform: str, *, is_probability: bool) -> Value:
    """The scores of two classes, from the second class's alone."""
    score = transformed(score, post_transform)
    if post_transform == "LOGISTIC":
        return ops.sigmoid(ops.concatenate([-score, score], 1))
    return ops.concatenate([1 - score if is_probability else -score, score], 1)


def classes(numbers: Sequence[int] | None, names: Sequence[str] | None) -> Sequence[int]:
    """The class labels as numbers. Names are refused: `class_names.py` has replaced all that it could."""
    if names:
        raise UnsupportedError("its labels are strings that other nodes work on: export it with numbers as labels")
    if not numbers:
        raise InvalidError("it has no class labels")
    return numbers


def label(labels: Sequence[int], index: Value) -> Value:
    return ops.take(constant(np.asarray(labels, INT64)), ops.cast(index, INT32), wraps=False)
