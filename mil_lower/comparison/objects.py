"""Judging the objects that a detector returns."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mil_lower.comparison.arrays import Array, Figures, compare
from mil_lower.comparison.judging import near_tie

OBJECTS = "objects"
_FEW_OBJECTS = 10  # In dB below the minimum SNR, since a few objects may do worse than the candidates as a whole.


def compare_objects(
    case: str,
    outputs: Mapping[str, Any],
    candidates: Mapping[str, Any],
    thresholds: Mapping[str, float],
    min_snr: float,
) -> Figures:
    """Whether a detector's objects are what suppression leaves of the reference's candidates.

    Rounding may decide a near tie either way, so two right answers can differ in their boxes. But each object must be
    one of the candidates, none may hide another, and every clear candidate must be an object or be hidden by one.
    """
    scores, boxes, all_scores, all_boxes = (
        np.asarray(side[name], np.float64) for side in (outputs, candidates) for name in ("confidence", "coordinates")
    )
    if len(scores) != len(boxes) or scores.size != len(scores) * all_scores.shape[1] or boxes.size != len(boxes) * 4:
        return Figures(OBJECTS, case, None, None, 0, f"have the shapes {list(scores.shape)} and {list(boxes.shape)}")
    floor, overlap = thresholds["confidenceThreshold"], thresholds["iouThreshold"]
    best, slack = np.nan_to_num(all_scores).max(1), near_tie(min_snr)
    margin = slack * max(best.max(), floor)
    waiting, matches = best >= floor + margin, []
    for number, (row, box) in enumerate(zip(scores, boxes, strict=True)):
        near = np.flatnonzero((best >= floor - margin) & (np.abs(all_boxes - box).max(1) <= slack))
        errors = np.abs(all_scores[near] - row).max(1) / margin
        if not (errors <= 1).any():
            return Figures(
                OBJECTS, case, None, None, 0, f"object {number + 1} of {len(boxes)} is not one that the model finds"
            )
        matches.append(near[np.argmin(np.maximum(errors, np.abs(all_boxes[near] - box).max(1) / slack))])
        rivals = boxes[:number][scores[:number].argmax(1) == row.argmax()]
        if (_overlaps(box, rivals) > overlap + 1e-3).any():
            return Figures(OBJECTS, case, None, None, 0, f"object {number + 1} overlaps another of its class")
        # A small box's overlaps change much with the last bit of its coordinates.
        hidden = _overlaps(box, all_boxes) > overlap - 0.1 - 2e-3 / max(box[2:].min(), 1e-6)
        waiting &= ~(hidden & (all_scores[:, row.argmax()] >= best - 2 * margin) & (best <= row.max() + margin))
        waiting[near[errors <= 1]] &= np.abs(all_boxes[near[errors <= 1]] - box).max(1) > slack / 10
        waiting[matches[-1]] = False
    if waiting.any():
        return Figures(OBJECTS, case, None, None, 0, f"one with a confidence of {best[waiting].max():.3g} is missing")
    if not matches:
        return Figures(OBJECTS, case, None, 0.0, 0)
    got, want = np.hstack([scores, boxes]), np.hstack([all_scores, all_boxes])[matches]
    return compare(OBJECTS, case, got, want, min_snr - _FEW_OBJECTS)


def _overlaps(box: Array, others: Array) -> Array:
    """Intersection over union, for boxes given by centre and size."""
    reach = (box[2:] + others[:, 2:]) / 2 - np.abs(box[:2] - others[:, :2])
    shared = np.minimum(reach, np.minimum(box[2:], others[:, 2:])).clip(0).prod(1)
    return np.asarray(shared / np.maximum(box[2:].prod() + others[:, 2:].prod(1) - shared, 1e-30))
