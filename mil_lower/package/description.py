"""The model description: the inputs, outputs and state that Core ML shows to an app."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from mil_lower.apple import Model_pb2, ct
from mil_lower.graph import dims
from mil_lower.graph.core import Value
from mil_lower.graph.dim_flags import dim_flag
from mil_lower.graph.dims import Shape, Symbol
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.package.digits import OF_INTEGER
from mil_lower.package.manifest import Classifier, Port, Signature
from mil_lower.package.pixels import Pixels
from mil_lower.workflow.data import SOLE_FUNCTION

_ARRAY = ct.proto.FeatureTypes_pb2.ArrayFeatureType
_DATA_TYPES = {"float16": _ARRAY.FLOAT16, "float32": _ARRAY.FLOAT32, "int32": _ARRAY.INT32}
_IMAGE = ct.proto.FeatureTypes_pb2.ImageFeatureType
_COLOUR_SPACES = {"RGB": _IMAGE.RGB, "BGR": _IMAGE.BGR, "GRAY": _IMAGE.GRAYSCALE}
METADATA_FIELDS = {
    "author": "author",
    "license": "license",
    "version": "versionString",
    "description": "shortDescription",
}


def describe(
    graphs: Mapping[str, Graph],
    signatures: Mapping[str, Signature],
    program: Any,
    max_shapes: int,
    metadata: Mapping[str, str] | None = None,
) -> Any:
    """The first function is the default one."""
    description = Model_pb2.ModelDescription(metadata=Model_pb2.Metadata(**metadata or {}))
    multifunction = list(graphs) != [SOLE_FUNCTION]
    for name, graph in graphs.items():
        entry = description.functions.add(name=name) if multifunction else description
        signature = signatures[name]
        notes = dict.fromkeys((*graph.inputs, *graph.outputs), "Passed from one part of the model to a later one.")
        notes |= {signature.filler: "Not used. Pass any value."} if signature.filler else {}
        notes |= {port.feature: _note(port) for port in (*signature.inputs, *signature.outputs, *signature.states)}
        notes |= {
            feature: f"How many elements along axis {axis} of {port.feature} are real. The rest are padding."
            for port in signature.outputs
            for axis, feature in port.counts.items()
        }
        for port in signature.inputs:
            if safe := signature.integers and signature.integers.safe.get(port.name):
                notes[port.feature] = f"{notes[port.feature]} Values beyond {safe[0]}..{safe[1]} may overflow.".strip()
        cases = enumerated_cases(graph, max_shapes)
        images = {port.feature: port.image for port in signature.inputs if port.image}
        for feature, value in graph.inputs.items():
            type = entry.input.add(name=feature, shortDescription=notes[feature]).type
            if feature in images:
                _describe_image(type.imageType, images[feature], value, cases)
            else:
                _describe_input(type.multiArrayType, value, cases)
        if signature.classifier:
            _describe_classifier(entry, signature.classifier)
        variables = {var.name: var for var in program.functions[name].outputs}
        pictures = {port.feature: port.image for port in signature.outputs if port.image}
        for feature, value in graph.outputs.items():
            if feature == entry.predictedProbabilitiesName:
                continue
            var = variables[feature]
            if feature in pictures:
                described = entry.output.add(name=feature, shortDescription="Plain pixels.")
                _describe_image_output(described.type.imageType, pictures[feature], var.shape)
                continue
            array = entry.output.add(name=feature, shortDescription=notes[feature]).type.multiArrayType
            array.dataType = _DATA_TYPES[value.dtype.name]
            if not any(getattr(size, "free_symbols", None) for size in var.shape):
                array.shape.extend(map(int, var.shape))
            elif signature.detector:  # The next stage takes it as an input, which needs a shape (rule V2).
                _describe_input(array, value, [])
        for feature, value in graph.states.items():
            array = entry.state.add(name=feature, shortDescription=notes[feature]).type.stateType.arrayType
            array.dataType = _ARRAY.FLOAT16
            array.shape.extend(value.shape)
    if multifunction:
        description.defaultFunctionName = next(iter(graphs))
    return description


def read_metadata(given: Mapping[str, str] | None) -> dict[str, str]:
    """`convert`'s argument, as the fields of Core ML's metadata."""
    if not isinstance(given := {} if given is None else given, Mapping) or not set(given) <= set(METADATA_FIELDS):
        raise InvalidError(f"metadata is {given!r}: expected a mapping with any of {', '.join(METADATA_FIELDS)}")
    return {METADATA_FIELDS[key]: require_text(text, f"the {key}") for key, text in given.items()}


def require_text(text: Any, what: str) -> str:
    if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
        raise InvalidError(f"{what} must be Unicode text, not {text!r}")
    return str(text)


def _describe_classifier(entry: Any, classifier: Classifier) -> None:
    entry.predictedFeatureName, entry.predictedProbabilitiesName = classifier.label, classifier.probabilities
    entry.output.add(name=classifier.label, shortDescription="The likeliest class.").type.stringType.SetInParent()
    feature = entry.output.add(name=classifier.probabilities, shortDescription="The probability of each class.")
    feature.type.dictionaryType.stringKeyType.SetInParent()


def _note(port: Port) -> str:
    """What someone who has only the package needs to know."""
    if port.image:
        return "Plain pixels. The model does any scaling itself."
    if port.digits:
        formula = "a + b*2^11 + c*2^22" if port.digits == OF_INTEGER else "(a + b/2^11 + c/2^22) * 2^d"
        return f"Holds a tensor of shape {port.shape}. Each {port.digits} numbers in a row stand for {formula}."
    notes = {"complex64": "Complex, as re, im, re, im, ... along the last axis.", "bool": "0 for false, 1 for true."}
    shape = (
        f"Holds a tensor of shape {dims.show(tuple(port.shown('shape')))}."
        if len(port.shape) != len(port.carried)
        else ""
    )
    return f"{notes.get(port.dtype, '')} {shape}".strip()


def enumerated_cases(graph: Graph, max_shapes: int) -> list[dict[Symbol, int]]:
    """Every combination of the enumerated dims. Core ML pairs the shapes of several inputs by position."""
    symbols = dims.symbols(tuple(value.shape for value in graph.inputs.values()))
    listed = [symbol for symbol in symbols if symbol.choices]
    if listed and (ranged := [symbol for symbol in symbols if not symbol.choices]):
        raise UnsupportedError(
            f"dim '{listed[0]}' is a list and dim '{ranged[0]}' a range, but Core ML allows a model only one kind "
            "(rule A4): make both lists, or both ranges"
        )
    if (count := dims.product(len(symbol.choices) for symbol in listed)) > max_shapes:
        raise UnsupportedError(f"the dims make {count} shapes, over Core ML's limit of {max_shapes} (rule A4)")
    combinations = itertools.product(*(symbol.choices for symbol in listed)) if listed else ()
    cases = [dict(zip(listed, sizes, strict=True)) for sizes in combinations]
    flexible = {name: value.shape for name, value in graph.inputs.items() if not dims.is_static(*value.shape)}
    for name, shape in flexible.items():
        if len({dims.substitute(shape, case) for case in cases}) < len(cases):
            raise UnsupportedError(
                f"input '{name}' would list a shape more than once, which is reported to fail on a device (rule A32): "
                + _advice_on_lists(listed, list(flexible.values()))
            )
    return cases


def _advice_on_lists(listed: Sequence[Symbol], shapes: Sequence[Shape]) -> str:
    """A dim may stay a list if the same inputs have it as have the longest list."""
    holders = {symbol: [symbol in dims.symbols(shape) for shape in shapes] for symbol in listed}
    longest = max(listed, key=lambda symbol: len(symbol.choices))
    pins = " ".join(dim_flag(symbol.name, [symbol.high]) for symbol in listed if holders[symbol] != holders[longest])
    ranges = " ".join(dim_flag(symbol.name, range(symbol.low, symbol.high + 1)) for symbol in listed)
    return (
        f"pass {f'{pins}, or ' if pins else ''}{ranges}, or make a function for each size, as in "
        f"`convert a=MODEL b=MODEL {dim_flag(f'a:{longest.name}', [longest.low])} "
        f"{dim_flag(f'b:{longest.name}', [longest.high])}`"
    )


def _describe_image(image: Any, pixels: Pixels, value: Value, cases: list[dict[Symbol, int]]) -> None:
    image.colorSpace, size = _COLOUR_SPACES[pixels.order], value.shape[2:]
    if dims.is_static(*size):
        image.height, image.width = size
    elif cases:
        image.height, image.width = dims.substitute(size, cases[0])
        for height, width in (dims.substitute(size, case) for case in cases):
            image.enumeratedSizes.sizes.add(height=height, width=width)
    else:
        heights, widths = image.imageSizeRange.heightRange, image.imageSizeRange.widthRange
        (heights.lowerBound, heights.upperBound), (widths.lowerBound, widths.upperBound) = map(dims.bounds, size)
        side = pixels.default_side or 0
        image.height, image.width = (min(max(side, low), high) for low, high in map(dims.bounds, size))


def _describe_image_output(image: Any, pixels: Pixels, shape: Sequence[Any]) -> None:
    image.colorSpace = _IMAGE.GRAYSCALE_FLOAT16 if pixels.floats else _COLOUR_SPACES[pixels.order]
    if any(getattr(size, "free_symbols", None) for size in shape):  # Rule V1.
        image.height = image.width = 1
        for sizes in (image.imageSizeRange.heightRange, image.imageSizeRange.widthRange):
            sizes.lowerBound, sizes.upperBound = 1, -1
    else:
        image.height, image.width = map(int, shape[2:])


def _describe_input(array: Any, value: Value, cases: list[dict[Symbol, int]]) -> None:
    array.dataType = _DATA_TYPES[value.dtype.name]
    if dims.is_static(*value.shape):
        array.shape.extend(value.shape)
    elif cases:
        array.shape.extend(dims.substitute(value.shape, cases[0]))
        for case in cases:
            array.enumeratedShapes.shapes.add(shape=dims.substitute(value.shape, case))
    else:
        for low, high in map(dims.bounds, value.shape):
            array.shape.append(low)
            array.shapeRange.sizeRanges.add(lowerBound=low, upperBound=high)
