"""The rules of section A in docs/coreml-rules.md that concern a function's inputs, outputs, states and names."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from mil_lower.apple import Model_pb2
from mil_lower.checks.findings import Finding
from mil_lower.package.program import Function, Op

IOS = {6: "iOS15", 7: "iOS16", 8: "iOS17", 9: "iOS18", 10: "iOS26"}  # By specification version (rule A18).
IOS18 = 9
MAX_RANK = 5

_MAX_ENUMERATED_SHAPES = 128
_BOUNDARY_DTYPES_SINCE = {"fp32": 6, "int32": 6, "fp16": 7, "int8": 10}
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_RESERVED = re.compile(
    "any|bool|program|func|tensor|list|dict|tuple|true|false|string|state|bf16|fp(16|32|64)|u?int(8|16|32|64)"
)


def broken_interface_rules(function: Function, version: int) -> Iterator[Finding]:
    yield from _check_array_types(function, version)
    yield from _check_ranges(function)
    yield from _check_enumerated_shapes(function, version)
    yield from _check_names(function)
    yield from _check_wiring(function)
    yield from _check_states(function, version)


def size_ranges(feature: Model_pb2.FeatureDescription) -> list[tuple[int, int]]:
    """The bounds of an input declared by ranges. An upper bound of -1 is no bound."""
    array, image = feature.type.multiArrayType, feature.type.imageType
    ranges = list(array.shapeRange.sizeRanges)
    if image.HasField("imageSizeRange"):
        ranges = [image.imageSizeRange.heightRange, image.imageSizeRange.widthRange]
    return [(bounds.lowerBound, bounds.upperBound) for bounds in ranges]


def listed_shapes(feature: Model_pb2.FeatureDescription) -> list[tuple[int, ...]]:
    """An input's enumerated shapes or image sizes."""
    shapes = [tuple(entry.shape) for entry in feature.type.multiArrayType.enumeratedShapes.shapes]
    return shapes or [(size.height, size.width) for size in feature.type.imageType.enumeratedSizes.sizes]


def _check_array_types(function: Function, version: int) -> Iterator[Finding]:
    sides = [
        ("input", function.description.input, function.body.inputs),
        ("output", function.description.output, function.body.outputs),
    ]
    for side, features, values in sides:
        # Images and a classifier's labels have types of their own.
        arrays = {feature.name for feature in features if feature.type.HasField("multiArrayType")}
        for value in values:
            if value.name not in arrays or value.dtype is None:
                continue
            since = _BOUNDARY_DTYPES_SINCE.get(value.dtype)
            if since is None:
                yield Finding("A2", f"an {side} cannot be {value.dtype}; cast it to fp32 or int32", value.name)
            elif version < since:
                yield Finding("A2", f"an {side} of {value.dtype} needs {IOS[since]}", value.name)
            if 0 in value.shape:
                yield Finding("A6", f"the {side} is {value}, which has no elements", value.name)
            # A scalar output loads, and only loses its declared shape.
            if side == "input" and value.rank == 0:
                yield Finding("A5", "an input cannot be a scalar; give it the shape [1]", value.name)
    for value in function.body.inputs:
        if value.rank > MAX_RANK:
            yield Finding("A1", f"the input is {value}, but the highest rank is {MAX_RANK}", value.name)


def _check_ranges(function: Function) -> Iterator[Finding]:
    flexible = {value.name for value in function.body.inputs if None in value.shape}
    for feature in function.description.input:
        ranges = size_ranges(feature)
        if feature.name in flexible and not ranges and not listed_shapes(feature):
            yield Finding("A3", "the input has a flexible dim, but no range or list of shapes", feature.name)
        for lower, upper in ranges:
            if upper < 0:
                yield Finding("A3", "a dim of the input has no upper bound", feature.name)
            elif not 1 <= lower <= upper:
                yield Finding("A3", f"the range {lower}..{upper} must start at 1 or more, and rise", feature.name)
        if any(0 in shape.shape for shape in feature.type.multiArrayType.enumeratedShapes.shapes):
            yield Finding("A6", "one of the input's enumerated shapes has no elements", feature.name)


def _check_enumerated_shapes(function: Function, version: int) -> Iterator[Finding]:
    inputs = function.description.input
    lists = {feature.name: listed_shapes(feature) for feature in inputs}
    counts = {name: len(shapes) for name, shapes in lists.items() if len(shapes) > 1}
    ranged = [feature.name for feature in inputs if size_ranges(feature)]
    first = next(iter(counts), "")
    for name, count in counts.items():
        if count > _MAX_ENUMERATED_SHAPES:
            yield Finding("A4", f"the input has {count} shapes, but the most is {_MAX_ENUMERATED_SHAPES}", name)
        if name != first and version < IOS18:
            yield Finding("A4", f"a second input with enumerated shapes, beside '{first}', needs iOS18", name)
        elif count != counts[first]:
            yield Finding("A4", f"its {count} shapes cannot be paired with the {counts[first]} of '{first}'", name)
        if len(counts) > 1 and len(set(lists[name])) < count:
            yield Finding("A32", "the input lists a shape more than once, so some combinations fail", name)
        if ranged:
            yield Finding("A4", f"enumerated shapes cannot be mixed with the range of '{ranged[0]}'", name)
    if ranged and function.description.state:
        for feature in inputs:
            if feature.name not in ranged and feature.name not in counts:
                message = f"in a model with state, a fixed input cannot be mixed with the range of '{ranged[0]}'"
                yield Finding("A4", message, feature.name)


def _check_names(function: Function) -> Iterator[Finding]:
    makers: dict[str, Op | None] = {value.name: None for value in function.body.inputs}
    blocks = [function.body]
    for op in function.ops:
        for value in op.outputs:
            makers[value.name] = op
        for block in op.blocks:
            makers.update({value.name: op for value in block.inputs})
            blocks.append(block)

    def source(name: str) -> str:
        maker = makers[name]
        return name if maker is None else maker.source

    for name in makers:
        if not _NAME.fullmatch(name):
            yield Finding("A7", f"the name {name!r} does not match {_NAME.pattern}", source(name))
        elif _RESERVED.fullmatch(name):
            yield Finding("A7", f"the name {name!r} is a reserved word", source(name))
    for block in blocks:
        for name, count in Counter(value.name for value in block.defined()).items():
            if count > 1:
                yield Finding("A7", f"{count} values in one block are named {name!r}", source(name))
    for name in function.undefined:
        yield Finding("A7", f"the name {name!r} is used where no value has it", name)


def _check_wiring(function: Function) -> Iterator[Finding]:
    """A function needs an input, each input needs a reader, and each output needs an op of its own."""
    inputs, outputs = function.body.inputs, function.body.outputs
    if not inputs:
        yield Finding("A15", f"the function '{function.name}' has no input")
    used = set(outputs)
    for op in function.ops:
        if not op.is_constant:
            used.update(*op.inputs.values(), *(block.outputs for block in op.blocks))
    for value in inputs:
        if value not in used and not value.is_state:
            yield Finding("A16", "no op reads the input; pass it to an identity", value.name)
    given = set(inputs)
    for value, count in Counter(outputs).items():
        if value in given:
            yield Finding("A8", "the output is the input itself; return an identity of it", value.name)
        if count > 1:
            yield Finding("A9", f"the value is returned {count} times; each output needs its own identity", value.name)


def _check_states(function: Function, version: int) -> Iterator[Finding]:
    for value in function.body.inputs:
        if value.is_state and (value.dtype != "fp16" or None in value.shape):
            yield Finding("A10", f"the state is {value}, but must be fp16 of a fixed shape", value.name)
        if value.is_state and version < IOS18:
            yield Finding("A10", "state needs iOS18", value.name)
