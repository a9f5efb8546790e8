"""A detector's candidates: a row of class scores and a box for each place where it looked, before any suppression."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph import dims, ops
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.dims import Shape
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.op import sizes
from mil_lower.graph.types import FLOAT32, INT32, Array

SCORES, BOXES = "raw_confidence", "raw_coordinates"  # As in Apple's own detectors.
FORMATS = {
    "cxcywh": "centre and size",
    "xyxy": "left, top, right and bottom",
    "yxyx": "top, left, bottom and right",
    "xywh": "left, top and size",
}
SCORINGS = {
    "none": "taken unchanged from",
    "sigmoid": "a sigmoid of",
    "softmax": "a softmax of",
    "objectness": "the objectness times each class's score in",
    "index": "the one score and class of each box in",
}
CLASS_MULTIPLE = 80  # Rule V4.
SLACK = 0.05  # Beyond 0..1, for a score that is no logit.


@dataclass(frozen=True)
class Detector:
    """Where a model's outputs hold the candidates."""

    classes: int
    image: str  # The input.
    layout: str  # Of that input's axes.
    boxes: str  # The output whose first four columns are the boxes.
    scores: str  # The output with the scores, which may be the same.
    first: int  # The column of `scores` at which the classes start.
    transposed: bool  # The outputs have a column for each candidate, and not a row.
    format: str
    in_pixels: bool  # Otherwise boxes are in 0..1.
    scoring: str

    def __post_init__(self) -> None:
        known = self.format in FORMATS and self.scoring in SCORINGS and {"H", "W"} <= set(self.layout)
        if not known or not all(type(count) is int for count in (self.classes, self.first)) or self.classes < 1:
            raise ValueError(self)

    @property
    def padding(self) -> int:
        """Classes that never score, which the program adds after the real ones."""
        return -self.classes % CLASS_MULTIPLE

    def __str__(self) -> str:
        units = "in pixels" if self.in_pixels else "in 0..1"
        return (
            f"The boxes in '{self.boxes}' are read as {FORMATS[self.format]}, {units}. "
            f"The confidences are {SCORINGS[self.scoring]} '{self.scores}'."
        )


def table_shape(shape: Shape) -> Shape:
    """Without the axes of size 1 that are beyond two, such as the batch."""
    rest = list(shape)
    while len(rest) > 2 and 1 in rest:
        rest.remove(1)
    return tuple(rest)


def with_candidates(source: Source, detector: Detector) -> Source:
    """The model with the outputs `SCORES`, [candidates, classes], and `BOXES`, as centre and size in 0..1."""
    name, graph = next(iter(source.functions.items()))
    if detector.image not in graph.inputs or not {detector.boxes, detector.scores} <= set(graph.outputs):
        raise InvalidError(f"the model lacks '{detector.image}', '{detector.boxes}' or '{detector.scores}'")

    def read(step: Step, outputs: Mapping[str, Array]) -> dict[str, Array]:
        return read_candidates(detector, outputs, step.inputs[detector.image].shape)

    return source.adapted({name: _decoded(graph, detector)}, read)


def _decoded(graph: Graph, detector: Detector) -> Graph:
    def table(name: str) -> Value:
        value = ops.reshape(ops.cast(graph.outputs[name], FLOAT32), table_shape(graph.outputs[name].shape))
        return ops.transpose(value, (1, 0)) if detector.transposed else value

    copy = graph.without_results()
    with located(Origin("output", SCORES)):
        copy.output(SCORES, ops.pad_axis(_scores(table(detector.scores), detector), 1, 0, detector.padding))
    with located(Origin("output", BOXES)):
        copy.output(BOXES, _boxes(table(detector.boxes), graph.inputs[detector.image].shape, detector))
    return copy


def _scores(table: Value, detector: Detector) -> Value:
    columns = slice(detector.first, detector.first + detector.classes)
    match detector.scoring:
        case "index":
            return table[:, 4:5] * ops.cast(abs(table[:, 5:6] - np.arange(detector.classes)) < 0.5, FLOAT32)
        case "objectness":
            return table[:, 4:5] * table[:, columns]
        case "softmax":
            return ops.softmax(table, 1)[:, columns]
        case "sigmoid":
            return ops.sigmoid(table[:, columns])
    return table[:, columns]


def _boxes(table: Value, image: Shape, detector: Detector) -> Value:
    boxes, first, second = table[:, :4], table[:, :2], table[:, 2:4]
    if detector.format == "yxyx":
        first, second = (ops.concatenate([pair[:, 1:], pair[:, :1]], 1) for pair in (first, second))
    if detector.format == "xywh":
        boxes = ops.concatenate([first + second / 2, second], 1)
    elif detector.format != "cxcywh":
        boxes = ops.concatenate([(first + second) / 2, second - first], 1)
    if not detector.in_pixels:
        return boxes
    sides = [image[detector.layout.index(axis)] for axis in "WHWH"]
    return boxes / (np.array(sides, FLOAT32) if dims.is_static(*sides) else ops.cast(sizes(sides, INT32), FLOAT32))


def read_candidates(detector: Detector, outputs: Mapping[str, Array], image: Shape) -> dict[str, Array]:
    """What `_decoded` computes, written a second time in NumPy for the reference."""
    boxes, scores = (
        np.asarray(outputs[name], np.float64).reshape(table_shape(outputs[name].shape))
        for name in (detector.boxes, detector.scores)
    )
    boxes, scores = (boxes.T, scores.T) if detector.transposed else (boxes, scores)
    if detector.scoring == "index":
        scores = np.where(np.rint(scores[:, 5:6]) == np.arange(detector.classes), scores[:, 4:5], 0)
    elif detector.scoring == "objectness":
        scores = scores * scores[:, 4:5]
    elif detector.scoring == "softmax":
        scores = np.exp(scores - np.logaddexp.reduce(scores, 1, keepdims=True))
    elif detector.scoring == "sigmoid":
        scores = np.exp(-np.logaddexp(0, -scores))
    scores = np.pad(scores[:, detector.first :][:, : detector.classes], [(0, 0), (0, detector.padding)])

    x, y, width, height = boxes[:, [1, 0, 3, 2] if detector.format == "yxyx" else [0, 1, 2, 3]].T
    if detector.format in ("xyxy", "yxyx"):
        width, height = width - x, height - y
    if detector.format != "cxcywh":
        x, y = x + width / 2, y + height / 2
    sides = [image[detector.layout.index(axis)] for axis in "WHWH"] if detector.in_pixels else 1
    return {SCORES: scores.astype(FLOAT32), BOXES: (np.stack([x, y, width, height], 1) / sides).astype(FLOAT32)}


def misreadings(detector: Detector, candidates: Mapping[str, Array]) -> dict[str, str]:
    """By output, what shows that a reading cannot be what was meant, although the package may agree with it."""
    scores, boxes, found = candidates[SCORES][:, : detector.classes], candidates[BOXES], {}
    if scores.min() < -SLACK or scores.max() > 1 + SLACK:
        found[SCORES] = (
            f"the confidences are {scores.min():.3g} to {scores.max():.3g}, and Vision needs 0..1: "
            "give --detector an activation"
        )
    if np.mean((np.abs(boxes[:, :2] - 0.5) > 0.5 + SLACK).any(1) | (boxes[:, 2:] < 0).any(1)) > 1 / 4:
        found[BOXES] = (
            "many boxes are outside the picture or have a negative size: "
            "give --detector their format and units, or export the model with its boxes decoded"
        )
    return found
