"""The signature and the workflow of any package's function, whichever tool made it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import Any

from mil_lower.apple import Model_pb2
from mil_lower.graph.dims import UNBOUNDED
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.streaming.schedule import Stream
from mil_lower.graph.types import with_dim
from mil_lower.package.manifest import Port, Signature
from mil_lower.package.pixels import Pixels
from mil_lower.package.reading import SavedPackage
from mil_lower.package.records import Record
from mil_lower.package.stages import suppression_of
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.picture import Fit, Picture
from mil_lower.workflow.stages import Call

_ARRAY, _IMAGE = Model_pb2.ArrayFeatureType, Model_pb2.ImageFeatureType
_DTYPES = {_ARRAY.FLOAT16: "float16", _ARRAY.DOUBLE: "float64", _ARRAY.INT8: "int8", _ARRAY.INT32: "int32"}


def function_of(package: SavedPackage, name: str | None = None) -> str:
    """`name` is of a function, or of one of several models, which stands for its first. None is the default."""
    models = package.manifest.models if package.manifest else []
    firsts = {record.name: record.workflow.functions[0] for record in models if record.name}
    if name and name not in (*firsts, *package.program.descriptions) and firsts.keys() - firsts.values():
        raise InvalidError(f"the package has no model or function '{name}': its models are {', '.join(firsts)}")
    return package.program.describe(firsts.get(name or "", name))[0]


def record_of(package: SavedPackage, function: str | None = None) -> Record:
    """Of the model that has this function. For another tool's package, what its description tells."""
    name = function_of(package, function)
    if package.manifest:
        return package.manifest.record_of(name)
    fit: Fit = "crop" if suppression_of(package.spec) is None else "stretch"
    images = {port.name: port.image for port in signature_of(package, name).inputs if port.image}
    return Record(Workflow([Call(name)], {key: Picture(fit, layout=image.layout) for key, image in images.items()}))


def framings_of(package: SavedPackage) -> dict[tuple[str, str], Picture]:
    """By function, and by the package's name for the input."""
    found: dict[tuple[str, str], Picture] = {}
    for function in package.program.descriptions:
        with suppress(UnsupportedError):  # Another tool's package, with an input that is no array or image.
            media = record_of(package, function).workflow.media(Picture)
            inputs = signature_of(package, function).inputs
            found |= {(function, port.feature): media[port.name] for port in inputs if port.name in media}
    return found


def signature_of(package: SavedPackage, function: str | None = None) -> Signature:
    """The signature that mil-lower recorded. For another tool's package, one that lists only the inputs."""
    name, description = (program := package.program).describe(function_of(package, function))
    if package.manifest:
        return package.manifest.functions[name]
    signature = Signature()
    is_detector = suppression_of(program.spec) is not None
    for feature in program.code.description.input if is_detector else description.input:
        dtype, sizes, image = declared(feature)
        named = {f"{feature.name}_dim{axis}": size for axis, size in enumerate(sizes)}
        signature.dims |= {dim: size for dim, size in named.items() if not size.isdigit()}
        shape = [int(size) if size.isdigit() else dim for dim, size in named.items()]
        signature.inputs.append(Port(feature.name, feature.name, dtype, [*shape], [*shape], image=image))
    return signature


def declared(feature: Any) -> tuple[str, list[str], Pixels | None]:
    """An input's dtype, each axis's sizes as `--dim` spells them, and its pixel format if it is an image."""
    array, image = feature.type.multiArrayType, feature.type.imageType
    if feature.type.HasField("multiArrayType"):
        shapes = [option.shape for option in array.enumeratedShapes.shapes] or [array.shape]
        return _DTYPES.get(array.dataType, "float32"), _sizes(array.shapeRange.sizeRanges, shapes), None
    if not feature.type.HasField("imageType"):
        raise UnsupportedError(f"input '{feature.name}' is neither an array nor an image")
    ranges = [image.imageSizeRange.heightRange, image.imageSizeRange.widthRange] * image.HasField("imageSizeRange")
    sizes = _sizes(ranges, [(size.height, size.width) for size in image.enumeratedSizes.sizes or [image]])
    if image.colorSpace in (_IMAGE.RGB, _IMAGE.BGR):
        return "uint8", [*sizes, "3"], Pixels("RGB", "HWC", 1, [0, 0, 0], [1, 1, 1])
    return (
        "float16" if image.colorSpace == _IMAGE.GRAYSCALE_FLOAT16 else "uint8",
        sizes,
        Pixels("GRAY", "HW", 1, [0], [1]),
    )


def _sizes(ranges: Any, shapes: list[Any]) -> list[str]:
    bounds = [(max(r.lowerBound, 1), r.upperBound if 0 <= r.upperBound < UNBOUNDED else UNBOUNDED) for r in ranges]
    listed = [",".join(map(str, dict.fromkeys(sizes))) for sizes in zip(*shapes, strict=False)]
    return [f"{low}..{high}" for low, high in bounds] or listed


def clip_signature(signature: Signature, stream: Stream) -> Signature:
    """The inputs of a stream as they are for a clip of any length."""
    ports, lengths = [port for port in signature.inputs if port.name != stream.padding], dict[str, str]()
    for number, port in enumerate(ports):
        if series := stream.inputs.get(port.name):
            lengths[length := "steps" + "_" * len(lengths)] = f"1..{UNBOUNDED}"
            ports[number] = replace(port, shape=list(with_dim(tuple(port.shape), series.axis, length)))
    return Signature(ports, dims=lengths)
