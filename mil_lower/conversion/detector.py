"""Working out where a detector's outputs hold its boxes and scores.

Their shapes do not say whether boxes are in pixels or in 0..1, or whether scores are logits. So the model is run on a
photo, and its numbers decide what the user has not said.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from mil_lower.conversion.images import read_images
from mil_lower.conversion.interface import Interface
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph import dims
from mil_lower.graph.dims import Shape
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.ranges import interval
from mil_lower.graph.types import Array
from mil_lower.package.candidates import (
    FORMATS,
    SCORES,
    SLACK,
    Detector,
    misreadings,
    read_candidates,
    table_shape,
    with_candidates,
)
from mil_lower.package.pixels import Pixels
from mil_lower.package.stages import FEATURES
from mil_lower.samples import recordings
from mil_lower.workflow.picture import Boxes

_CHOICES = {
    "layout": ("yolo", "detr"),
    "format": tuple(FORMATS),
    "units": ("pixels", "relative"),
    "activation": ("none", "sigmoid", "softmax"),
    "background": ("first", "last"),
}
_SIDE = 640  # Of the photo, if the model takes several sizes.
_LARGEST_RELATIVE = 4  # A box may reach beyond the picture, but not this far.
_NEARLY_ALL = 0.9


class _Table(NamedTuple):
    """An output, and its numbers for the photo with a row for each candidate."""

    name: str
    transposed: bool
    rows: Array


def as_detector(source: Source, interface: Interface, asked: Any) -> tuple[Source, Interface]:
    """The model with its candidates as outputs, and the interface with its image and with how it was read."""
    settings = _read_settings(asked)
    function, graph = _only_function(source, interface)
    if not interface.images and settings.get("layout") == "yolo" and len(graph.inputs) == 1:
        interface = replace(interface, images={name: {} for name in graph.inputs})  # Ultralytics' models read 0..1.
    image, pixels = _only_image(graph, interface)
    photo = _photo(graph, image, pixels)
    (outputs,) = source.open_reference().run([Step("a photo", function, {image: photo})])

    classes = len(interface.labels)
    if settings.get("layout") == "yolo":
        boxes = scores = _yolo_table(graph, outputs, classes, settings)
        scoring, first = _yolo_scoring(scores.rows, classes, settings)
    else:
        boxes, scores = _separate_tables(graph, outputs, classes, settings)
        scoring, first = _separate_scoring(graph, scores, classes, settings)
    if dims.depends_on_data(dims.product(graph.outputs[boxes.name].shape)):
        raise UnsupportedError(f"the number of boxes in '{boxes.name}' depends on the picture: export it without NMS")
    format, in_pixels = _box_reading(boxes.rows[:, :4], scoring, settings)
    detector = Detector(
        classes, image, pixels.layout, boxes.name, scores.name, first, boxes.transposed, format, in_pixels, scoring
    )
    notes = _doubts(detector, read_candidates(detector, outputs, photo.shape), interface)
    presets = replace(source.presets, notes=[*source.presets.notes, *notes])
    # DETR's kin suppress nothing. Those with a sigmoid for each class keep as many objects as they have boxes.
    is_detr = settings.get("layout") == "detr"
    usual = Boxes(suppressed=not is_detr, top_k=len(boxes.rows) if is_detr and scoring == "sigmoid" else None)
    meaning = next((own for own in source.workflow.outputs.values() if isinstance(own, Boxes)), usual)
    workflow = replace(source.workflow, outputs={SCORES: replace(meaning, labels=list(interface.labels))})
    source = with_candidates(replace(source, presets=presets, workflow=workflow), detector)
    return source, replace(interface, detector=detector)


def _read_settings(given: Any) -> dict[str, str]:
    """From "yolo", "boxes=b,scores=s", or a mapping."""
    if isinstance(given, str):
        parts = (part.strip().partition("=") for part in given.split(","))
        given = dict((key.strip(), value.strip()) if equals else ("layout", key) for key, equals, value in parts)
    if not isinstance(given, Mapping):
        raise InvalidError(f"detector is {given!r}: expected 'yolo', 'detr' or {{'boxes': OUTPUT, 'scores': OUTPUT}}")
    settings = {key: str(value).lower() if key in _CHOICES else str(value) for key, value in given.items()}
    for key, value in settings.items():
        if key not in (*_CHOICES, "boxes", "scores"):
            raise InvalidError(f"a detector has no setting '{key}': there are boxes, scores, {', '.join(_CHOICES)}")
        if value not in _CHOICES.get(key, [value]):
            named = ", or name the outputs: boxes=OUTPUT,scores=OUTPUT" if key == "layout" else ""
            raise InvalidError(f"a detector's {key} is '{value}': give one of {', '.join(_CHOICES[key])}{named}")
    if "layout" not in settings and not {"boxes", "scores"} <= set(settings):
        raise InvalidError("a detector needs a layout, yolo or detr, or both outputs: boxes=OUTPUT,scores=OUTPUT")
    return settings


def _only_function(source: Source, interface: Interface) -> tuple[str, Graph]:
    function, graph = next(iter(source.functions.items()))
    if len(source.functions) > 1 or graph.states:
        raise UnsupportedError("a detector is a pipeline, which cannot have state or several functions")
    if not interface.labels:
        raise InvalidError("a detector needs the names of its classes: pass --labels FILE")
    if interface.classifier is not None:
        raise InvalidError("a package cannot be both a classifier and a detector: leave out --classifier")
    if interface.io == "fp16":
        raise InvalidError("Core ML's suppression gives only Float32 (rule V3): leave out --io fp16")
    return function, graph


def _only_image(graph: Graph, interface: Interface) -> tuple[str, Pixels]:
    images = read_images(graph, interface.images)
    if len(images) != 1 or not set(images) <= set(graph.inputs):
        raise InvalidError("a detector takes one image: pass --image INPUT, with the model's --mean and --std")
    ((name, pixels),) = images.items()
    if others := [other for other in graph.inputs if other != name]:
        raise InvalidError(f"Vision gives a detector only the picture: pass --fix {others[0]}=VALUE")
    if name in FEATURES:
        raise UnsupportedError(f"the pipeline needs the name '{name}' for a feature of its own: rename the input")
    return name, pixels


def _photo(graph: Graph, image: str, pixels: Pixels) -> Array:
    type = graph.inputs[image].type
    sizes = {
        symbol: min(symbol.choices or [min(max(_SIDE, symbol.low), symbol.high)], key=lambda size: abs(size - _SIDE))
        for symbol in dims.symbols(type.shape)
    }
    sides = dict(zip(pixels.layout, dims.substitute(type.shape, sizes), strict=True))
    picture = recordings.photo(sides["H"], sides["W"], len(pixels.mean))
    return pixels.tensor(pixels.planes(picture[..., 0] if pixels.order == "GRAY" else picture, image), type.dtype)


def _tables(graph: Graph, outputs: Mapping[str, Array], asked: str | None, widths: Shape) -> list[_Table]:
    """Each way to read an output as rows that have one of `widths`."""
    if asked is not None and asked not in graph.outputs:
        raise InvalidError(f"the model has no output '{asked}': its outputs are {', '.join(map(repr, graph.outputs))}")
    found = []
    for name, value in graph.outputs.items():
        if asked in (None, name) and value.dtype.kind == "f" and len(shape := table_shape(value.shape)) == 2:
            array = np.asarray(outputs[name], np.float64).reshape([n if isinstance(n, int) else -1 for n in shape])
            found += [_Table(name, False, array)] * (shape[1] in widths)
            found += [_Table(name, True, array.T)] * (shape[0] in widths)
    return found


def _listed(graph: Graph) -> str:
    return ", ".join(f"'{name}' is {value.type}" for name, value in graph.outputs.items())


def _yolo_table(graph: Graph, outputs: Mapping[str, Array], classes: int, settings: Mapping[str, str]) -> _Table:
    tables = _tables(graph, outputs, settings.get("boxes", settings.get("scores")), (4 + classes, 5 + classes, 6))
    # Only from YOLOv8 on does a candidate stand in a column, and those have no objectness.
    columns = [table for table in tables if table.transposed and table.rows.shape[1] == 4 + classes]
    rows = [table for table in tables if not table.transposed and table.rows.shape[1] - classes in (4, 5)]
    chosen = [table for table in tables if not table.transposed and _is_indexed(table.rows, classes)]
    if not (found := [*columns, *rows, *chosen]):
        raise InvalidError(
            f"with {classes:,} labels, YOLO's output is [1, {4 + classes}, boxes], [1, boxes, {5 + classes}] or "
            f"[1, boxes, 6], but {_listed(graph)}. Masks, key points and turned boxes cannot pass through the pipeline"
        )
    # If there happen to be about as many boxes as classes, the scores tell the axes apart.
    likely = [table for table in found if _is_indexed(table.rows, classes) or table.rows[:, 4:].max() <= 1 + SLACK]
    return (likely or found)[0]


def _is_indexed(rows: Array, classes: int) -> bool:
    """Whether each row is two corners, a score and a class, as from YOLOv10, YOLO26 or an export with NMS."""
    return rows.shape[1] == 6 and _are_corners(rows) and bool(np.isin(rows[:, 5].round(2), np.arange(classes)).all())


def _are_corners(rows: Array) -> bool:
    return bool(np.mean((rows[:, 2:4] >= rows[:, :2]).all(1)) > _NEARLY_ALL)


def _yolo_scoring(rows: Array, classes: int, settings: Mapping[str, str]) -> tuple[str, int]:
    """How the scores are computed, and the column of the first class."""
    plain = rows.shape[1] == 4 + classes and not _is_indexed(rows, classes)
    if "background" in settings or settings.get("activation") not in (None, "none", "sigmoid" if plain else None):
        raise InvalidError("this YOLO output takes no such activation or background: leave it out")
    if plain:
        return settings.get("activation", "none"), 4
    return ("index", 0) if _is_indexed(rows, classes) else ("objectness", 5)


def _separate_tables(
    graph: Graph, outputs: Mapping[str, Array], classes: int, settings: Mapping[str, str]
) -> tuple[_Table, _Table]:
    pairs = [
        (boxes, scores)
        for boxes in _tables(graph, outputs, settings.get("boxes"), (4,))
        for scores in _tables(graph, outputs, settings.get("scores"), (classes, classes + 1))
        if boxes.name != scores.name and boxes.transposed == scores.transposed and len(boxes.rows) == len(scores.rows)
    ]
    if not pairs:
        raise InvalidError(
            f"with {classes:,} labels, the boxes must be [1, boxes, 4] and the scores [1, boxes, {classes}], or "
            f"[1, boxes, {classes + 1}] with a class for no object, but {_listed(graph)}"
        )
    named = [(boxes, scores) for boxes, scores in pairs if "box" in boxes.name.lower()] or pairs
    if len({(boxes.name, scores.name) for boxes, scores in named}) > 1:
        raise InvalidError(f"several outputs fit, since {_listed(graph)}: add boxes=OUTPUT,scores=OUTPUT to --detector")
    return named[0]


def _separate_scoring(graph: Graph, scores: _Table, classes: int, settings: Mapping[str, str]) -> tuple[str, int]:
    """As `_yolo_scoring`. A softmax needs a class for no object, so logits without one get a sigmoid."""
    has_background, is_detr = scores.rows.shape[1] > classes, settings.get("layout") == "detr"
    low, high = interval(graph.outputs[scores.name]) if is_detr else (scores.rows.min(), scores.rows.max())
    are_logits = low < -SLACK or high > 1 + SLACK
    scoring = settings.get("activation", "none" if not are_logits else "softmax" if has_background else "sigmoid")
    if not has_background:
        if "background" in settings:
            raise InvalidError(f"there is a label for each class of '{scores.name}': leave out the background's")
        return scoring, 0
    winners = scores.rows.argmax(1)
    usual = "first" if np.mean(winners == 0) > 0.5 else "last" if np.mean(winners == classes) > 0.5 else None
    if (background := settings.get("background", "last" if is_detr else usual)) is None:
        raise InvalidError(
            f"'{scores.name}' has one class more than there are labels: "
            "if that is for no object, add background=first or background=last to --detector"
        )
    return scoring, int(background == "first")


def _box_reading(boxes: Array, scoring: str, settings: Mapping[str, str]) -> tuple[str, bool]:
    """The format of the boxes, and whether they are in pixels."""
    are_corners = scoring == "index" or ("layout" not in settings and _are_corners(boxes))
    largest = np.abs(boxes).max()
    in_pixels = largest > _LARGEST_RELATIVE if largest else settings.get("layout") == "yolo"
    units = settings.get("units", "pixels" if in_pixels else "relative")
    return settings.get("format", "xyxy" if are_corners else "cxcywh"), units == "pixels"


def _doubts(detector: Detector, candidates: Mapping[str, Array], interface: Interface) -> list[str]:
    """A misreading fails the package if that is run. Where it is not, this is all that the user hears of it."""
    scores = candidates[SCORES][:, : len(interface.labels)]
    return [f"Warning: on a photo, {problem}." for problem in misreadings(detector, candidates).values()] + [
        f"On a photo, nearly every box was {interface.labels[index]!r}. If that means no object, drop its label."
        for index in sorted({0, scores.shape[1] - 1})
        if np.mean(scores[:, index] > 0.5) > _NEARLY_ALL
    ]
