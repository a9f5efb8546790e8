"""Resizing: each axis in turn is read at evenly spaced positions.

Positions are worked out in fp32 whatever the data's dtype, in ONNX Runtime's order of operations, because the nearest
element can turn on the last bit.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mil_lower.graph import dims
from mil_lower.graph.composite import composite
from mil_lower.graph.constants import constant, known
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim, Shape
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.ops.elementwise import cast, ceil, floor, maximum, minimum, where
from mil_lower.graph.ops.indexing import take
from mil_lower.graph.ops.shapes import arange, reshape
from mil_lower.graph.scaling import scales
from mil_lower.graph.timing import Way, always
from mil_lower.graph.traits import OPAQUE, Traits
from mil_lower.graph.types import FLOAT32, INT32, Type

REACH = {"nearest": 0, "linear": 1, "cubic": 2}  # How many elements on each side a result is made from.
_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "floor": floor,
    "ceil": ceil,
    "round_prefer_floor": lambda position: ceil(position - 0.5),
    "round_prefer_ceil": lambda position: floor(position + 0.5),
}
_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)


@dataclass(frozen=True)
class Sampling:
    """How to resize, in the terms of ONNX's Resize."""

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_a: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    outside: float = 0  # What a crop holds beyond the input.

    def __post_init__(self) -> None:
        for given, choices in ((self.mode, REACH), (self.coordinates, _COORDINATES), (self.rounding, _ROUNDINGS)):
            if given not in choices:
                raise UnsupportedError(f"mode '{given}' is not one of {', '.join(choices)}")


@dataclass(frozen=True)
class Stretch:
    """What is done to one axis. Without a `scale`, it is the ratio of the sizes. `crop` is in fractions of the axis."""

    scale: Any = None  # Each is a number. Only inside `resize_by` may it be a value.
    crop: tuple[Any, Any] = (0, 1)

    def changes(self, before: Dim, after: Dim) -> bool:
        if any(isinstance(part, Value) for part in (self.scale, *self.crop)):
            return True
        return not dims.same(before, after) or self.scale not in (None, 1) or self.crop != (0, 1)


def as_float(size: Dim) -> Value:
    return cast(size, FLOAT32)


def settled(value: Value) -> Value:
    """A table as one constant, if nothing in it waits for run time."""
    array = known(value)
    return value if array is None else constant(array)


def cubic_weight(distance: Value, a: float) -> Value:
    """Keys' cubic convolution kernel."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return where(distance <= 1, near, where(distance < 2, far, 0))


def _number(given: Value | float) -> Value:
    return cast(given, FLOAT32) if isinstance(given, Value) else constant(given, FLOAT32)


def _scale(before: Dim, after: Dim, stretch: Stretch) -> Value:
    return as_float(after) / as_float(before) if stretch.scale is None else _number(stretch.scale)


def source_positions(before: Dim, after: Dim, stretch: Stretch, coordinates: str) -> Value:
    """Where each element of the result lies in the input."""
    steps, scale = cast(arange(after), FLOAT32), _scale(before, after, stretch)
    last, gaps = as_float(before - 1), as_float(dims.maximum(after - 1, 1))
    if coordinates == "asymmetric":
        return steps / scale
    if coordinates == "tf_half_pixel_for_nn":
        return (steps + 0.5) / scale
    if coordinates == "align_corners":
        return steps * last / gaps
    if coordinates == "tf_crop_and_resize":
        start, end = map(_number, stretch.crop)
        return where(as_float(after) > 1, start * last + steps * (end - start) * last / gaps, (start + end) / 2 * last)
    if coordinates == "half_pixel_symmetric":
        offset = as_float(before) / 2 * (1 - as_float(after) / (scale * as_float(before)))
        return offset + (steps + 0.5) / scale - 0.5
    centres = (steps + 0.5) / scale - 0.5
    return centres if coordinates == "half_pixel" else centres * as_float(dims.minimum(after - 1, 1))


def _indices(places: Value, length: Dim) -> Value:
    return settled(cast(minimum(maximum(places, 0), as_float(length - 1)), INT32))


def nearest_indices(before: Dim, after: Dim, stretch: Stretch, how: Sampling) -> Value:
    return _indices(_ROUNDINGS[how.rounding](source_positions(before, after, stretch, how.coordinates)), before)


def _interpolate(x: Value, axis: int, after: Dim, stretch: Stretch, how: Sampling) -> Value:
    before, reach = x.shape[axis], REACH[how.mode]
    positions = source_positions(before, after, stretch, how.coordinates)[:, None]
    if how.antialias:  # The kernel widens by as much as the axis shrinks.
        if isinstance(stretch.scale, Value):
            raise UnsupportedError("antialiasing needs constant scales: give the sizes instead")
        if stretch.scale is None and dims.bounds(before)[1] >= dims.UNBOUNDED:
            raise UnsupportedError(f"antialiasing needs an upper bound on the size {dims.describe(before)}")
        least = stretch.scale or max(dims.bounds(after)[0], 1) / dims.bounds(before)[1]
        reach = math.ceil(reach / min(least, 1))
    places = floor(positions) + constant(range(1 - reach, reach + 1), FLOAT32)
    distance = abs(places - positions)
    if how.antialias:
        distance = distance * minimum(_scale(before, after, stretch), 1)
    weights = cubic_weight(distance, how.cubic_a) if how.mode == "cubic" else maximum(1 - distance, 0)
    if how.exclude_outside:
        weights = where((places >= 0) & (places < as_float(before)), weights, 0)
    if how.exclude_outside or how.antialias:
        weights = weights / maximum(weights.sum(1, keepdims=True), 1e-30)
    weights = reshape(cast(weights, x.dtype), (*weights.shape, *[1] * (x.ndim - axis - 1)))
    return (take(x, _indices(places, before), axis, wraps=False) * settled(weights)).sum(axis + 1)


def _resize_type(x: Type, *, shape: Shape, stretches: tuple[Stretch, ...], how: Sampling) -> Type:
    if not len(x.shape) == len(shape) == len(stretches) or any(dims.at_most(size, -1) for size in shape):
        raise InvalidError(f"it cannot be resized to {dims.show(shape)}")
    if how.mode != "nearest" and x.dtype.kind != "f":
        raise UnsupportedError(f"{how.mode} resizing takes only floats: cast the input first")
    return Type(x.dtype, shape)


@composite(
    infer=_resize_type,
    traits=Traits(
        scaling=scales("a -> a", when=lambda node: node.attrs["how"].outside == 0), streams=always(Way.RESIZES)
    ),
)
def resize(x: Value, shape: Shape, stretches: tuple[Stretch, ...], how: Sampling) -> Value:
    return _resized(x, shape, stretches, how)


def _resized(x: Value, shape: Shape, stretches: Sequence[Stretch], how: Sampling) -> Value:
    inside: Any = None
    for axis in reversed(range(x.ndim)):
        before, after, stretch = x.shape[axis], shape[axis], stretches[axis]
        if not stretch.changes(before, after):
            continue
        if how.mode == "nearest":
            x = take(x, nearest_indices(before, after, stretch, how), axis, wraps=False)
        else:
            x = _interpolate(x, axis, after, stretch, how)
        if how.coordinates == "tf_crop_and_resize":
            positions = source_positions(before, after, stretch, how.coordinates)
            within = settled((positions >= 0) & (positions <= as_float(before - 1)))
            within = reshape(within, (after, *[1] * (x.ndim - axis - 1)))
            inside = within if inside is None else inside & within
    return x if inside is None else where(inside, x, constant(how.outside, x.dtype))


@composite(needs_fp32=True, traits=Traits(coordinates=lambda node: [1]))
def resize_by(
    x: Value,
    settings: Value,
    shape: Shape,
    stretches: tuple[Stretch, ...],
    places: tuple[tuple[int, int], ...],
    how: Sampling,
) -> Value:
    """`resize` with some numbers of the stretches given at run time, by the vector `settings`.

    For each of its elements, `places` has the axis, and 0 for the scale, 1 for the crop's start or 2 for its end.
    """
    numbers = [[stretch.scale, *stretch.crop] for stretch in stretches]
    for index, (axis, which) in enumerate(places):
        numbers[axis][which] = settings[index]
    _resize_type(x.type, shape=shape, stretches=stretches, how=how)
    return _resized(x, shape, [Stretch(scale, (start, end)) for scale, start, end in numbers], how)


@composite(needs_fp32=True, traits=OPAQUE)
def scaled_size(size: Value, scale: Value) -> Value:
    """⌊size·scale⌋, with the product rounded to fp32 first."""
    return cast(floor(cast(size, FLOAT32) * cast(scale, FLOAT32)), INT32)
