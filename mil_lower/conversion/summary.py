"""What a package holds, as an app will see it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mil_lower.apple import MIL_pb2, ct
from mil_lower.package.manifest import Manifest
from mil_lower.package.targets import oldest_systems


@dataclass(frozen=True)
class Feature:
    """An input, output or state."""

    name: str
    type: str  # In Swift.
    source: str | None  # Its name and type in the source model, where they differ.
    function: str | None  # In a package with several functions.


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

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        rows = [
            (
                kind,
                f"{f.function}: {f.name}" if f.function else f.name,
                f.type + f"  (from {f.source})" * bool(f.source),
            )
            for kind, features in (("input", self.inputs), ("state", self.states), ("output", self.outputs))
            for f in features
        ]
        width = max((len(name) for _, name, _ in rows), default=0)
        facts = f"{self.ops:,} ops, {format_size(self.size)}, {self.precision}, {self.target} / {self.macos} or later"
        return "\n".join(
            [self.package, *(f"  {kind:<6}  {name:<{width}}  {t}" for kind, name, t in rows), f"  {facts}"]
        )


def format_size(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB" if size >= 1e6 else f"{size / 1e3:.1f} kB"


def summarize(path: Path, spec: Any) -> Summary:
    manifest, description = Manifest.of(spec), spec.description
    features: dict[str, list[Feature]] = {"input": [], "output": [], "state": []}
    for entry in description.functions or [description]:
        function = entry.name if description.functions else None
        signature = manifest.functions.get(function or "main") if manifest else None
        ports = {p.feature: p for p in (*signature.inputs, *signature.outputs, *signature.states)} if signature else {}
        for kind, found in features.items():
            for feature in getattr(entry, kind):
                port = ports.get(feature.name)
                swift, source = _swift_type(feature.type, port.carried if port else None), None
                if port and (
                    port.name != port.feature or port.shape != port.carried or port.dtype.title() not in swift
                ):
                    source = f"{port.name}: {port.dtype}{_spelled(port.shape)}"
                found.append(Feature(feature.name, swift, source, function))
    blocks = [f.block_specializations[f.opset] for f in spec.mlProgram.functions.values()]
    operations = [op for block in blocks for op in _operations(block) if not op.type.startswith("const")]
    op_types = Counter(op.type for op in operations)
    computed = {v.type.tensorType.dataType for op in operations if op.type != "cast" for v in op.outputs}
    precision = "fp32" if MIL_pb2.FLOAT16 not in computed else "mixed" if MIL_pb2.FLOAT32 in computed else "fp16"
    size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
    inputs, outputs, states = features.values()
    systems = oldest_systems(spec.specificationVersion)
    return Summary(
        str(path), inputs, outputs, states, len(operations), dict(op_types.most_common()), size, precision, *systems
    )


def _operations(block: Any) -> Iterator[Any]:
    for op in block.operations:
        yield op
        for inner in op.blocks:
            yield from _operations(inner)


def _spelled(shape: Any) -> str:
    return f"[{', '.join(map(str, shape))}]"


def _swift_type(type: Any, carried: list[int | str] | None) -> str:
    kind = type.WhichOneof("Type")
    if kind == "imageType":
        colours = ct.proto.FeatureTypes_pb2.ImageFeatureType.ColorSpace.Name(type.imageType.colorSpace)
        return f"CVPixelBuffer {colours} {type.imageType.width}x{type.imageType.height}"
    if kind == "dictionaryType":
        return f"[{'Int64' if type.dictionaryType.HasField('int64KeyType') else 'String'}: Double]"
    if kind not in ("multiArrayType", "stateType"):
        return str(kind).removesuffix("Type").title()
    array = type.multiArrayType if kind == "multiArrayType" else type.stateType.arrayType
    shape = _spelled(array.shape or carried or "?")
    if ranges := array.shapeRange.sizeRanges:
        shape = _spelled(
            r.lowerBound if r.lowerBound == r.upperBound else f"{r.lowerBound}..{r.upperBound}" for r in ranges
        )
    elif listed := array.enumeratedShapes.shapes:
        shape = " or ".join(dict.fromkeys(_spelled(entry.shape) for entry in listed))
    element = ct.proto.FeatureTypes_pb2.ArrayFeatureType.ArrayDataType.Name(array.dataType).title()
    return f"{'MLMultiArray' if kind == 'multiArrayType' else 'MLState'} {element} {shape}"
