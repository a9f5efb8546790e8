"""The steps from a source's graphs to a package in a folder."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mil_lower.comparison.results import Measurement, Verification
from mil_lower.conversion.classifier import add_classify
from mil_lower.conversion.members import Member
from mil_lower.conversion.options import Options
from mil_lower.graph import limits
from mil_lower.graph.core import nested
from mil_lower.graph.function import Graph
from mil_lower.graph.passes.running import run_passes
from mil_lower.legalize import after_precision, before_precision
from mil_lower.legalize.boundary import halve_outputs
from mil_lower.legalize.notes import device_notes
from mil_lower.legalize.states import store_as_digits, widen_states
from mil_lower.lowering.driver import lower
from mil_lower.lowering.rules import choose_target
from mil_lower.lowering.target import Target
from mil_lower.memories.passing import pass_memories
from mil_lower.package.description import describe
from mil_lower.package.manifest import KEY, Manifest
from mil_lower.package.reading import SavedPackage
from mil_lower.precision.casting import choose_precision
from mil_lower.precision.halving import WeightRangeError
from mil_lower.precision.memories import exact_states
from mil_lower.precision.plan import Keep
from mil_lower.precision.regions import fp32_regions
from mil_lower.saving.package import weight_file, write_package
from mil_lower.workflow.audio import Audio


@dataclass
class Prepared:
    """A model up to the choice of precision: compressed if that was asked for, and real-valued."""

    graphs: dict[str, Graph]
    manifest: Manifest
    members: Sequence[Member]
    precision: str
    target: Target
    metadata: Mapping[str, str]  # What Xcode shows.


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
    _check_sizes(graphs)  # Before measuring computes them.
    manifest = Manifest(signatures, [member.record for member in members])
    for member in members:
        mark = f"{member.record.name}: " if member.record.name else ""
        manifest.repairs += [mark + repair for repair in member.source.repairs]
        manifest.notes += [mark + note for note in member.source.presets.notes]
    manifest.notes += device_notes(graphs.values())
    manifest.notes += [note for s in signatures.values() if s.integers for note in s.integers.notes()]
    return Prepared(graphs, manifest, members, precision, choose_target(graphs, options.ios), options.metadata)


def chosen_precision(members: Sequence[Member], options: Options) -> str:
    """A model by itself may say what the default stands for."""
    is_open = options.precision == "auto" and members[0].record.name is None
    return members[0].source.presets.precision if is_open else options.precision


def build(prepared: Prepared, folder: Path, keep: Keep = lambda node: None) -> SavedPackage:
    """Write the package into an empty folder. Only its own manifest tells which states it holds as digits."""
    try:
        return _build(prepared, folder, keep, scan_weights=False)
    except WeightRangeError:  # Rare, and reading every weight beforehand would slow each conversion.
        shutil.rmtree(folder / "Data", ignore_errors=True)
        return _build(prepared, folder, keep, scan_weights=True)


def _build(prepared: Prepared, folder: Path, keep: Keep, scan_weights: bool) -> SavedPackage:
    members, target = prepared.members, prepared.target
    manifest = replace(prepared.manifest, functions=dict(prepared.manifest.functions))
    graphs, reasons = choose_precision(prepared.graphs, prepared.precision, keep, scan_weights=scan_weights)
    for name, signature in prepared.manifest.functions.items():
        graph, workflow = halve_outputs(graphs[name], signature), manifest.record_of(name).workflow
        graphs[name], manifest.functions[name] = store_as_digits(*pass_memories(graph, signature, workflow))
    graphs = {name: run_passes(graph, after_precision(target)) for name, graph in graphs.items()}
    regions = [region for graph in graphs.values() for region in fp32_regions(graph, reasons)]
    manifest.fp32_regions = [] if prepared.precision == "fp32" else list(dict.fromkeys(regions))
    _check_sizes(graphs)
    with weight_file(folder, target.ios) as weights:
        program = lower(graphs, target, weights.add)
        add_classify(program, manifest.functions, {name: m.interface.class_names for m in members for name in m.graphs})
        description = describe(graphs, manifest.functions, program, target.max_shapes, prepared.metadata)
        entries, files = description.metadata.userDefined, dict[str, bytes]()
        for member in members:
            model, rates = member.record.name, [audio.rate for audio in member.record.workflow.media(Audio).values()]
            own = member.source.presets.metadata | ({"sample_rate": str(rates[0])} if rates else {})
            entries.update({f"{model}.{key}" if model else key: text for key, text in own.items()})
            files |= {f"{model}/{key}" if model else key: data for key, data in member.source.tokenizer_files.items()}
        entries[KEY] = manifest.to_json()
        detects = members[0].interface.labels if members[0].interface.detector else ()
        return write_package(folder, program, weights, description, target.ios, files, detects)


def _check_sizes(graphs: Mapping[str, Graph]) -> None:
    for graph in graphs.values():
        limits.check_tensors(nested(graph.nodes), [*graph.inputs.values(), *graph.states.values()])
