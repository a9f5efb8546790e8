"""How a picture's pixels become the tensor that the source model reads or gives, and back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from mil_lower.graph.errors import InvalidError, about
from mil_lower.graph.types import Array

CHANNELS = {"RGB": 3, "BGR": 3, "GRAY": 1}
LAYOUTS = ("NCHW", "NHWC", "CHW", "HWC", "NHW", "HW")


def flatten(image: Image.Image) -> Image.Image:
    """The image in 8-bit grey or RGB, as it looks on a white page."""
    if image.mode in ("I", "F"):
        raise InvalidError("it has 32-bit or signed pixels, whose range is not known: save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # Pillow would clip these at 255.
        levels = np.asarray(image)
        levels = np.where(levels == image.info.get("transparency", -1), 65535, levels)
        return Image.fromarray(np.rint(levels / 257).astype(np.uint8))
    mode = "L" if Image.getmodebase(image.mode) == "L" else "RGB"
    if image.has_transparency_data:  # Dropping it would show the colour beneath, which is usually black.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


@dataclass
class Pixels:
    """The tensor is (pixel · scale − mean) / std, with pixels in 0..255 and the channels in `order`.

    A *picture* is a uint8 array, [height, width, 3] in RGB order or [height, width]. *Planes* are what the package's
    program reads: [1, channels, height, width] in `order`.
    """

    order: str
    layout: str  # Of the source's tensor.
    scale: float
    mean: list[float]
    std: list[float]
    default_side: int | None = None  # For an input with a range of sizes, if its default is not the smallest.
    floats: bool = False  # A grey output whose pixels are fp16 numbers of any size. Its pictures are float32.

    def __post_init__(self) -> None:
        if self.layout not in LAYOUTS or not len(self.mean) == len(self.std) == CHANNELS[self.order]:
            raise ValueError("the layout or the number of channels is wrong")
        if not all(number > 0 for number in (self.scale, *self.std)) or not np.isfinite(self.gain_and_bias).all():
            raise ValueError("the scale, mean or std is wrong")

    @property
    def mode(self) -> str:
        """Pillow's, for a picture."""
        return "L" if self.order == "GRAY" else "RGB"

    @property
    def gain_and_bias(self) -> tuple[Array, Array]:
        """The tensor is planes · gain + bias."""
        mean, std = (np.array(values, np.float64).reshape(1, -1, 1, 1) for values in (self.mean, self.std))
        return self.scale / std, -mean / std

    @property
    def permutation(self) -> tuple[int, ...]:
        """From planes to the tensor's axes, after the axes of size 1 that the tensor lacks."""
        return tuple("NCHW".index(axis) for axis in sorted("NCHW", key=self.layout.find))

    def tensor(self, planes: Array, dtype: Any) -> Array:
        gain, bias = self.gain_and_bias
        values = (planes * gain + bias).transpose(self.permutation)
        return np.ascontiguousarray(values.reshape(values.shape[-len(self.layout) :]), dtype)

    def levels(self, tensor: Array) -> Array:
        """The planes that would give `tensor`, not yet rounded."""
        gain, bias = self.gain_and_bias
        values = tensor.reshape((1,) * (4 - tensor.ndim) + tensor.shape).transpose(np.argsort(self.permutation))
        return np.asarray((values - bias) / gain)

    def nearest_planes(self, tensor: Array) -> Array:
        return self.levels(tensor) if self.floats else np.asarray(np.rint(self.levels(tensor)).clip(0, 255))

    def planes(self, picture: Any, name: str) -> Array:
        """From a picture or a PIL image."""
        if isinstance(picture, Image.Image) and not self.floats:
            with about(f"input '{name}'"):
                picture = flatten(picture).convert(self.mode)
        array = np.asarray(picture)
        if array.ndim < 2 or array.shape[2:] != (() if self.mode == "L" else (3,)):
            wanted = "[height, width]" if self.mode == "L" else "[height, width, 3] in RGB order"
            raise InvalidError(f"input '{name}' has pixels of shape {list(array.shape)}, expected {wanted}")
        return np.atleast_3d(array).transpose(2, 0, 1)[None, :: -1 if self.order == "BGR" else 1]

    def picture(self, planes: Array) -> Array:
        dtype = np.float32 if self.floats else np.uint8
        array = planes[0, :: -1 if self.order == "BGR" else 1].transpose(1, 2, 0).astype(dtype, order="C")
        return array[..., 0] if self.order == "GRAY" else array
