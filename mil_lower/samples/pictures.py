"""Picture files as arrays of the shape that an input takes. Each change made to fit is logged."""

from __future__ import annotations

import logging
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array, Type
from mil_lower.package.pixels import Pixels, flatten
from mil_lower.workflow.picture import Picture, Placement, Size

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".heic", ".heif", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".webp")
_PICTURE_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "HEIF")

_log = logging.getLogger("mil_lower")


def open_picture(source: Path | bytes) -> Image.Image:
    """From a file or its bytes: upright, and grey or RGB with 8 bits for each channel."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    try:
        with Image.open(BytesIO(source) if isinstance(source, bytes) else source, formats=_PICTURE_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
    except Image.DecompressionBombError as error:
        raise InvalidError(f"it is over the limit for a picture: {error}") from None
    except (OSError, SyntaxError, ValueError, EOFError, RuntimeError):
        raise InvalidError("it is not a PNG, JPEG or HEIC picture, or it is cut short") from None
    path = "the picture" if isinstance(source, bytes) else source
    if image.mode.startswith("I;16"):
        _log.warning("%s: its 16-bit pixels were rounded to 8 bits", path)
    elif image.has_transparency_data and np.asarray(image.convert("RGBA").getchannel("A")).min() < 255:
        _log.warning("%s: it has transparency, and was put on white", path)
    return flatten(image)


def read_picture(path: Path, type: Type, pixels: Pixels, picture: Picture) -> Array:
    """The source model's tensor for a picture, which is framed as the package records."""
    image = ready_to_frame(path, type, pixels, picture)
    framed = picture.frame(image, picture.input_size(image.size, type))
    return pixels.tensor(pixels.planes(framed, path.name), type.dtype)


def ready_to_frame(path: Path, type: Type, pixels: Pixels, picture: Picture) -> Image.Image:
    """The picture in the input's colours. Logs how it is going to be framed."""
    image = open_picture(path)
    if pixels.order == "GRAY" and image.mode != "L":
        _log.warning("%s: it was turned to grey", path)
    size = picture.input_size(image.size, type)
    if (placed := picture.place(image.size, size)) != (0, 0, *image.size) or size != image.size:
        is_cut, is_padded = placed.width > size[0] or placed.height > size[1], placed[2:] != size
        is_stretched = picture.fit in ("stretch", "keep") and not _has_proportions(image.size, placed)
        steps = [] if placed[2:] == image.size else ["stretched" if is_stretched else "scaled"]
        steps += ["cut to the centre"] if is_cut else ["padded"] if is_padded else []
        _log.warning("%s: it was %s, from %dx%d to %dx%d", path, " and ".join(steps), *image.size, *size)
    return image.convert(pixels.mode)


def _has_proportions(size: Size, placed: Placement) -> bool:
    """To within a pixel."""
    return abs(placed.width * size[1] - placed.height * size[0]) <= max(size)
