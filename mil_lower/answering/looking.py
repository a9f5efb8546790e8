"""A picture, in any form that a user has it in, and what the tasks that read one have in common."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from PIL import Image, ImageOps

from mil_lower.answering.options import refuse_url
from mil_lower.answering.task import Task
from mil_lower.graph.errors import InvalidError, about
from mil_lower.package.pixels import Pixels, flatten
from mil_lower.samples.files import require_file
from mil_lower.samples.pictures import open_picture, ready_to_frame
from mil_lower.workflow.maps import Canvas
from mil_lower.workflow.picture import Picture

Out = TypeVar("Out")


def image_of(given: Any) -> Image.Image:
    """Upright, and grey or RGB."""
    refuse_url(given)
    if isinstance(given, str | os.PathLike):
        with about(given):
            require_file(path := Path(given).expanduser())
            return open_picture(path)
    if isinstance(given, bytes | bytearray | memoryview):
        with about("the bytes"):
            return open_picture(bytes(given))
    with about("the picture"):
        image = given if isinstance(given, Image.Image) else _from_array(given)
        if not image.width or not image.height:
            raise InvalidError("it has no pixels")
        try:
            return flatten(ImageOps.exif_transpose(image))
        except (OSError, ValueError) as error:  # Pillow reads a file's pixels only now.
            raise InvalidError(f"its pixels cannot be read: {error}") from None


def _from_array(given: Any) -> Image.Image:
    if not hasattr(given, "__array__"):
        raise InvalidError(f"it must be a PIL image, a path, a file's bytes or an array, not {type(given).__name__}")
    array = np.asarray(given)
    if array.ndim == 3 and array.shape[0] in (1, 3) and array.shape[2] not in (1, 3, 4):
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (1,), (3,), (4,)):
        raise InvalidError(
            f"it is {array.dtype}{list(array.shape)}, but must be uint8 [height, width] or [height, width, 3 or 4]"
        )
    return Image.fromarray(array[..., 0] if array.shape[2:] == (1,) else array)


class PictureTask(Task[Picture, Out]):
    is_framed = True  # Otherwise the task cuts the picture up itself.

    def __call__(self, inputs: Any = None, *, images: Any = None, **options: Any) -> Any:
        options.pop("timeout", None)  # It is for URLs.
        return super().__call__(images if inputs is None else inputs, **options)

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        if texts or file is None:
            return super().from_command(texts, file)
        if not self.is_framed:
            return self(file, **options)
        with about(file):
            require_file(path := Path(file).expanduser())
            image = ready_to_frame(path, self.interpreter.input_type(self.input), self.pixels, self.medium)
        return self(image, **options)

    def lines(self, answer: Any) -> list[str]:
        """No lines, since `mil-lower run` prints the outputs themselves."""
        return []

    def draw(self, photo: Image.Image, answer: Any) -> Image.Image | None:
        """What `mil-lower run -o out.png` saves. None leaves that to the package's outputs."""
        return None

    def canvas(self, photo: Image.Image) -> Canvas:
        """For the maps that the model gives of this photo."""
        size = self.medium.input_size(photo.size, self.interpreter.input_type(self.input))
        return Canvas.of(photo.size, self.medium, size)

    @property
    def pixels(self) -> Pixels:
        return next(port.image for port in self.signature.inputs if port.image)

    @property
    def is_one_vector(self) -> bool:
        port = next(port for port in self.signature.outputs if port.name == self.output)
        sizes = [size for size in port.shape if size != 1]
        return np.dtype(port.dtype).kind == "f" and len(sizes) <= 1 and all(isinstance(n, int) for n in sizes)

    def look(self, given: Any, **others: Any) -> Mapping[str, Any]:
        """The outputs for a picture."""
        return self.run({self.input: image_of(given).convert(self.pixels.mode), **others})
