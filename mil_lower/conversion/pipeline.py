"""The steps from a source's graphs to a package in a folder."""

from __future__ import annotations

import shutil
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from mil_lower.comparison.results import Measurement, Verification
from mil_lower.conversion.classifier import add_classify
from mil_lower.conversion.interface import wrap_interface
from mil_lower.converters.source import Source
from mil_lower.graph import limits
from mil_lower.graph.core import nested
from mil_lower.graph.function import Graph
from mil_lower.graph.passes import simplify
from mil_lower.graph.passes.running import after_pass, run_passes
from mil_lower.legalize import after_precision, before_precision
from mil_lower.legalize.boundary import halve_outputs
from mil_lower.legalize.notes import device_notes
from mil_lower.legalize.states import store_as_digits, widen_states
from mil_lower.lowering.driver import lower
from mil_lower.lowering.rules import choose_target, target_for
from mil_lower.lowering.target import Target
from mil_lower.package.description import describe
from mil_lower.package.manifest import KEY, Manifest, Signature
from mil_lower.package.options import Options
from mil_lower.package.reading import SavedPackage
from mil_lower.precision.casting import choose_precision
from mil_lower.precision.halving import WeightRangeError
from mil_lower.precision.memories import exact_states
from mil_lower.precision.plan import Keep
from mil_lower.precision.regions import fp32_regions
from mil_lower.saving.package import weight_file, write_package


class Interfaces(NamedTuple):
    """A model simplified, and under the package's names and types. That is enough to read samples for it."""

    graphs: dict[str, Graph]
    signatures: dict[str, Signature]


@dataclass
class Prepared:
    """A model up to the choice of precision: compressed if that was asked for, and real-valued."""

    graphs: dict[str, Graph]
    manifest: Manifest
    options: Options
    target: Target
    metadata: Mapping[str, str]  # User-defined entries, beside the manifest.
    tokenizer_files: Mapping[str, bytes]


class Built(NamedTuple):
    package: SavedPackage
    measurement: Measurement | None = None
    verification: Verification | None = None  # None if the package was not run.


def give_interfaces(source: Source, options: Options) -> Interfaces:
    found, target = Interfaces({}, {}), target_for(options.ios)
    for name, graph in source.functions.items():
        graph, found.signatures[name] = wrap_interface(simplify(graph), options, target, source)
        found.graphs[name] = after_pass("wrap_interface", graph)
    return found


def prepare(source: Source, interfaces: Interfaces, options: Options) -> Prepared:
    passes = before_precision(options.attention_tile)
    graphs = {name: run_passes(graph, passes) for name, graph in interfaces.graphs.items()}
    exact = exact_states(graphs, interfaces.signatures, options.precision)
    graphs = {name: widen_states(graph, exact) for name, graph in graphs.items()}
    _check_sizes(graphs)  # Before measuring computes them.
    manifest = Manifest(interfaces.signatures, options.recorded(), source.decoder, source.repairs)
    manifest.encoder_decoder = source.encoder_decoder
    manifest.notes = source.presets.notes + device_notes(graphs.values())
    manifest.notes += [note for s in interfaces.signatures.values() if s.integers for note in s.integers.notes()]
    target = choose_target(graphs, options.ios)
    rate = {"sample_rate": str(options.sample_rate)} if options.sample_rate else {}
    return Prepared(graphs, manifest, options, target, source.presets.metadata | rate, source.tokenizer_files)


def build(prepared: Prepared, folder: Path, keep: Keep = lambda node: None) -> SavedPackage:
    """Write the package into an empty folder. Only its own manifest tells which states it holds as digits."""
    try:
        return _build(prepared, folder, keep, scan_weights=False)
    except WeightRangeError:  # Rare, and reading every weight beforehand would slow each conversion.
        shutil.rmtree(folder / "Data", ignore_errors=True)
        return _build(prepared, folder, keep, scan_weights=True)


def _build(prepared: Prepared, folder: Path, keep: Keep, scan_weights: bool) -> SavedPackage:
    options, target = prepared.options, prepared.target
    manifest = replace(prepared.manifest, functions=dict(prepared.manifest.functions))
    graphs, reasons = choose_precision(prepared.graphs, options.precision, keep, scan_weights=scan_weights)
    for name, signature in prepared.manifest.functions.items():
        graphs[name], manifest.functions[name] = store_as_digits(halve_outputs(graphs[name], signature), signature)
    graphs = {name: run_passes(graph, after_precision(target)) for name, graph in graphs.items()}
    regions = [region for graph in graphs.values() for region in fp32_regions(graph, reasons)]
    manifest.fp32_regions = [] if options.precision == "fp32" else list(dict.fromkeys(regions))
    _check_sizes(graphs)
    with weight_file(folder, target.ios) as weights:
        program = lower(graphs, target, weights.add)
        add_classify(program, manifest.functions, {name: options.parts.get(name, options).labels for name in graphs})
        description = describe(graphs, manifest.functions, program, target.max_shapes, options.metadata)
        description.metadata.userDefined.update(prepared.metadata)
        description.metadata.userDefined[KEY] = manifest.to_json()
        detects = options.labels if options.detector else ()
        return write_package(folder, program, weights, description, target.ios, prepared.tokenizer_files, detects)


def _check_sizes(graphs: Mapping[str, Graph]) -> None:
    for graph in graphs.values():
        limits.check_tensors(nested(graph.nodes), [*graph.inputs.values(), *graph.states.values()])
