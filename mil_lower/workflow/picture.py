"""A picture as an input, and the outputs that only a picture has."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, get_args

from PIL import Image

from mil_lower.graph import dims
from mil_lower.graph.dims import Dim, Symbol
from mil_lower.graph.types import Type
from mil_lower.workflow.meanings import JudgedAs

Fit: TypeAlias = Literal["crop", "stretch", "pad", "keep", "unscaled"]
# Pillow's, and "linear", which is bilinear without antialiasing, as in OpenCV.
Filter: TypeAlias = Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos", "linear"]
Anchor: TypeAlias = Literal["centre", "top-left"]
Rounding: TypeAlias = Literal["down", "nearest", "half-up", "up"]  # The nearest to a half is the even one.
Size: TypeAlias = tuple[int, int]  # Width and height.

FITS, FILTERS = get_args(Fit), get_args(Filter)
ROUNDINGS: dict[Rounding, Callable[[float], int]] = {
    "down": math.floor,
    "nearest": round,
    "half-up": lambda number: math.floor(number + 0.5),
    "up": math.ceil,
}
_MOST_PIXELS = 2**26  # Of a picture that is scaled whole before it is cut.


class Placement(NamedTuple):
    """Where the whole picture lies, in the pixels of the input. What lies outside the input is cut off."""

    left: float
    top: float
    width: float
    height: float


@dataclass(frozen=True)
class Picture:
    """How a picture of any size is framed for an input. The input's `Pixels` say how it then becomes a tensor.

    | fit      | the picture is                                                                |
    | crop     | scaled until it covers the input, and cut to its centre                       |
    | stretch  | scaled to the input's width and height                                        |
    | pad      | scaled until it fits inside the input, and put on `fill`                      |
    | keep     | scaled by its own proportions, and stretched only if that size is not allowed |
    | unscaled | cut to its centre, or put on `fill` if it is too small                        |
    """

    fit: Fit = "crop"
    filter: Filter = "bicubic"
    # For crop and stretch, the share of the width and of the height that is kept. To scale to 256 and cut out 224 is
    # 0.875. Sizes and cuts then fall on whole pixels, as in transformers. Without it, a cut may fall within a pixel.
    share: list[float] | None = None
    fill: list[int] = field(default_factory=lambda: [0, 0, 0])  # Red, green and blue.
    anchor: Anchor = "centre"  # For pad.
    shortest: int | None = None  # For keep and pad, the length of the shorter side.
    longest: int | None = None  # The picture is made smaller if its longer side would be over this.
    # Or a width and a height, of which the picture is scaled to the one that changes it less. With neither this nor
    # `shortest`, keep leaves a picture at its own size.
    target: list[int] | None = None
    multiple: int = 1  # Both sides are then rounded to a multiple of this.
    # Of the sides for keep, of the shorter side for pad, and of what the others cut off at the left and the top. By
    # default it is the nearest for pad, and otherwise down.
    rounding: Rounding | None = None
    layout: str = "NCHW"  # Of the input's axes.

    def __post_init__(self) -> None:
        width, height = self.target or (1, 1)
        lengths = [size for size in (self.shortest, self.longest, self.multiple, width, height) if size is not None]
        across, down = self.share or (1, 1)
        if min(lengths) < 1 or not (0 < across <= 1 and 0 < down <= 1) or len(self.fill) != 3:
            raise ValueError(self)

    def tensors(self, name: str, given: Mapping[str, Any], types: Mapping[str, Type]) -> dict[str, Any]:
        """A PIL image, which must be grey or RGB, is framed. A tensor is taken as it is."""
        if isinstance(image := given[name], Image.Image):
            return {name: self.frame(image, self.input_size(image.size, types[name]))}
        return {name: image}

    def input_size(self, picture: Size, type: Type) -> Size:
        """Of the sizes that the input allows, the nearest to the one that this picture should have."""
        allowed = [type.shape[self.layout.index(axis)] for axis in "WH"]
        wanted = self.own_size(picture)
        limits = [[bound / side for bound in dims.bounds(dim)] for dim, side in zip(allowed, wanted, strict=True)]
        scale = min(max(1, *(low for low, _ in limits)), *(high for _, high in limits))
        width, height = (_nearest(dim, round(side * scale)) for dim, side in zip(allowed, wanted, strict=True))
        return (min(width, height),) * 2 if allowed[0] == allowed[1] else (width, height)

    def own_size(self, picture: Size) -> Size:
        """The size for an input that allows any."""
        (short, long), scale = sorted(picture), 1.0
        if self.shortest:
            is_long = self.longest and long / short * self.shortest > self.longest
            side = self.longest * short / long if self.longest and is_long else self.shortest
            short, long = (short, long) if round(side) == short else (round(side), int(side * long / short))
        elif self.target:
            scale = min(self.target[1] / picture[1], self.target[0] / picture[0], key=lambda one: abs(1 - one))
        short, long = (max(self._rounded(n * scale / self.multiple), 1) * self.multiple for n in (short, long))
        return (short, long) if picture[0] < picture[1] else (long, short)

    def place(self, picture: Size, size: Size) -> Placement:
        (width, height), (across, down) = picture, self.scaled_size(size)
        if self.fit == "crop" and self.share is None:
            scale = max(across / width, down / height)
            return Placement((across - width * scale) / 2, (down - height * scale) / 2, width * scale, height * scale)
        if self.fit == "crop":
            across, down = max(across, width * down // height), max(down, height * across // width)
        elif self.fit == "pad":
            width, height = self.own_size(picture) if self.shortest else picture
            scale = min(across / width, down / height, 1 if self.shortest else math.inf)
            across, down = (max(self._rounded(side * scale), 1) for side in (width, height))
            is_centred = self.anchor == "centre"
            left, top = ((size[0] - across) // 2, (size[1] - down) // 2) if is_centred else (0, 0)
            return Placement(left, top, across, down)
        elif self.fit == "unscaled":
            across, down = picture
        return Placement(-self._rounded((across - size[0]) / 2), -self._rounded((down - size[1]) / 2), across, down)

    def _rounded(self, number: float) -> int:
        return ROUNDINGS[self.rounding or ("nearest" if self.fit == "pad" else "down")](number)

    def scaled_size(self, size: Size) -> Size:
        """The size before the edges are trimmed."""
        across, down = self.share or (1, 1)
        return round(size[0] / across), round(size[1] / down)

    def frame(self, image: Image.Image, size: Size) -> Image.Image:
        left, top, width, height = self.place(image.size, size)
        if self.fit == "crop" and (self.share is None or width * height > _MOST_PIXELS):
            x, y = max(-left * image.width / width, 0), max(-top * image.height / height, 0)
            return self._resized(image, size, x, y)
        canvas = Image.new("RGB", size, tuple(self.fill)).convert(image.mode)
        canvas.paste(self._resized(image, (int(width), int(height))), (int(left), int(top)))
        return canvas

    def _resized(self, image: Image.Image, size: Size, x: float = 0, y: float = 0) -> Image.Image:
        """All but these margins."""
        box = (x, y, image.width - x, image.height - y)
        if self.filter != "linear":
            return image.resize(size, Image.Resampling[self.filter.upper()], box)
        # In floats, since Pillow would round down.
        bands = [
            band.convert("F").transform(size, Image.Transform.EXTENT, box, Image.Resampling.BILINEAR)
            for band in image.split()
        ]
        return Image.merge(image.mode, [band.point(lambda level: level + 0.5).convert("L") for band in bands])

    def __str__(self) -> str:
        """What an app should do to a picture."""
        if self.fit == "unscaled":
            return "cut a picture to its centre, without scaling it"
        action = {
            "crop": "scale a picture to cover the input, and cut it to its centre",
            "stretch": "stretch a picture to the input's size",
            "pad": f"scale a picture to fit inside the input, at the {self.anchor} of the colour {self.fill}",
            "keep": "keep a picture's proportions as nearly as the input's sizes allow",
        }[self.fit]
        shares = " by ".join(dict.fromkeys(f"{100 * share:.3g}%" for share in self.share or ()))
        details = [
            *([f"trimming the edges to keep the middle {shares}"] if min(self.share or [1]) < 1 else []),
            *([f"with a shorter side of {self.shortest}"] if self.shortest else []),
            *([f"with a width of {self.target[0]} or a height of {self.target[1]}"] if self.target else []),
            *([f"a longer side of at most {self.longest}"] if self.longest else []),
            *([f"in multiples of {self.multiple}"] if self.multiple > 1 else []),
        ]
        return f"{', '.join([action, *details])} ({self.filter})"


def _nearest(dim: Dim, wanted: int) -> int:
    if isinstance(dim, Symbol) and dim.choices:
        return min(dim.choices, key=lambda choice: abs(choice - wanted))
    low, high = dims.bounds(dim)
    return min(max(wanted, low), high)


@dataclass(frozen=True)
class Boxes:
    """A detector's scores for its candidates."""

    judged_as: ClassVar[JudgedAs] = "values"
    labels: list[str] = field(default_factory=list)
    suppressed: bool = True  # Of boxes that overlap, only the best is an object. DETR needs no such step.
    # If each class of a box may be an object, the most that are kept. Otherwise a box has only its best class.
    top_k: int | None = None


@dataclass(frozen=True)
class PictureFeatures:
    """A vector for each patch of a picture."""

    judged_as: ClassVar[JudgedAs] = "embedding"


@dataclass(frozen=True)
class NewPicture:
    """An output that is an image."""

    judged_as: ClassVar[JudgedAs] = "values"


@dataclass(frozen=True)
class Enlarged:
    """An image that is the input's, `scale` times as wide and high. Each pixel depends on those near it."""

    judged_as: ClassVar[JudgedAs] = "values"
    scale: int = 1
    multiple: int = 1  # A picture is first mirrored at its right and its bottom, up to the next multiple of this.

    def __post_init__(self) -> None:
        if min(self.scale, self.multiple) < 1:
            raise ValueError(self)


PictureMeaning: TypeAlias = Boxes | PictureFeatures | NewPicture | Enlarged
