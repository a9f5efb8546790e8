"""The model description's features: checks inputs against them, and hands outputs over as Core ML does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from mil_lower.apple import Model_pb2
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.simulator.tensors import Array, TensorType

_IMAGE = Model_pb2.ImageFeatureType


def accept_inputs(
    features: Sequence[Model_pb2.FeatureDescription], types: Mapping[str, TensorType], inputs: Mapping[str, Any]
) -> dict[str, Array]:
    """Checks the caller's inputs against the features, and returns them as the arrays that the program takes."""
    names = [feature.name for feature in features]
    faults = [f"there is no input {name!r}" for name in inputs if name not in names]
    faults += [f"input {f.name!r} is missing" for f in features if f.name not in inputs and not f.type.isOptional]
    if faults:
        raise InvalidError(f"Wrong inputs: {'; '.join(faults)}. The package takes: {', '.join(names)}.")

    arguments = {}
    for feature in features:
        name, declared = feature.name, types[feature.name]
        if feature.type.HasField("imageType") and name in inputs:
            array = _accept_image(name, feature.type.imageType, inputs[name])
        elif feature.type.HasField("multiArrayType"):
            described = feature.type.multiArrayType
            array = fit_dtype(
                f"Input {name!r}", inputs[name] if name in inputs else _default(described), declared.dtype
            )
            _check_array_shape(name, described, array.shape)
        else:
            raise UnsupportedError(f"Input {name!r} must be an array or an image for the simulator to run.")
        if not declared.allows(array.shape):
            raise InvalidError(f"Input {name!r} has shape {array.shape}, but the program takes {declared.shape}.")
        arguments[name] = declared.hold(array)
    _check_pairing(features, arguments)
    return arguments


def fit_dtype(what: str, value: Any, dtype: np.dtype[Any]) -> Array:
    """`value` as an array of `dtype`. Raises if a number does not fit; `what` names the value in the message."""
    try:
        given = np.asarray(value)
    except ValueError as error:
        raise InvalidError(f"{what} is not an array: {error}") from error
    if given.dtype == dtype:
        return given
    if given.dtype.kind not in "biuf":
        raise InvalidError(f"{what} must hold real numbers ({dtype}), but holds {given.dtype}.")
    with np.errstate(all="ignore"):
        array = given.astype(dtype)
    lost = np.isinf(array) & np.isfinite(given) if dtype.kind == "f" else array != given
    if lost.any():
        raise InvalidError(f"{what} holds {given[lost][0]}, which does not fit its type {dtype}.")
    return array


def present_output(feature: Model_pb2.FeatureDescription, declared: TensorType | None, value: Any) -> Any:
    """A result in the form that Core ML would return it. Arrays are copied, so the caller may change them."""
    if declared is None:
        return value
    kind = feature.type.WhichOneof("Type")
    if kind in ("stringType", "int64Type", "doubleType"):
        if value.size != 1:
            raise InvalidError(f"Output {feature.name!r} is described as one value, but has shape {value.shape}.")
        return value.item()
    if kind == "imageType":
        return _present_image(feature.type.imageType, value[0])
    return np.atleast_1d(declared.copy_out(value))  # Core ML has no arrays of rank 0 (rule A5).


def _default(described: Any) -> Array:
    field = described.WhichOneof("defaultOptionalValue")
    return np.full(tuple(described.shape), getattr(described, field) if field else 0)


def _check_array_shape(name: str, described: Any, shape: tuple[int, ...]) -> None:
    if described.HasField("shapeRange"):
        _check_ranges(f"Input {name!r} has shape", shape, described.shapeRange.sizeRanges)
    else:
        allowed = _enumerated(described) or [tuple(described.shape)]
        _check_choices(f"Input {name!r} has shape", shape, allowed)


def _enumerated(described: Any) -> list[tuple[int, ...]]:
    return [tuple(option.shape) for option in described.enumeratedShapes.shapes]


def _check_choices(what: str, shape: tuple[int, ...], allowed: Sequence[tuple[int, ...]]) -> None:
    if shape not in allowed:
        raise InvalidError(f"{what} {shape}, but the package takes {' or '.join(map(str, dict.fromkeys(allowed)))}.")


def _check_ranges(what: str, shape: tuple[int, ...], ranges: Sequence[Any]) -> None:
    bounds = [(r.lowerBound, r.upperBound if r.upperBound >= 0 else np.inf) for r in ranges]
    if len(shape) != len(bounds) or not all(low <= n <= high for n, (low, high) in zip(shape, bounds, strict=True)):
        allowed = ", ".join(str(low) if low == high else f"{low}..{high}" for low, high in bounds)
        raise InvalidError(f"{what} {shape}, but the package takes ({allowed}).")


def _check_pairing(features: Sequence[Model_pb2.FeatureDescription], arguments: Mapping[str, Array]) -> None:
    """Several enumerated inputs must all take the shape at one index of their lists (rule A4)."""
    lists = {f.name: shapes for f in features if len(shapes := _enumerated(f.type.multiArrayType)) > 1}
    given = tuple(arguments[name].shape for name in lists)
    allowed = list(zip(*lists.values(), strict=False))
    if len(lists) > 1 and given not in allowed:
        raise InvalidError(
            f"Inputs {', '.join(lists)} have shapes {given}, but their enumerated shapes go together (rule A4): "
            f"{' or '.join(map(str, allowed))}."
        )


def _accept_image(name: str, described: Any, image: Any) -> Array:
    """Pixels as [1, channels, height, width], with channels in the declared order."""
    colour = described.colorSpace in (_IMAGE.RGB, _IMAGE.BGR)
    floats = described.colorSpace == _IMAGE.GRAYSCALE_FLOAT16
    if isinstance(image, Image.Image):
        modes = ("RGB", "RGBA") if colour else ("F",) if floats else ("L",)
        if image.mode not in modes:
            raise InvalidError(f"Input {name!r} is an image of mode {image.mode}. Pass image.convert({modes[0]!r}).")
        image = image.convert(modes[0])
    pixels = np.asarray(image)
    right_type = pixels.dtype == np.uint8 or (floats and pixels.dtype.kind == "f")
    if not right_type or pixels.ndim < 2 or pixels.shape[2:] != ((3,) if colour else ()):
        wanted = f"{'float' if floats else 'uint8'} array [height, width{', 3] in RGB order' if colour else ']'}"
        raise InvalidError(
            f"Input {name!r} takes a PIL image or a {wanted}, but was given {pixels.dtype} of shape {pixels.shape}."
        )

    what, size = f"Image {name!r} has height and width", pixels.shape[:2]
    if described.HasField("imageSizeRange"):
        _check_ranges(what, size, [described.imageSizeRange.heightRange, described.imageSizeRange.widthRange])
    else:
        _check_choices(what, size, [(s.height, s.width) for s in described.enumeratedSizes.sizes or [described]])
    planes = pixels.transpose(2, 0, 1) if colour else pixels[None]
    planes = planes[::-1] if described.colorSpace == _IMAGE.BGR else planes
    return planes[None].astype(np.float16 if floats else np.uint8, order="C")


def _present_image(described: Any, planes: Array) -> Image.Image:
    if described.colorSpace == _IMAGE.GRAYSCALE_FLOAT16:
        return Image.fromarray(planes[0].astype(np.float32))
    pixels = np.rint(planes).clip(0, 255).astype(np.uint8)
    if described.colorSpace == _IMAGE.GRAYSCALE:
        return Image.fromarray(pixels[0])
    return Image.fromarray((pixels[::-1] if described.colorSpace == _IMAGE.BGR else pixels).transpose(1, 2, 0))
