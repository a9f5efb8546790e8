"""Masks for taps and a box. The picture is encoded once, and each prompt costs only the decoder."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image

from mil_lower.answering.drawing import Drawing
from mil_lower.answering.looking import PictureTask, image_of
from mil_lower.answering.segmenting import mask_brief
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.workflow.maps import Canvas
from mil_lower.workflow.points import Masks, Points, Prompt


@dataclass(frozen=True)
class EncodedPicture:
    photo: Image.Image
    outputs: Mapping[str, Any] = field(repr=False)


class MaskGenerator(PictureTask[Masks]):
    _last: EncodedPicture | None = None
    _asked = Prompt()  # The last prompt, in the photo's pixels.

    def encode(self, picture: Any) -> EncodedPicture:
        """To pass in the place of the picture. The last one is kept, so taps on one picture need no such step."""
        photo = image_of(picture)
        if self._last is None or (self._last.photo.size, self._last.photo.tobytes()) != (photo.size, photo.tobytes()):
            self._last = EncodedPicture(photo, self.interpreter.run({self.input: photo.convert(self.pixels.mode)}))
        return self._last

    def answer(self, picture: Any, *, points: Any = None, labels: Any = None, box: Any = None) -> dict[str, Any]:
        """A few guesses at what is meant, such as a part and the whole. A label is 1 on the object and 0 off it."""
        photo = picture.photo if isinstance(picture, EncodedPicture) else image_of(picture)
        self._asked = asked = _prompt(points, labels, box, photo)
        size = self.medium.input_size(photo.size, self.interpreter.input_type(self.input))
        corner, extent = np.reshape(self.medium.place(photo.size, size), (2, 2))

        def moved(places: Any) -> Any:
            return np.reshape(places, (-1, 2)) * extent / photo.size + corner

        prompt = Prompt(moved(asked.points), asked.labels, asked.box if box is None else moved(asked.box).ravel())
        encoded = picture if isinstance(picture, EncodedPicture) else self.encode(photo)
        outputs = self.run({**encoded.outputs, next(iter(self.workflow.media(Points))): prompt})
        # transformers brings the logits to the input's size before it cuts the padding off.
        maps = [Canvas(size).show(one) if self.medium.fit == "pad" else one for one in outputs[self.output][0]]
        masks = [self.canvas(photo).show(one) > 0 for one in maps]
        return {"masks": masks, "scores": outputs[self.meaning.scores].ravel().tolist()}

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        taps, boxes = options.pop("points", ()), options.pop("boxes", [None])
        if len(boxes) > 1:
            raise InvalidError("the model takes one --box at a time")
        if not taps and boxes[0] is None:
            raise InvalidError("say which object is meant, with --point X,Y or --box LEFT,TOP,RIGHT,BOTTOM")
        prompt = {"points": [tap[:2] for tap in taps], "labels": [tap[2] for tap in taps], "box": boxes[0]}
        return super().from_command(texts, file, **prompt, **options)

    def brief(self, answer: Any) -> Any:
        return answer | {"masks": list(map(mask_brief, answer["masks"]))}

    def lines(self, answer: Any) -> list[str]:
        pairs = zip(answer["masks"], answer["scores"], strict=True)
        return [f"{score:.4f}  a mask of {mask.mean():.1%} of the picture" for mask, score in pairs]

    def draw(self, photo: Image.Image, answer: Any) -> Image.Image:
        """The mask with the best score, and the prompt."""
        drawing, best = Drawing(photo), int(np.argmax(answer["scores"]))
        drawing.masks([answer["masks"][best]], [""])
        if any(self._asked.box):
            drawing.box(self._asked.box, 1)
        for point, label in zip(self._asked.points, self._asked.labels, strict=True):
            drawing.points([point], 1 if label else 2)
        return drawing.picture


def _prompt(points: Any, labels: Any, box: Any, photo: Image.Image) -> Prompt:
    """A box is cut to the photo."""
    places = _numbers("points", () if points is None else points, 2, "a list of (x, y)")
    if not len(places) and box is None:
        raise InvalidError("say which object is meant, with points=[(x, y)] or box=(left, top, right, bottom)")
    if len(outside := places[((places < 0) | (places > photo.size)).any(1)]):
        x, y = outside[0]
        raise InvalidError(f"the point ({x:g}, {y:g}) is outside the picture, which is {photo.width}x{photo.height}")
    kinds = np.ones(len(places)) if labels is None else _numbers("labels", labels, 0, "a list of 0 and 1").ravel()
    if len(kinds) != len(places) or not np.isin(kinds, (0, 1)).all():
        raise InvalidError(f"labels is {labels!r}, but needs a 0 or a 1 for each point")
    found = Prompt(places.tolist(), kinds.astype(int).tolist())
    if box is None:
        return found
    corners = _numbers("box", box, 4, "(left, top, right, bottom)").clip(0, photo.size * 2)
    if len(corners) != 1 or not (corners[0, :2] < corners[0, 2:]).all():
        raise InvalidError(f"box is {box!r}, not the left, top, right and bottom of one box in the picture")
    return found._replace(box=corners[0].tolist())


def _numbers(name: str, given: Any, width: int, expected: str) -> Array:
    """As rows of that width, or of any for 0."""
    try:
        rows = np.atleast_2d(np.asarray(given, float))
    except (TypeError, ValueError):
        rows = np.full((1, 1), np.nan)
    if rows.ndim > 2 or not np.isfinite(rows).all() or (width and rows.size and rows.shape[1] != width):
        raise InvalidError(f"{name} is {given!r}, not {expected}")
    return rows.reshape(-1, width) if width else rows
