"""From a segmenter's outputs to masks at a photo's size, as transformers' processors make them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

import numpy as np

from mil_lower.graph.types import FLOAT32, Array
from mil_lower.workflow.maps import Canvas
from mil_lower.workflow.meanings import JudgedAs

SUBTASKS = ("panoptic", "instance", "semantic")


class Segment(NamedTuple):
    label: int
    score: float | None
    mask: Array  # Of bools.


class Thresholds(NamedTuple):
    """The defaults are those of transformers' pipeline."""

    score: float = 0.9
    mask: float = 0.5
    overlap: float = 0.5  # A segment must win more than this share of its own mask from the others.


@dataclass(frozen=True)
class Segments:
    """A map of logits for each class. Or with `masks`, the logits of the classes for each query, as in Mask2Former.

    If a query has one logit more than there are labels, that is for no object. Otherwise each class has a sigmoid.
    """

    judged_as: ClassVar[JudgedAs] = "values"
    labels: list[str] = field(default_factory=list)
    masks: str | None = None  # The output with a map of logits for each query.
    subtasks: list[str] = field(default_factory=lambda: ["semantic"])  # The first is the default.
    grid: list[int] | None = None  # A width and a height to which those maps are resized first.
    # As EoMT's processor has it: masks go to the photo's size first, a query has only its best class, and a panoptic
    # segment is trimmed to what its own mask covers.
    trims: bool = False
    instances_compete: bool = False  # Instances are found as panoptic segments are.

    def __post_init__(self) -> None:
        width, height = self.grid or (1, 1)
        if min(width, height) < 1 or not self.subtasks or not set(self.subtasks) <= set(SUBTASKS):
            raise ValueError(self)

    def find(
        self, logits: Array, outputs: Mapping[str, Array], canvas: Canvas, subtask: str, least: Thresholds
    ) -> list[Segment]:
        """`logits` is the output with this meaning, and has a batch of 1 as the other `outputs` have."""
        logits = np.asarray(logits[0], FLOAT32)
        if self.masks is None:
            return _classes(logits, canvas)
        masks = np.asarray(outputs[self.masks][0], FLOAT32)
        if logits.shape[1] == len(self.labels):
            return list(_detected(_sigmoid(logits), masks, canvas, least))
        scores = np.exp(logits - np.logaddexp.reduce(logits, 1, keepdims=True))
        if subtask == "semantic":
            shares = _sigmoid(np.stack([self._on_grid(mask) for mask in masks]))
            return _classes(np.tensordot(scores[:, :-1].T, shares, 1), canvas)
        find = self._panoptic if subtask == "panoptic" or self.instances_compete else self._instances
        return list(find(scores, masks, canvas, least))

    def _on_grid(self, mask: Array) -> Array:
        return Canvas((self.grid[0], self.grid[1])).show(mask) if self.grid else mask

    def _panoptic(self, scores: Array, masks: Array, canvas: Canvas, least: Thresholds) -> Iterator[Segment]:
        """Each pixel goes to the query whose score times its mask is highest there."""
        highest, areas = np.full(canvas.size[::-1], -np.inf, FLOAT32), {}
        winners, is_covered = np.full(highest.shape, -1, np.int32), np.zeros(highest.shape, bool)
        for query in np.flatnonzero((scores.max(1) > least.score) & (scores.argmax(1) < len(self.labels))):
            mask = self._on_grid(masks[query])
            share = _sigmoid(canvas.show(mask)) if self.trims else canvas.show(_sigmoid(mask))
            weighted = share * scores[query].max()
            covers, wins = (share if self.trims else weighted) >= least.mask, weighted > highest
            winners[wins], is_covered[wins], areas[query] = query, covers[wins], covers.sum()
            highest = np.maximum(highest, weighted)
        for query, area in areas.items():
            won = winners == query
            mask = won & is_covered if self.trims else won
            if area and mask.any() and won.sum() / area > least.overlap:
                yield Segment(int(scores[query].argmax()), float(scores[query].max()), mask)

    def _instances(self, scores: Array, masks: Array, canvas: Canvas, least: Thresholds) -> Iterator[Segment]:
        """A score also counts how sure the mask is. Where masks overlap, the later one has the pixel."""
        found, taken = [], np.zeros(canvas.size[::-1], bool)
        best = scores[:, :-1].argmax(1).tolist()
        pairs = list(enumerate(best)) if self.trims else _best_pairs(scores[:, :-1], least.score)
        for query, label in (pair for pair in reversed(pairs) if scores[pair] > least.score):
            mask = canvas.show(self._on_grid(masks[query])) if self.trims else self._on_grid(masks[query])
            score = scores[query, label] * _sigmoid(mask)[mask > 0].sum() / ((mask > 0).sum() + 1e-6)
            if (
                score >= least.score
                and (own := ((mask if self.trims else canvas.show(mask, "nearest")) > 0) & ~taken).any()
            ):
                found.append(Segment(label, float(score), own))
                taken |= own
        return reversed(found)


def _classes(maps: Array, canvas: Canvas) -> list[Segment]:
    best = canvas.best(maps)
    return [Segment(int(label), None, best == label) for label in np.flatnonzero(np.bincount(best.ravel()))]


def _detected(scores: Array, masks: Array, canvas: Canvas, least: Thresholds) -> Iterator[Segment]:
    """Where masks overlap, the surer one has the pixel."""
    taken = np.zeros(canvas.size[::-1], bool)
    for query, label in _best_pairs(scores, least.score):
        if (own := (canvas.show(masks[query]) > least.mask) & ~taken).any():
            yield Segment(label, float(scores[query, label]), own)
            taken |= own


def _best_pairs(scores: Array, least: float) -> list[tuple[int, int]]:
    """Of a query and a class, from the best down. There are at most as many as queries."""
    order = np.argsort(-scores, None, kind="stable")[: len(scores)]
    return [divmod(int(index), scores.shape[1]) for index in order if scores.flat[index] > least]


def _sigmoid(logits: Array) -> Array:
    return np.asarray(0.5 + 0.5 * np.tanh(logits / 2))
