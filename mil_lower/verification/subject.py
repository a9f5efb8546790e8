"""A package paired with its source model, so that both take and give the same names."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from mil_lower.converters.decoder import Decoder
from mil_lower.converters.passed_cache import NEW_ROWS, PassedCache
from mil_lower.converters.reading import read_source, survey
from mil_lower.converters.reference import Step, state_key
from mil_lower.converters.several import as_function
from mil_lower.converters.source import Request, Source
from mil_lower.graph import dims
from mil_lower.graph.core import Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.feeds import describe_range
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array, Type
from mil_lower.package.candidates import with_candidates
from mil_lower.package.manifest import Manifest, Port, Signature
from mil_lower.package.names import identifier
from mil_lower.package.options import Options
from mil_lower.package.packing import input_types, pack, pack_inputs, unpack, unpack_outputs, upgraded_states
from mil_lower.package.program import Function
from mil_lower.package.reading import SavedPackage, damaged
from mil_lower.package.signatures import signature_of
from mil_lower.runtime.model import RUNTIMES
from mil_lower.samples.spool import Spool, Spooled
from mil_lower.simulator import Call, Simulator, UndefinedError
from mil_lower.simulator.execution import Observer

_LARGEST_OPEN_DIM = 2**20


@dataclass
class _Memory:
    """What one run carries from call to call."""

    state: Any = None
    cache: PassedCache | None = None


@dataclass
class Subject:
    package: SavedPackage
    source: Source
    options: Options
    signatures: dict[str, Signature]
    foreign: bool = False  # Another tool made the package.
    compute_units: str | None = None
    _engines: dict[tuple[str, str], Any] = field(default_factory=dict, init=False)

    def run(self, steps: Sequence[Step], runtime: str, observe: Observer | None = None) -> Iterator[dict[str, Array]]:
        """The outputs of each step, and the states. In the simulator, `observe` sees the tensors inside."""
        memory = _Memory()
        for step in steps:
            (found,) = self._call([(step, memory)], runtime, observe)
            if isinstance(found, UndefinedError):
                raise found
            yield found

    def run_together(
        self, runs: Sequence[Sequence[Step]], runtime: str
    ) -> list[tuple[Sequence[dict[str, Array]], UndefinedError | None]]:
        """As `run`, with the runs side by side. For each, its results and any error that stopped it."""
        spool, memories, errors = Spool(), {n: _Memory() for n in range(len(runs))}, dict[int, UndefinedError]()
        results: list[Spooled[dict[str, Array]]] = [spool.hold() for _ in runs]
        for number in range(max(map(len, runs))):
            memories = {n: memory for n, memory in memories.items() if number < len(runs[n]) and n not in errors}
            due = {n: runs[n][number] for n in memories}
            for function in dict.fromkeys(step.function for step in due.values()):
                calls = {n: (step, memories[n]) for n, step in due.items() if step.function == function}
                for n, found in zip(calls, self._call(list(calls.values()), runtime), strict=True):
                    if isinstance(found, UndefinedError):
                        errors[n] = found
                    else:
                        results[n].append(found)
        return [(found, errors.get(n)) for n, found in enumerate(results)]

    def _call(
        self, due: Sequence[tuple[Step, _Memory]], runtime: str, observe: Observer | None = None
    ) -> Iterator[dict[str, Array] | UndefinedError]:
        """Steps of one function. Core ML keeps a detector's candidates to itself, so they come from the simulator."""
        signature = self.signatures[name := due[0][0].function]
        calls = [Call(self._inputs(step, memory, runtime), memory.state, observe) for step, memory in due]
        if runtime == "simulator" or signature.detector:
            outputs = self.engine("simulator", name).run_programs(calls)
        else:
            outputs = [self.engine(runtime, name).predict(call.inputs, call.state) for call in calls]
        for step, memory in due:
            found = outputs.pop(0)
            yield found if isinstance(found, UndefinedError) else self._results(step, memory, found)

    def _inputs(self, step: Step, memory: _Memory, runtime: str) -> dict[str, Any]:
        if (ports := self._state_ports[step.function]) and not (step.continues and memory.state):
            memory.state = self.engine(runtime, step.function).make_state()
        for port in (port for port in ports if port.name in step.state):
            memory.state.write_state(port.feature, pack(port, step.state[port.name]))
        if (decoder := self.source.decoder) and not step.inputs["position"].item():
            memory.cache = decoder.new_cache()  # The package reads the rows that it wrote itself, as it will in an app.
        if decoder and memory.cache:
            step = replace(step, inputs={**step.inputs, **memory.cache.inputs(decoder.function(step.function).reach)})
        return self.packed(step)

    def _results(self, step: Step, memory: _Memory, found: Mapping[str, Any]) -> dict[str, Array]:
        signature = self.signatures[step.function]
        if self.foreign:
            results = {port.name: np.asarray(found[port.feature]) for port in signature.outputs}
        else:
            results = unpack_outputs(signature, found)
        for port in self._state_ports[step.function] if not self.source.hints.private_state else ():
            results[state_key(port.name)] = unpack(port, memory.state.read_state(port.feature))
        if memory.cache:
            memory.cache.store(results, step.inputs["position"].item())
            if self._manifest and self._manifest.format == 1:  # Its keys may have another centre, which no logit shows.
                del results[NEW_ROWS["key_cache"]]
        return results

    @property
    def shares_names(self) -> bool:
        """Whether the ops are sure to be named for the source's nodes. A decoder's may come from its other route."""
        recorded, read = self._manifest.decoder if self._manifest else None, self.source.decoder
        return not self.foreign and not (recorded and read and recorded.architecture == read.architecture)

    @cached_property
    def _manifest(self) -> Manifest | None:
        return Manifest.of(self.package.spec)

    @cached_property
    def _state_ports(self) -> dict[str, list[Port]]:
        """As the package holds them, which is settled only when it is built."""
        stored = self._manifest.functions if self._manifest else self.signatures
        graphs = self.source.functions
        return {name: upgraded_states(stored[name].states, graphs[name].states) for name in self.signatures}

    def engine(self, runtime: str, function: str) -> Any:
        if (key := (runtime, function)) not in self._engines:
            make = partial(Simulator, keep_weights=False) if runtime == "simulator" else RUNTIMES[runtime]
            self._engines[key] = make(self.package, self.function_name(function), self.compute_units)
        return self._engines[key]

    def function(self, name: str) -> Function:
        functions = self.package.program.functions
        return functions.get(name) or next(iter(functions.values()))

    def variables(self, function: str) -> set[str]:
        """The names of the tensors that a function computes, outside its branches and loops."""
        return {value.name for op in self.function(function).body.ops if not op.is_constant for value in op.outputs}

    def function_name(self, function: str) -> str | None:
        return function if self.package.program.is_multifunction and not self.foreign else None

    def packed(self, step: Step) -> dict[str, Any]:
        return pack_inputs(self.signatures[step.function], step.inputs)


def pair(model: Any, package: SavedPackage, inputs: Any = None, function: str | None = None) -> Subject:
    """Read `model` as it was read for `package`. Raises if their inputs and outputs do not correspond.

    In a package of several models, `function` says which one this is.
    """
    if (manifest := Manifest.of(package.spec)) is None:
        if function is not None:
            raise UnsupportedError(f"another tool made {package.path}, so only its default function can be verified")
        return _pair_foreign(model, package, inputs)
    try:
        options = Options.of(**manifest.options)
    except (TypeError, ValueError) as error:
        raise damaged(package.path, f"its recorded options cannot be read ({error})") from None
    if (options.parts or function is not None) and function not in options.parts.keys() & manifest.functions.keys():
        listed = (
            " ".join(f"{name}=MODEL" for name in manifest.functions if name in options.parts)
            or "one model, without a name"
        )
        raise InvalidError(f"{package.path} was converted from {listed}: give the same to verify")
    if function is not None:
        options, manifest.functions = options.parts[function], {function: manifest.functions[function]}
    types = {name: _to_trace_on(type) for own in manifest.functions.values() for name, type in input_types(own).items()}
    request = replace(options.request, inputs=inputs, input_types=types, verifying=True)
    try:
        source = read_source(model, request)
        source = source if function is None else as_function(function, source)
        for signature in manifest.functions.values():
            source = with_candidates(source, signature.detector) if signature.detector else source
    except InvalidError as error:
        survey(model, Request(inputs=inputs, input_types=types, verifying=True))  # Raises for the model's own fault.
        raise not_its_own(package, f"the options that it was converted with do not fit: {error}") from None
    if source.decoder and manifest.decoder:
        source = _with_functions_of(manifest.decoder, source)
    if list(source.functions) != list(manifest.functions):
        raise not_its_own(package, f"it has the functions {list(manifest.functions)}, not {list(source.functions)}")
    for name, graph in source.functions.items():
        signature = manifest.functions[name]
        _require_alike(package, "inputs", signature.inputs, graph.inputs)
        _require_alike(package, "states", upgraded_states(signature.states, graph.states), graph.states)
        _require_alike(package, "outputs", signature.outputs, graph.outputs)
    return Subject(package, source, options, manifest.functions)


def _to_trace_on(type: Type) -> Type:
    """With each flexible dim at a size that the package takes, and if possible above 1, which PyTorch would fix."""
    return Type(type.dtype, tuple(min(max(low, 2), high) for low, high in map(dims.bounds, type.shape)))


def _with_functions_of(recorded: Decoder, source: Source) -> Source:
    """A decoder from an earlier release has only some of the functions that its model is now given."""
    assert source.decoder is not None
    shared = [function for function in source.decoder.functions if function in recorded.functions]
    graphs = {function.name: source.functions[function.name] for function in shared}
    return replace(source, functions=graphs, decoder=replace(source.decoder, functions=shared))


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
    theirs, (_, description) = signature_of(package.program), package.program.describe()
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
    options = Options(dims=sizes)
    source = read_source(model, replace(options.request, inputs=inputs, verifying=True))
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
    return Subject(package, source, options, dict.fromkeys(source.functions, signature), foreign=True)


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
