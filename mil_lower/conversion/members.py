"""Reading the models of a package, each with the options and the samples that are meant for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from mil_lower.conversion.detector import as_detector
from mil_lower.conversion.interface import Interface, complete_workflow, wrap_interface
from mil_lower.conversion.labels import read_labels
from mil_lower.conversion.options import Options
from mil_lower.conversion.stream_state import held_by_host
from mil_lower.converters.reading import read_source
from mil_lower.converters.several import as_member, qualified, share_of
from mil_lower.converters.source import Source
from mil_lower.graph.errors import InvalidError, UnknownNameError, UnsupportedError, about
from mil_lower.graph.function import Graph
from mil_lower.graph.passes import simplify
from mil_lower.graph.passes.running import after_pass
from mil_lower.graph.passes.sharing import share_weights
from mil_lower.lowering.rules import target_for
from mil_lower.memories.centring import centre_keys
from mil_lower.memories.layout import lay_out
from mil_lower.memories.packing import without_memories
from mil_lower.package.manifest import Signature
from mil_lower.package.names import identifier
from mil_lower.package.records import Record
from mil_lower.samples.given import Given, read_given
from mil_lower.verification.goals import check_goal

_BY_NAME = {
    "shapes": "input",
    "fix": "input",
    "dims": "dim",
    "stream": "dim",
    "images": "input or output",
    "state": "state",
}


class Member(NamedTuple):
    """One of the models that the user gave."""

    source: Source
    interface: Interface
    record: Record
    graphs: dict[str, Graph]  # Simplified, and under the package's names and types.
    signatures: dict[str, Signature]
    given: Given

    @property
    def visible_signatures(self) -> dict[str, Signature]:
        return {name: without_memories(signature, self.record.workflow) for name, signature in self.signatures.items()}


def read_members(model: Any, options: Options, labels: Any, inputs: Any) -> list[Member]:
    """`model` is one model, or a mapping from the names of functions to models, which share out `labels`."""
    if not isinstance(model, Mapping):
        return [_member(read_source(model, replace(options.request, inputs=inputs)), options, inputs)]
    if not model:
        raise InvalidError("the mapping of models is empty")
    if wrong := [name for name in model if not isinstance(name, str) or identifier(name) != name]:
        raise InvalidError(f"{wrong[0]!r} cannot name a function (rule A7): use {identifier(str(wrong[0]))!r}")
    members, taken = list[Member](), []
    for name, one in model.items():
        with about(name), about(one):
            own = _options_of(name, list(model), options, labels)
            source, own = _read_what_applies(one, own, options, given := share_of(inputs, name, model), len(model) > 1)
            if own.detector is not None or source.presets.detector:
                raise UnsupportedError("a detector is a pipeline, so it needs a package of its own")
            member = _member(as_member(name, source), own, given, name)
            earlier = [graph for other in members for graph in other.graphs.values()]
            members.append(member._replace(graphs=share_weights(member.graphs, earlier)))
            taken.append(own)
    for field, kind in _BY_NAME.items():
        used = {key for own in taken for key in getattr(own, field)}
        if unused := [key for key in getattr(options, field) if qualified(key, model)[1] not in used]:
            raise InvalidError(f"none of the models has the {kind} '{unused[0]}'")
    _check_together(members)
    return members


def _check_together(members: Sequence[Member]) -> None:
    names = Counter(name for member in members for name in {str(member.record.name), *member.graphs})
    if twice := [name for name, count in names.items() if count > 1]:
        raise InvalidError(f"two of the models would have a function called '{twice[0]}': rename one")
    states = {
        m.record.name: {key: value.type for graph in m.graphs.values() for key, value in graph.states.items()}
        for m in members
    }
    first, *others = [name for name in states if states[name]] or [None]
    if odd := [name for name in others if states[name] != states[first]]:
        raise InvalidError(f"functions share their state, but '{first}' and '{odd[0]}' declare different ones")


def _member(source: Source, options: Options, inputs: Any, name: str | None = None) -> Member:
    interface = Interface.of(options, source.presets)
    if (detector := source.presets.detector if options.detector is None else options.detector) is not None:
        source, interface = as_detector(source, interface, detector)
    graphs = {function: simplify(graph) for function, graph in centre_keys(source.functions, source.workflow).items()}
    if source.workflow.stream:
        laid_out = source.workflow if options.cache == "state" else held_by_host(source.workflow)
    else:
        graphs, laid_out = lay_out(graphs, source.workflow, options.cache)
    signatures, target = {}, target_for(options.ios)
    for function, graph in graphs.items():
        graph, signatures[function] = wrap_interface(graph, interface, target, source)
        graphs[function] = after_pass("wrap_interface", graph)
    source = replace(source, workflow=complete_workflow(source, interface, signatures))
    check_goal(source.workflow, options.aim)
    given = read_given(inputs, source, signatures, options.fix)
    aim = replace(options.aim, calibrated=options.aim.compresses and bool(given.runs))
    options = replace(options, dims={**source.default_dims, **options.dims})  # So that `verify` needs no defaults.
    record = options.record(replace(source.workflow, stages=laid_out.stages, memories=laid_out.memories), aim, name)
    return Member(source, interface, record, graphs, signatures, given)


def _options_of(name: str, names: Sequence[str], options: Options, labels: Any) -> Options:
    """What is given for `name:` alone wins over what is given for all."""
    own: dict[str, Any] = {}
    for field in _BY_NAME:
        if not isinstance(given := getattr(options, field), Mapping):
            raise InvalidError(f"{field} must be a mapping by names, not {given!r}")
        entries = [(*qualified(key, names), value) for key, value in given.items()]
        own[field] = {key: value for wanted in (None, name) for owner, key, value in entries if owner == wanted}
    if isinstance(labels, Mapping):
        labels = share_of(labels, name, names)
    return replace(options, **own, labels=read_labels(labels) or ())


def _read_what_applies(
    model: Any, own: Options, shared: Options, inputs: Any, shares_base: bool
) -> tuple[Source, Options]:
    """An option that is given for all the models is dropped for one that lacks its name."""

    def without(kind: str, names: Sequence[str]) -> Options:
        fields = [field for field in _BY_NAME if _BY_NAME[field] == kind]
        dropped = {field: set(names) & set(getattr(shared, field)) for field in fields}
        kept: dict[str, Any] = {f: {k: v for k, v in getattr(own, f).items() if k not in dropped[f]} for f in fields}
        return replace(own, **kept)

    while True:
        try:
            source = read_source(model, replace(own.request, inputs=inputs, shares_base=shares_base))
            break
        except UnknownNameError as error:  # Only reading a model tells its names.
            before, own = own, without(error.kind, [error.name])
            if all(len(getattr(own, field)) == len(getattr(before, field)) for field in _BY_NAME):
                raise
    known = {name for graph in source.functions.values() for name in (*graph.inputs, *graph.outputs)}
    return source, without(_BY_NAME["images"], [name for name in own.images if name not in known])
