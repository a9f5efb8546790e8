"""What a package holds, as an app will see it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from mil_lower.checks.stages import misread_scores
from mil_lower.comparison.results import Measurement, Verification
from mil_lower.compression.record import Compression
from mil_lower.compression.savings import bytes_saved
from mil_lower.compression.selection import LEAST_SIZE
from mil_lower.compute_units import FALLBACK
from mil_lower.graph.phrases import first_few
from mil_lower.graph.streaming.schedule import Stream
from mil_lower.package.description import METADATA_FIELDS
from mil_lower.package.manifest import Fp32Region, Manifest, Signature
from mil_lower.package.parts import PART_KEY
from mil_lower.package.reading import SavedPackage
from mil_lower.package.targets import oldest_systems
from mil_lower.placement.cautions import layout_cautions
from mil_lower.placement.footprint import PHONE_BYTES, Footprint, footprint
from mil_lower.placement.loading import default_compute_units
from mil_lower.placement.plan import plan_program
from mil_lower.placement.wording import headline
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.maps import Depth
from mil_lower.workflow.picture import Picture
from mil_lower.workflow.segments import Segments

_MOST_REGIONS = 8  # That are printed.
_MOST_FUNCTIONS = 6  # That are named beside a feature.
_FORMATS = {"int8": 8, "palette6": 6, "palette4": 4}  # That suit the Neural Engine, with their bits.


@dataclass(frozen=True)
class Feature:
    """An input, output or state."""

    name: str
    type: str  # In Swift.
    source: str | None  # Its name and type in the source model, where they differ.
    function: str | None  # In a package with several functions, unless they share it.


@dataclass(frozen=True)
class Streaming:
    """How a stream is called. The outputs go by the source's names."""

    chunk: int
    steps: dict[str, int]  # Of each output, in a call.
    delay: dict[str, int]  # The steps of each output to drop at the start.
    padding: str | None  # The input that tells where the clip ends.


@dataclass(frozen=True)
class Summary:
    package: str
    inputs: list[Feature]
    outputs: list[Feature]
    states: list[Feature]
    ops: int  # Not counting constants.
    op_types: dict[str, int]
    size: int  # Bytes on disk.
    precision: str  # "fp16", "fp32" or "mixed".
    target: str  # The oldest iOS that loads it.
    macos: str
    bytes_saved: int = 0  # By compressing the weights.
    metadata: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    fp32_regions: list[Fp32Region] = field(default_factory=list)
    verification: Verification | None = None  # From `convert`, if it ran the package.
    neural_engine: str = ""  # The estimated plan, in one line.
    measurement: Measurement | None = None  # From `convert`, under precision "auto".
    compression: Compression | None = None
    parts: dict[str, int] = field(default_factory=dict)  # If it is a folder, each package's bytes of weights.
    compute_units: str = "ALL"  # Core ML's, unless the user names others.
    phone_bytes: int | None = None  # The memory that a language model is estimated to need.
    stream: Streaming | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        kinds = {"input": self.inputs, "state": self.states, "output": self.outputs}
        functions = list(dict.fromkeys(f.function for own in kinds.values() for f in own if f.function))
        rows = [(kind, *row) for kind, features in kinds.items() for row in _rows(features, functions)]
        width = max((len(name) for _, name, _ in rows), default=0)
        facts = f"{self.ops:,} ops, {format_size(self.size)}, {self.precision}, {self.target} / {self.macos} or later"
        share = self.bytes_saved / (self.bytes_saved + self.size)
        regions = list(dict.fromkeys(map(str, self.fp32_regions)))  # Functions may have the same ones.
        hidden = len(regions) - _MOST_REGIONS
        lines = [
            *([f"functions: {', '.join(functions)}"] if functions else []),
            *(f"{kind:<6}  {name:<{width}}  {type}" for kind, name, type in rows),
            facts,
            *(f"part    {name}, {format_size(size)} of weights" for name, size in self.parts.items()),
            *([f"Neural Engine, estimated: {self.neural_engine}"] if self.neural_engine else []),
            *([f"compressed weights save {format_size(self.bytes_saved)} ({share:.0%})"] if share > 0 else []),
            *(f"fp32    {region}" for region in regions[:_MOST_REGIONS]),
            *([f"fp32    and {hidden} more"] if hidden > 0 else []),
            *(f"{key}: {' '.join(text.split())}" for key, text in self.metadata.items()),
            *self.notes,
        ]
        loss = [str(self.compression)] if self.compression else []
        verdict = [] if self.verification is None else [str(self.verification)]
        verdict += self.measurement.notes if self.measurement else []
        return "\n".join([self.package, *(f"  {line}" for line in lines), *loss, *verdict])


def _rows(features: list[Feature], functions: list[str]) -> Iterator[tuple[str, str]]:
    """A name and a type for each distinct feature, with the functions that have it unless they all do."""
    owners: dict[str, dict[str, list[str]]] = {}  # By name, and then by type.
    for f in features:
        type = f"{f.type}  (from {f.source})" if f.source else f.type
        owners.setdefault(f.name, {}).setdefault(type, []).extend([f.function] if f.function else functions)
    for name, types in owners.items():
        for type, own in types.items():
            yield name, type if own == functions else f"{type}  in {first_few(own, _MOST_FUNCTIONS)}"


def format_size(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def size_on_disk(package: Path) -> int:
    return sum(file.stat().st_size for file in package.rglob("*") if file.is_file())


def summarize(package: SavedPackage) -> Summary:
    path, spec, program, manifest = package.path, package.spec, package.program, package.manifest
    description = spec.description
    features: dict[str, list[Feature]] = {"input": [], "output": [], "state": []}
    for name, entry in program.descriptions.items():
        function = name if program.is_multifunction else None
        signature = manifest.functions.get(name) if manifest else None
        ports = {p.feature: p for p in (*signature.inputs, *signature.outputs, *signature.states)} if signature else {}
        for kind, found in features.items():
            for feature in getattr(entry, kind):
                port = ports.get(feature.name)
                swift, source = _swift_type(feature.type, port.shown("carried") if port else None), None
                if port and (
                    port.name != port.feature or port.shape != port.carried or port.dtype.title() not in swift
                ):
                    source = f"{port.name}: {port.dtype}{_spelled(port.shown('shape'))}"
                found.append(Feature(feature.name, swift, source, function))
    ops = [op for op in program.ops() if not op.is_constant]
    op_types = Counter(op.type for op in ops)
    computed = {v.dtype for op in ops if op.type != "cast" for v in op.outputs}
    precision = "fp32" if "fp16" not in computed else "mixed" if "fp32" in computed else "fp16"
    size = size_on_disk(path)
    inputs, outputs, states = features.values()
    systems = oldest_systems(spec.specificationVersion)
    shared = Counter(replace(state, function=None) for state in states)
    states = [state for state in states if shared[replace(state, function=None)] == 1]
    states += [state for state, count in shared.items() if count > 1]
    notes = _function_notes(manifest) if manifest else []
    if mark := description.metadata.userDefined.get(PART_KEY):
        notes.append(f"This is part {mark.partition(',')[0]} of a model. Other commands take their folder.")
    notes += manifest.repairs + manifest.notes if manifest else []
    plans = plan_program(program)
    units, memory = default_compute_units(package, plans), footprint(package)
    cautions = list(dict.fromkeys(c for part in package.each for c in layout_cautions(part.program, part.weight_bytes)))
    is_compressed = any(op.type.startswith("constexpr") for op in program.ops())
    float_bits = None if is_compressed else 32 if precision == "fp32" else 16
    notes += _phone_notes(units, memory, float_bits) if memory else []
    warnings = (*(caution for caution in cautions if caution.rule == "N20"), misread_scores(spec))
    notes += [f"Warning: {warning}." for warning in warnings if warning]
    compression = Compression.of(package)
    saved = sum(bytes_saved(part.program) for part in package.each) - (compression.factor_bytes if compression else 0)
    if not saved and manifest and manifest.models[0].aim.weights:
        notes.append(f"--weights saved nothing: it compresses only float weights of {LEAST_SIZE:,} elements or more.")
    return Summary(
        *(str(path), inputs, outputs, states, len(ops), dict(op_types.most_common()), size, precision, *systems),
        bytes_saved=saved,
        metadata={key: text for key, name in METADATA_FIELDS.items() if (text := getattr(description.metadata, name))},
        notes=notes,
        neural_engine=headline(plans, cautions),
        parts={part.path.name: part.weight_bytes for part in package.parts},
        compute_units=units,
        phone_bytes=memory.total if memory else None,
        fp32_regions=manifest.fp32_regions if manifest else [],
        compression=compression,
        stream=_streaming(manifest.record_of(program.default_function).workflow.stream) if manifest else None,
    )


def _streaming(stream: Stream | None) -> Streaming | None:
    if stream is None:
        return None
    steps, delay = ({name: getattr(one, key) for name, one in stream.outputs.items()} for key in ("steps", "delay"))
    return Streaming(stream.chunk, steps, delay, stream.padding)


def _stream_notes(stream: Stream, rate: int | None) -> Iterator[str]:
    for name, one in stream.outputs.items():
        late = f"{one.delay:,} late" if one.delay else "with no delay"
        if rate and one.delay:
            late += f" ({1000 * one.delay * stream.chunk / one.steps / rate:.4g} ms)"
        yield f"Each call takes {stream.chunk:,} steps of a stream, and gives {one.steps:,} of '{name}', {late}."
    if stream.padding:
        yield f"'{stream.padding}' is 0 while the clip lasts, and then counts the steps that were given after its end."


def _phone_notes(units: str, memory: Footprint, float_bits: int | None) -> Iterator[str]:
    """For a language model, whose weights have `float_bits` unless they are compressed."""
    if units != FALLBACK:  # Otherwise the line on the Neural Engine names them.
        choice = ", so Core ML may choose the GPU" if units == "ALL" else ""
        yield f"`load` and the Swift use the compute units {units}{choice}. If loading fails, they use {FALLBACK}."
    copies = f", {format_size(memory.copies)} for a second loaded function (rule N29)," if memory.copies else ""
    parts = f"{format_size(memory.weights)} of weights{copies} and {format_size(memory.cache)} of cache"
    yield f"Memory on a phone, estimated: {format_size(memory.total)}. That is {parts}."
    if memory.total > PHONE_BYTES:
        sizes = {name: memory.with_weights_scaled(bits / float_bits) for name, bits in _FORMATS.items() if float_bits}
        advice = "Use fewer bits in --weights, a smaller --context or a smaller model"
        if name := next((name for name, size in sizes.items() if size <= PHONE_BYTES), None):
            advice = f"With `mil-lower convert MODEL --weights {name}` it would need about {format_size(sizes[name])}"
        yield f"Warning: that is more than half of a phone's 8 GB. {advice}."


def _function_notes(manifest: Manifest) -> list[str]:
    """Those that all the functions share are given once."""
    by_function = {
        name: list(_notes(signature, manifest.record_of(name).workflow))
        for name, signature in manifest.functions.items()
    }
    shared = [note for note in next(iter(by_function.values()), []) if all(note in own for own in by_function.values())]
    return shared + [f"{name}: {note}" for name, own in by_function.items() for note in own if note not in shared]


def _notes(signature: Signature, workflow: Workflow) -> Iterator[str]:
    for port in signature.outputs:
        if image := port.image:
            value = "value" if set(image.std) == {1} else f"value * {_spelled(f'{n:g}' for n in image.std)}"
            value = f"({value} + {_spelled(f'{n:g}' for n in image.mean)})" if any(image.mean) else value
            scaled = value if image.scale == 1 else f"{value} * {1 / image.scale:g}"
            kept = "in fp16" if image.floats else "clipped to 0..255"
            yield f"A pixel of {port.feature} is the model's {scaled}, {kept}."
    for port in signature.inputs:
        if image := port.image:
            mean, std = (_spelled(f"{number:g}" for number in numbers) for numbers in (image.mean, image.std))
            scaled = "pixel" if image.scale == 1 else f"pixel / {1 / image.scale:g}"
            shifted = f"({scaled} - {mean})" if any(image.mean) else scaled
            yield f"The model reads {port.feature} as {shifted}{f' / {std}' * (set(image.std) != {1})}."
        if isinstance(picture := workflow.inputs.get(port.name), Picture):
            yield f"For {port.feature}, {workflow.sight.tiling or picture if workflow.sight else picture}."
            crops = picture.fit in ("crop", "unscaled") or min(picture.share or [1]) < 1
            if crops and any(isinstance(meaning, Depth | Segments) for meaning in workflow.outputs.values()):
                yield (
                    "Warning: the model sees only the middle of a photo, and as in transformers its answer is "
                    f"stretched over the whole. To line it up, pass --image {port.name} --fit stretch --share 1."
                )
    for rate in {audio.rate for audio in workflow.media(Audio).values()}:
        yield f"The model's audio is at {rate} Hz."
    if workflow.stream:
        yield from _stream_notes(workflow.stream, next((one.rate for one in workflow.media(Audio).values()), None))
    if signature.filler:
        yield f"Core ML needs an input (rule A15), so pass any number as '{signature.filler}'."
    if signature.detector:
        yield str(signature.detector)
    if classifier := signature.classifier:
        how = "a softmax of" if classifier.softmax else "taken unchanged from"
        yield f"The probabilities are {how} the output '{classifier.scores}'."


def _spelled(shape: Any) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _range(sizes: Any) -> str:
    low, high = sizes.lowerBound, sizes.upperBound
    return str(low) if low == high else f"{low}..{high if high >= 0 else ''}"


def _enum_name(message: Any, name: str) -> str:
    known = message.DESCRIPTOR.fields_by_name[name].enum_type.values_by_number.get(getattr(message, name))
    return str(known.name) if known else "unknown"


def _swift_type(type: Any, carried: list[str] | None) -> str:
    kind = type.WhichOneof("Type")
    if kind == "imageType":
        image = type.imageType
        sizes = " or ".join(dict.fromkeys(f"{s.width}x{s.height}" for s in image.enumeratedSizes.sizes or [image]))
        if image.HasField("imageSizeRange"):
            sizes = f"{_range(image.imageSizeRange.widthRange)} x {_range(image.imageSizeRange.heightRange)}"
        return f"CVPixelBuffer {_enum_name(image, 'colorSpace')} {sizes}"
    if kind == "dictionaryType":
        return f"[{'Int64' if type.dictionaryType.HasField('int64KeyType') else 'String'}: Double]"
    if kind not in ("multiArrayType", "stateType"):
        return str(kind).removesuffix("Type").title() + ("?" if type.isOptional else "")
    array = type.multiArrayType if kind == "multiArrayType" else type.stateType.arrayType
    shape = _spelled(array.shape or carried or "?")
    if ranges := array.shapeRange.sizeRanges:
        shape = _spelled(map(_range, ranges))
    elif listed := array.enumeratedShapes.shapes:
        shape = " or ".join(dict.fromkeys(_spelled(entry.shape) for entry in listed))
    element = _enum_name(array, "dataType").title()
    return f"{'MLMultiArray' if kind == 'multiArrayType' else 'MLState'} {element} {shape}"
