"""Arrays on their way between the source's types and the package's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from mil_lower.graph import dims
from mil_lower.graph.binding import parse_dim
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.feeds import check_feeds, convert_exactly
from mil_lower.graph.types import COMPLEX64, FLOAT16, FLOAT32, INT32, Array, DType, Type
from mil_lower.package.digits import from_digits, to_digits
from mil_lower.package.manifest import Port, Signature


def carried_dtype(dtype: DType) -> DType:
    return dtype if dtype == FLOAT16 else FLOAT32 if dtype.kind in "fc" else INT32


def input_types(signature: Signature) -> dict[str, Type]:
    """The inputs as the source declares them. A dim that is a formula is left to the runtime to check."""
    named = tuple(signature.dims.items())
    return {port.name: _type(port.dtype, tuple(port.shape), named) for port in signature.inputs}


@dims.cached
def _type(dtype: str, shape: tuple[int | str, ...], named: tuple[tuple[str, str], ...]) -> Type:
    known = {name: parse_dim(name, sizes) for name, sizes in named}
    return Type(np.dtype(dtype), tuple(n if isinstance(n, int) else known.get(n, dims.dim(n)) for n in shape))


def source_inputs(signature: Signature, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """The inputs checked, as the source model reads them. An image input takes a picture or the source's tensor."""
    given = dict(inputs)
    for port in signature.inputs:
        if port.image and _is_picture(port, picture := given.get(port.name)):
            given[port.name] = port.image.tensor(port.image.planes(picture, port.name), port.dtype)
    return check_feeds(input_types(signature), given)


def program_inputs(signature: Signature, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """The inputs as the package's program reads them, under its names. An image is float32 planes."""
    arrays = source_inputs(signature, inputs)
    packed = {port.feature: pack(port, arrays[port.name]) for port in signature.inputs}
    if signature.integers:
        signature.integers.check(arrays)
    return packed | ({signature.filler: np.zeros(1, FLOAT32)} if signature.filler else {})


def pack_inputs(signature: Signature, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The inputs as a runtime takes them, under the package's names. An image is a picture."""
    packed = program_inputs(signature, inputs)
    return packed | {port.feature: port.image.picture(packed[port.feature]) for port in signature.inputs if port.image}


def _is_picture(port: Port, given: Any) -> bool:
    if not isinstance(given, np.ndarray) or given.dtype != np.uint8:
        return isinstance(given, Image.Image)
    return port.dtype != "uint8" or given.ndim != len(port.shape)


def unpack_outputs(signature: Signature, outputs: Mapping[str, Any]) -> dict[str, Any]:
    found = {}
    for port in signature.outputs:
        array = unpack(port, outputs[port.feature])
        for axis, feature in port.counts.items():
            array = array.take(np.arange(int(outputs[feature].item())), int(axis))
        found[port.name] = array
    if classifier := signature.classifier:
        found |= {name: outputs[name] for name in (classifier.label, classifier.probabilities) if name in outputs}
    return found


def pack(port: Port, array: Array) -> Array:
    if port.image:
        levels = port.image.levels(array)
        planes: Array = np.rint(levels).clip(0, 255).astype(FLOAT32, order="C")
        if not (np.abs(levels - planes) < 0.25).all():  # Room for a tensor that was rounded to fp16.
            raise InvalidError(
                f"input '{port.name}' is an image, and no picture gives this tensor: its pixels would be "
                f"{levels.min():.4g} to {levels.max():.4g}, and must be whole numbers in 0..255. Pass a picture"
            )
        return planes
    if array.dtype == COMPLEX64:
        array = np.ascontiguousarray(array).view(FLOAT32)
    array = convert_exactly(array, FLOAT16 if port.half else carried_dtype(array.dtype), f"input '{port.name}'")
    return _reshaped(to_digits(array, port.digits) if port.digits else array, port.shape, port.carried)


def unpack(port: Port, array: Array | Image.Image) -> Array:
    if port.image:
        planes = port.image.planes(array, port.name) if isinstance(array, Image.Image) else array
        return port.image.tensor(planes, port.dtype)
    array = from_digits(np.asarray(array), port.digits) if port.digits else np.asarray(array)
    if np.dtype(port.dtype) != COMPLEX64:
        return _reshaped(array, port.carried, port.shape).astype(port.dtype, copy=False)
    return _reshaped(np.ascontiguousarray(array, FLOAT32).view(COMPLEX64), port.carried, port.shape)


def _reshaped(array: Array, before: Sequence[int | str], after: Sequence[int | str]) -> Array:
    """Only fixed dims are ever merged, so the flexible ones keep their order."""
    flexible = iter([size for size, declared in zip(array.shape, before, strict=False) if isinstance(declared, str)])
    return array.reshape([size if isinstance(size, int) else next(flexible) for size in after])
