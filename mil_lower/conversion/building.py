"""Writing a prepared model as a package, or as a folder of them if it is too large for one."""

from __future__ import annotations

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mil_lower.conversion.classifier import add_classify
from mil_lower.conversion.pipeline import Prepared, check_sizes
from mil_lower.conversion.stream_state import pack_stream
from mil_lower.cutting import cut, weight_bytes
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Node, Value
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.passes.running import run_passes
from mil_lower.graph.types import INT32
from mil_lower.legalize import after_precision
from mil_lower.legalize.boundary import halve_outputs
from mil_lower.legalize.long_axes import cut_long_axes
from mil_lower.legalize.states import store_as_digits
from mil_lower.lowering.driver import lower
from mil_lower.lowering.rules import choose_target
from mil_lower.lowering.target import Target
from mil_lower.memories.layout import NEXT_POSITION
from mil_lower.memories.packing import pack
from mil_lower.package.description import describe
from mil_lower.package.manifest import KEY, Manifest, Port, Signature
from mil_lower.package.parts import PART_KEY, part_mark, part_name, write_index
from mil_lower.package.reading import SavedPackage, joined
from mil_lower.precision.casting import choose_precision
from mil_lower.precision.halving import WeightRangeError
from mil_lower.precision.plan import Keep
from mil_lower.precision.regions import fp32_regions
from mil_lower.saving.package import weight_file, write_package
from mil_lower.summary import format_size
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Memory

PART_SIZE = 950 * 10**6  # Rule N27.
Functions = dict[str, Graph]


def build(prepared: Prepared, folder: Path, keep: Keep = lambda node: None) -> SavedPackage:
    """Replaces all that is in `folder`. Only the package's own manifest tells how it holds its states."""
    try:
        return _build(prepared, folder, keep, scan_weights=False)
    except WeightRangeError:  # Rare, and reading every weight beforehand would slow each conversion.
        return _build(prepared, folder, keep, scan_weights=True)


def _build(prepared: Prepared, folder: Path, keep: Keep, scan_weights: bool) -> SavedPackage:
    graphs, reasons = choose_precision(prepared.graphs, prepared.precision, keep, scan_weights=scan_weights)
    for name, signature in (manifest := prepared.manifest).functions.items():
        graphs[name] = halve_outputs(graphs[name], signature)
        if (memories := manifest.record_of(name).workflow.memories) and all(one.output for one in memories.values()):
            graphs[name].outputs.pop(NEXT_POSITION, None)
    stated = prepared.options.part_size
    most = room = stated or PART_SIZE
    while True:
        parts = _parts(graphs, prepared, room)
        package = _write(parts, prepared, reasons, folder)
        if (largest := max(part.weight_bytes for part in package.each)) <= most:
            return package
        if (planned := max(map(weight_bytes, parts))) > room:
            if not stated:
                return package
            raise InvalidError(
                f"it cannot be cut into parts of {format_size(most)}, since {format_size(largest)} of its weights "
                "must stay together: raise --part-size, or compress it with --weights"
            )
        room = planned - (largest - most)  # Legalizing has added some constants.


def _parts(graphs: Functions, prepared: Prepared, room: int) -> list[Functions]:
    if weight_bytes(graphs) <= room or prepared.members[0].interface.detector:  # A pipeline has one program.
        return [graphs]
    generates = all(record.workflow.generate for record in prepared.manifest.models)
    return cut({name: cut_long_axes(graph, prepared.target) for name, graph in graphs.items()}, room, generates)


def _write(parts: Sequence[Functions], prepared: Prepared, reasons: Mapping[Node, str], folder: Path) -> SavedPackage:
    shutil.rmtree(folder)
    folder.mkdir()
    parts, manifest = _with_packed_memories(parts, prepared.manifest)
    target = _target_of(parts, prepared)
    parts = [{name: run_passes(graph, after_precision(target)) for name, graph in part.items()} for part in parts]
    regions = [region for part in parts for graph in part.values() for region in fp32_regions(graph, reasons)]
    manifest.fp32_regions = [] if prepared.precision == "fp32" else list(dict.fromkeys(regions))
    entries, files = dict[str, str](), dict[str, bytes]()
    for member in prepared.members:
        model, rates = member.record.name, [audio.rate for audio in member.record.workflow.media(Audio).values()]
        own = member.source.presets.metadata | ({"sample_rate": str(rates[0])} if rates else {})
        entries |= {f"{model}.{key}" if model else key: text for key, text in own.items()}
        files |= {f"{model}/{key}" if model else key: data for key, data in member.source.tokenizer_files.items()}
    stored = manifest.to_json()
    if len(parts) == 1:
        return _write_one(parts[0], prepared, manifest, target, folder, entries | {KEY: stored}, files)
    written = []
    for number, part in enumerate(parts, 1):
        path, mark = folder / part_name(prepared.options.name, number), part_mark(number, len(parts), stored)
        written.append(_write_one(part, prepared, manifest, target, path, entries | {PART_KEY: mark}, files))
        files = {}
    write_index(folder, [part.path.name for part in written], stored)
    return joined(folder, written, stored)


def _target_of(parts: Sequence[Functions], prepared: Prepared) -> Target:
    """A part may need a newer system than the whole, since it has more inputs."""
    try:
        needed = [choose_target(part, prepared.options.ios) for part in parts]
    except UnsupportedError as error:
        raise UnsupportedError(f"in one of its parts, {error}. A larger --part-size keeps it whole") from error
    return max([prepared.target, *needed], key=lambda target: target.ios)


def _with_packed_memories(parts: Sequence[Functions], old: Manifest) -> tuple[list[Functions], Manifest]:
    """The parts with the states and the passed memories that they will have, and the manifest that lists those."""
    new: list[Functions] = [{} for _ in parts]
    manifest = replace(old, functions=dict(old.functions), models=[])
    for record in old.models:
        workflow, memories = record.workflow, dict[str, Memory]()
        for name in workflow.functions:
            states = [port for port in old.functions[name].states if port.name not in workflow.memories]
            given = {feature for part in parts if name in part for feature in part[name].outputs}
            outputs = [port for port in old.functions[name].outputs if port.feature in given]
            manifest.functions[name] = replace(old.functions[name], states=states, outputs=outputs)
        for number, part in enumerate(parts):
            ending = f"_{number + 1}" if len(parts) > 1 else ""
            own = {name: part[name] for name in workflow.functions if name in part}
            packed, homes = (pack_stream if workflow.stream else pack)(own, workflow, ending)
            memories |= homes
            for name, graph in packed.items():
                signature = _with_ports(manifest.functions[name], graph, {*homes, *(m.output for m in homes.values())})
                new[number][name], manifest.functions[name] = store_as_digits(graph, signature)
                if not graph.outputs:  # It only writes the state, and Core ML needs an output.
                    new[number][name].output(f"done{ending}", constant([0], INT32))
        manifest.models.append(replace(record, workflow=replace(workflow, memories=memories)))
    return [{name: part[name] for name in old.functions if name in part} for part in new], manifest


def _with_ports(signature: Signature, graph: Graph, names: set[str | None]) -> Signature:
    def ports(values: Mapping[str, Value]) -> list[Port]:
        shapes = {key: (x.dtype.name, [int(size) for size in x.shape]) for key, x in values.items() if key in names}
        return [Port(key, key, dtype, [*shape], [*shape]) for key, (dtype, shape) in shapes.items()]

    return replace(
        signature,
        inputs=signature.inputs + ports(graph.inputs),
        outputs=signature.outputs + ports(graph.outputs),
        states=signature.states + ports(graph.states),
    )


def _write_one(
    graphs: Functions,
    prepared: Prepared,
    manifest: Manifest,
    target: Target,
    folder: Path,
    entries: Mapping[str, str],
    tokenizer_files: Mapping[str, bytes],
) -> SavedPackage:
    check_sizes(graphs)
    signatures, members = {name: manifest.functions[name] for name in graphs}, prepared.members
    for name, signature in signatures.items():
        if signature.classifier and signature.classifier.probabilities not in graphs[name].outputs:
            signatures[name] = replace(signature, classifier=None)
    with weight_file(folder, target.ios) as weights:
        program = lower(graphs, target, weights.add)
        add_classify(program, signatures, {name: m.interface.class_names for m in members for name in m.graphs})
        description = describe(graphs, signatures, program, target.max_shapes, prepared.options.metadata)
        description.metadata.userDefined.update(entries)
        detects = members[0].interface.labels if members[0].interface.detector else ()
        return write_package(folder, program, weights, description, target.ios, tokenizer_files, detects)
