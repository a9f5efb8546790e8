"""Reading a model again as it was read for a package, and checking that the two belong together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from mil_lower.converters.reading import read_source, survey
from mil_lower.converters.several import as_member
from mil_lower.converters.source import Request, Source
from mil_lower.graph import dims
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.feeds import describe_range
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Type
from mil_lower.memories.packing import without_memories
from mil_lower.package.candidates import with_candidates
from mil_lower.package.manifest import Port, Signature
from mil_lower.package.migration import with_state_types
from mil_lower.package.names import identifier
from mil_lower.package.packing import input_types
from mil_lower.package.reading import SavedPackage
from mil_lower.package.records import Reading, Record
from mil_lower.package.signatures import signature_of
from mil_lower.samples.guessing import with_guessed_meanings
from mil_lower.verification.subject import Subject

_LARGEST_OPEN_DIM = 2**20


def pair(model: Any, package: SavedPackage, inputs: Any = None, function: str | None = None) -> Subject:
    """Read `model` as it was read for `package`. Raises if their inputs and outputs do not correspond.

    In a package of several models, `function` says which one this is.
    """
    if (manifest := package.manifest) is None:
        if function is not None:
            raise UnsupportedError(f"another tool made {package.path}, so only its default function can be verified")
        return _pair_foreign(model, package, inputs)
    if (record := next((one for one in manifest.models if one.name == function), None)) is None:
        listed = " ".join(f"{one.name}=MODEL" for one in manifest.models if one.name) or "one model, without a name"
        raise InvalidError(f"{package.path} was converted from {listed}: give the same to verify")
    signatures = {
        name: without_memories(manifest.functions[name], record.workflow) for name in record.workflow.functions
    }
    types = {name: _to_trace_on(type) for own in signatures.values() for name, type in input_types(own).items()}
    if record.workflow.stream:
        types.pop(record.workflow.stream.padding or "", None)
    request = replace(record.reading.request, inputs=inputs, input_types=types, verifying=True)
    request = replace(request, shares_base=len(manifest.models) > 1)
    try:
        source = read_source(model, request)
        source = source if function is None else as_member(function, source)
        for signature in signatures.values():
            source = with_candidates(source, signature.detector) if signature.detector else source
    except InvalidError as error:
        survey(model, Request(inputs=inputs, input_types=types, verifying=True))  # Raises for the model's own fault.
        raise not_its_own(package, f"the options that it was converted with do not fit: {error}") from None
    if not signatures.keys() <= source.functions.keys():
        raise not_its_own(package, f"it has the functions {list(signatures)}, not {list(source.functions)}")
    graphs, memories = {name: source.functions[name] for name in signatures}, source.workflow.memories
    for name, graph in graphs.items():
        signature, states = signatures[name], {key: v for key, v in graph.states.items() if key not in memories}
        _require_alike(package, "inputs", signature.inputs, graph.inputs)
        _require_alike(package, "states", with_state_types(signature.states, states), states)
        _require_alike(package, "outputs", signature.outputs, graph.outputs)
    # The source is given the calls that the package's own workflow makes.
    workflow = replace(record.workflow, memories=memories, architecture=source.workflow.architecture)
    source = replace(source, functions=graphs, workflow=with_guessed_meanings(workflow, graphs))
    return Subject(package, source, record, signatures)


def _to_trace_on(type: Type) -> Type:
    """With each flexible dim at a size that the package takes, and if possible above 1, which PyTorch would fix."""
    return Type(type.dtype, tuple(min(max(low, 2), high) for low, high in map(dims.bounds, type.shape)))


def not_its_own(package: SavedPackage, reason: str) -> InvalidError:
    return InvalidError(f"{package.path} was not converted from this model: {reason}. Check both paths")


def _require_alike(package: SavedPackage, kind: str, ports: Sequence[Port], values: Mapping[str, Value]) -> None:
    def fits(port: Port, value: Value) -> bool:
        sizes = zip(port.shape, value.shape, strict=False)
        same = all(a == b for a, b in sizes if isinstance(a, int) and isinstance(b, int))
        return same and port.dtype == value.dtype.name and len(port.shape) == value.ndim

    if {port.name for port in ports} != set(values) or not all(fits(port, values[port.name]) for port in ports):
        theirs = ", ".join(f"{port.name}: {port.dtype}{dims.show(tuple(port.shown('shape')))}" for port in ports)
        ours = ", ".join(f"{name}: {value.type}" for name, value in values.items())
        raise not_its_own(package, f"its {kind} are ({theirs}), and the model's are ({ours})")


def _pair_foreign(model: Any, package: SavedPackage, inputs: Any) -> Subject:
    """Features are matched by name, or else by position, and they give the model's open dims their sizes."""
    theirs, (_, description) = signature_of(package), package.program.describe()
    declared = _only_graph(survey(model, Request(inputs=inputs, verifying=True)), package)
    features = {port.feature: port for port in theirs.inputs}
    matched = {name: features[key] for name, key in _match(package, "inputs", declared.inputs, features).items()}
    sizes: dict[str, str] = {}
    for name, port in matched.items():
        if port.image:
            raise UnsupportedError(
                f"input '{port.feature}' of {package.path} is an image, and only mil-lower's own packages record how "
                "pixels become the model's tensor. Verify a package that takes an array"
            )
        for size, given in zip(declared.inputs[name].shape, port.shape, strict=False):
            if isinstance(size, dims.Symbol):
                spelled = theirs.dims.get(str(given), str(given))
                sizes.setdefault(size.name, spelled.replace(str(dims.UNBOUNDED), str(_LARGEST_OPEN_DIM)))
    reading = Reading(dims=sizes)
    source = read_source(model, replace(reading.request, inputs=inputs, verifying=True))
    graph = _only_graph(source, package)
    signature = Signature()
    for name, value in graph.inputs.items():
        port = _port(name, matched[name].feature, value)
        pairs = zip(port.carried, matched[name].shape, strict=False)
        if len(port.carried) != len(matched[name].shape) or any(a != b for a, b in pairs if isinstance(b, int)):
            shape = dims.show(tuple(matched[name].shape))
            raise not_its_own(package, f"its input '{port.feature}' is {shape}, and the model's is {value.type}")
        signature.inputs.append(port)
        signature.dims |= {symbol.name: describe_range(symbol) for symbol in dims.symbols(value.shape)}
    for kind, values, ports in (
        ("output", graph.outputs, signature.outputs),
        ("state", graph.states, signature.states),
    ):
        names = [feature.name for feature in getattr(description, kind)]
        ports += [_port(name, key, values[name]) for name, key in _match(package, f"{kind}s", values, names).items()]
    source = replace(source, workflow=with_guessed_meanings(source.workflow, source.functions))
    return Subject(
        package, source, Record(source.workflow, reading), dict.fromkeys(source.functions, signature), foreign=True
    )


def _only_graph(source: Source, package: SavedPackage) -> Graph:
    if len(source.functions) > 1:
        raise not_its_own(
            package, "another tool made it, and a model of several functions has no one set of inputs to match it by"
        )
    return next(iter(source.functions.values()))


def _port(name: str, feature: str, value: Value) -> Port:
    shape = [size if isinstance(size, int) else str(size) for size in value.shape]
    return Port(name, feature, value.dtype.name, shape, shape or [1])


def _match(package: SavedPackage, kind: str, ours: Any, theirs: Any) -> dict[str, str]:
    names, features = list(ours), list(theirs)
    found = {name: key for name in names for key in (f"{name}_workaround", identifier(name), name) if key in features}
    rest = [name for name in names if name not in found], [key for key in features if key not in found.values()]
    if len(rest[0]) != len(rest[1]) and (rest[0] or kind != "outputs"):
        raise not_its_own(package, f"its {kind} are {features}, and the model's are {names}")
    return found | dict(zip(*rest, strict=False))
