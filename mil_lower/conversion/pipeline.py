"""The steps from a source's graphs up to the choice of precision. `building` has the rest."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import NamedTuple

from mil_lower.comparison.results import Measurement, Verification
from mil_lower.conversion.members import Member
from mil_lower.conversion.options import Options
from mil_lower.graph import limits
from mil_lower.graph.core import nested
from mil_lower.graph.function import Graph
from mil_lower.graph.passes.running import run_passes
from mil_lower.legalize import before_precision
from mil_lower.legalize.notes import device_notes
from mil_lower.legalize.states import widen_states
from mil_lower.lowering.rules import choose_target
from mil_lower.lowering.target import Target
from mil_lower.package.manifest import Manifest
from mil_lower.package.reading import SavedPackage
from mil_lower.precision.memories import exact_states


@dataclass
class Prepared:
    """A model up to the choice of precision: compressed if that was asked for, and real-valued."""

    graphs: dict[str, Graph]
    manifest: Manifest
    members: Sequence[Member]
    precision: str
    target: Target
    options: Options


class Built(NamedTuple):
    package: SavedPackage
    measurement: Measurement | None = None
    verification: Verification | None = None  # None if the package was not run.


def all_graphs(members: Sequence[Member]) -> dict[str, Graph]:
    return {name: graph for member in members for name, graph in member.graphs.items()}


def prepare(members: Sequence[Member], options: Options, graphs: Mapping[str, Graph] | None = None) -> Prepared:
    """`graphs` take the place of the members' own."""
    passes, precision = before_precision(options.attention_tile), chosen_precision(members, options)
    signatures = {name: signature for member in members for name, signature in member.signatures.items()}
    graphs = {name: run_passes(graph, passes) for name, graph in (graphs or all_graphs(members)).items()}
    exact = exact_states(graphs, signatures, precision)
    graphs = {name: widen_states(graph, exact) for name, graph in graphs.items()}
    check_sizes(graphs)  # Before measuring computes them.
    manifest = Manifest(signatures, [member.record for member in members])
    for member in members:
        mark = f"{member.record.name}: " if member.record.name else ""
        manifest.repairs += [mark + repair for repair in member.source.repairs]
        manifest.notes += [mark + note for note in member.source.presets.notes]
    manifest.notes += device_notes(graphs.values())
    manifest.notes += [note for s in signatures.values() if s.integers for note in s.integers.notes()]
    passed = {name for m in members for name, memory in m.record.workflow.memories.items() if memory.output}
    target = choose_target({name: _without_states(graph, passed) for name, graph in graphs.items()}, options.ios)
    return Prepared(graphs, manifest, members, precision, target, options)


def _without_states(graph: Graph, names: set[str]) -> Graph:
    """For choosing the target. A memory that the host holds is a state only until it is packed."""
    found = copy(graph)
    found.states = {name: value for name, value in graph.states.items() if name not in names}
    return found


def chosen_precision(members: Sequence[Member], options: Options) -> str:
    """A model by itself may say what the default stands for."""
    is_open = options.precision == "auto" and members[0].record.name is None
    return members[0].source.presets.precision if is_open else options.precision


def check_sizes(graphs: Mapping[str, Graph]) -> None:
    for graph in graphs.values():
        limits.check_tensors(nested(graph.nodes), [*graph.inputs.values(), *graph.states.values()])
