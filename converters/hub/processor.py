"""What a checkpoint's image processor does to a picture.

There are dozens of image processors, each with flags of its own. So we do not read the flags: we run the processor
on test pictures, work out from its results what it does, and refuse it if an image input cannot do the same.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from PIL import Image

from mil_lower.converters.checkpoint.files import CONFIG, Files
from mil_lower.converters.hub.framing import SIDE, Framing, find_framing
from mil_lower.converters.hub.loading import blaming, load_processor, refuse_own_code
from mil_lower.converters.hub.tasks import is_timm
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import Array

PROCESSOR = "preprocessor_config.json"
_WIDE = 1210  # Of a test picture that shows any padding.
_DIGITS = 6  # The processor computes in float32.
_TOLERANCE = 0.05  # In levels of a pixel.
_PLAIN = 0.9  # This share of the pixels is the picture's or the padding's. Resizing may blend the two where they meet.
_NOT_LINEAR = "it does more to a pixel than scale and shift it"


def load_image_processor(files: Files) -> Any:
    is_stored = any((files.folder / name).is_file() for name in (PROCESSOR, "processor_config.json"))
    if not is_stored and not is_timm(files.read_json(CONFIG) or {}):
        raise InvalidError(f"it has no {PROCESSOR}, which gives the size and the normalisation of its pictures")
    refuse_own_code(files, PROCESSOR)
    return load_processor("AutoImageProcessor", files.folder, "image processor")


class PictureProcessor:
    """`keywords` go to each call. With `unpads`, the padding that the processor's mask hides is left out."""

    def __init__(
        self, processor: Any, config: Any, keywords: Mapping[str, Any] | None = None, unpads: bool = False
    ) -> None:
        self.processor, self.name = processor, type(processor).__name__.removesuffix("Pil")
        channels, *_ = (getattr(config, "pretrained_cfg", None) or {}).get("input_size", [3])  # timm's.
        self.mode = "L" if getattr(config, "num_channels", channels) == 1 else "RGB"
        self._keywords, self._unpads = keywords or {}, unpads

    def results(self, pixels: Array) -> Any:
        """All that the processor gives for [height, width, 3]."""
        with blaming(f"its {self.name} fails"):
            return self.processor(Image.fromarray(pixels.astype(np.uint8)).convert(self.mode), **self._keywords)

    def run(self, pixels: Array) -> Array:
        """From [height, width, 3] to [channels, height, width]."""
        results = self.results(pixels)
        tensor = np.array([np.asarray(one) for one in results.get("pixel_values", ())], np.float64)
        # Sizes are for the post-processing, and a mask that hides nothing is the model's default.
        others = [name for name in results if name not in ("pixel_values", "pixel_mask") and not name.endswith("sizes")]
        if any(len(results[name]) for name in others) or tensor.shape[:-2] not in ((1, 1), (1, 3)):
            raise self.refusal(f"it gives {', '.join(results)}, and not just one picture")
        if self._unpads:
            mask = np.asarray(results["pixel_mask"][0]).astype(bool)
            tensor = tensor[:, :, mask.any(1)][..., mask.any(0)]
        return np.asarray(tensor[0])

    def flat(self, colour: Any, height: int = SIDE, width: int = SIDE) -> Array:
        return self.run(np.broadcast_to(colour, (height, width, 3)))

    def refusal(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"an image input cannot do what its {self.name} does: {reason}. "
            "Load the model yourself and give the module to mil_lower.convert"
        )

    @cached_property
    def _black_and_white(self) -> tuple[Array, Array]:
        black, white = (self.flat(level) for level in (0, 255))
        inside = (white != black).all(0)
        if not inside.any() or not (white > black)[:, inside].all():
            raise self.refusal(_NOT_LINEAR)
        return np.median(black[:, inside], 1), np.median(white[:, inside], 1)

    def _levels(self, tensor: Array) -> Array:
        """The processor's result, back in 0..255."""
        black, white = (level[:, None, None] for level in self._black_and_white)
        return np.asarray(255 * (tensor - black) / (white - black))

    @cached_property
    def _fill(self) -> Array | None:
        """The nearest levels to those of any padding, in the order of the model's channels."""
        black, white = (self._levels(self.flat(level, width=_WIDE))[:, -1, -1] for level in (0, 255))
        return np.rint(black).clip(0, 255) if np.abs(white - black).max() < _TOLERANCE else None

    @cached_property
    def _order(self) -> str:
        colour = np.array([200, 90, 30] if self.mode == "RGB" else [90, 90, 90])
        found = self._levels(self.flat(colour, width=_WIDE)).T
        orders = {"RGB": colour, "BGR": colour[::-1]} if found.shape[-1] == 3 else {"GRAY": colour[:1]}
        for order, want in orders.items():
            is_plain = np.abs(found - want).max(-1) < _TOLERANCE
            is_padding = self._fill is not None and np.abs(found - self._fill).max(-1) <= 0.5 + _TOLERANCE
            if is_plain.any() and np.mean(is_plain | is_padding) >= (1 if self._fill is None else _PLAIN):
                return order
        raise self.refusal(_NOT_LINEAR)

    def image_settings(self) -> dict[str, Any]:
        """The colour order, and the mean and std with which the result is (pixel / 255 − mean) / std."""
        return image_settings(self._order, *self._black_and_white)

    @property
    def warning(self) -> str:
        return f"Warning: {self.name} frames a picture in a way of its own. The nearest framing was recorded."

    def framing(self) -> Framing:
        def process(grey: Image.Image) -> Array:
            return np.asarray(self._levels(self.run(np.asarray(grey.convert("RGB"))))[0])

        fill = None if self._fill is None else np.broadcast_to(self._fill, 3).astype(int).tolist()
        picture, is_exact = find_framing(process, getattr(self.processor, "size", None), fill and fill[0])
        if fill and picture.fit != "keep":
            picture = replace(picture, fill=fill[:: -1 if self._order == "BGR" else 1])
        return Framing(picture, is_exact)


def image_settings(order: str, black: Array, white: Array) -> dict[str, Any]:
    """From what the processor makes of those two, in each channel."""
    std = 1 / (white - black)
    return {"order": order, "scale": 1 / 255, "mean": _rounded(-black * std), "std": _rounded(std)}


def _rounded(numbers: Array) -> list[float]:
    return [float(f"{number:.{_DIGITS}g}") + 0.0 for number in numbers]
