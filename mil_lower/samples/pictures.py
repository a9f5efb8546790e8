"""Picture files as arrays of the shape that an input takes. Each change made to fit is logged."""

from __future__ import annotations

import logging
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mil_lower.graph import dims
from mil_lower.graph.dims import Dim, Symbol
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array, Type
from mil_lower.package.pixels import Pixels, flatten
from mil_lower.workflow.picture import Picture

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".heic", ".heif", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_PICTURE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF")

_log = logging.getLogger("mil_lower")


def open_picture(path: Path) -> Image.Image:
    """Upright, and grey or RGB with 8 bits for each channel."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    try:
        with Image.open(path, formats=_PICTURE_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError as error:
        raise InvalidError(f"it is over the limit for a picture: {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError):
        raise InvalidError("it is not a PNG, JPEG or HEIC picture, or it is cut short") from None
    if image.mode.startswith("I;16"):
        _log.warning("%s: its 16-bit pixels were rounded to 8 bits", path)
    elif image.has_transparency_data and np.asarray(image.convert("RGBA").getchannel("A")).min() < 255:
        _log.warning("%s: it has transparency, and was put on white", path)
    return flatten(image)


def read_picture(path: Path, type: Type, pixels: Pixels, picture: Picture) -> Array:
    """The source model's tensor for a picture, which is scaled and cut or stretched if its size is not allowed."""
    image = open_picture(path)
    if pixels.order == "GRAY" and image.mode != "L":
        _log.warning("%s: it was turned to grey", path)
        image = image.convert("L")

    wanted = [type.shape[pixels.layout.index(axis)] for axis in "WH"]
    shrink = min(1, *(dims.bounds(size)[1] / found for size, found in zip(wanted, image.size, strict=True)))
    width, height = (_nearest(size, round(found * shrink)) for size, found in zip(wanted, image.size, strict=True))
    if wanted[0] == wanted[1]:
        width = height = min(width, height)
    if (width, height) != image.size:
        fitted = "stretched" if picture.stretched else "scaled and cut to the centre"
        how = "scaled" if width * image.height == height * image.width else fitted
        _log.warning("%s: it was %s, from %dx%d to %dx%d", path, how, *image.size, width, height)
        fit = Image.Image.resize if picture.stretched else ImageOps.fit
        image = fit(image, (width, height), Image.Resampling.BICUBIC)
    return pixels.tensor(pixels.planes(image, path.name), type.dtype)


def _nearest(size: Dim, found: int) -> int:
    if isinstance(size, Symbol) and size.choices:
        return min(size.choices, key=lambda choice: abs(choice - found))
    low, high = dims.bounds(size)
    return min(max(found, low), high)
