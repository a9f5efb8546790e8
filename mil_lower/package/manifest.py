"""What mil-lower records in a package's metadata: the source's names and types, and how it was converted."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.types import DTYPES
from mil_lower.package.candidates import Detector
from mil_lower.package.digits import OF_FLOAT, OF_INTEGER
from mil_lower.package.integer_bounds import IntegerBounds
from mil_lower.package.pixels import Pixels
from mil_lower.package.records import Record
from mil_lower.package.stages import stages_of
from mil_lower.package.stored_json import damaged, from_data, to_data
from mil_lower.workflow.stages import IDS, LOGITS, POSITION

if TYPE_CHECKING:
    from mil_lower.package.reading import SavedPackage

KEY = "mil_lower"
FORMAT = 2
_METADATA = f"'{KEY}' metadata"


@dataclass
class Port:
    """An input, output or state. A flexible dim is a string: its formula, or "?" if it depends on the data."""

    name: str  # In the source.
    feature: str  # In the package.
    dtype: str  # In the source.
    shape: list[int | str]  # In the source.
    carried: list[int | str]  # In the package.
    counts: dict[str, str] = field(default_factory=dict)  # For a padded output: by axis, the feature with its length.
    image: Pixels | None = None  # For what the package carries as an image.
    half: bool = False  # The package carries it as Float16, although the source's floats are wider.
    # For a flexible output, under "shape" and "carried": the sizes that each axis may have, such as "4..1499".
    ranges: dict[str, list[str]] = field(default_factory=dict)
    digits: int = 0  # For a state that is kept exactly: how many fp16 numbers stand for each of its own.

    def shown(self, key: str) -> list[str]:
        """ "shape" or "carried" for a reader."""
        return list(map(str, self.ranges.get(key) or getattr(self, key)))


@dataclass
class Classifier:
    """The two features that a classifier has beside the source's outputs."""

    label: str
    probabilities: str
    scores: str  # The source's output that they come from.
    softmax: bool  # Whether one was added.


@dataclass
class Signature:
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    states: list[Port] = field(default_factory=list)
    dims: dict[str, str] = field(default_factory=dict)  # The sizes of each named dim, as `--dim` spells them.
    filler: str | None = None  # An input that exists only because Core ML wants one.
    classifier: Classifier | None = None
    detector: Detector | None = None  # Then the outputs are the candidates, which stay inside the pipeline.
    integers: IntegerBounds | None = None  # Checks that the inputs keep its integers within int32.


@dataclass(frozen=True)
class Fp32Region:
    """Connected nodes that are computed in fp32."""

    nodes: tuple[str, ...]  # The source's, in order.
    reasons: tuple[str, ...]
    macs: int  # Multiply-accumulates, at the largest sizes.

    def __str__(self) -> str:
        span = self.nodes[0] if len(self.nodes) == 1 else f"{self.nodes[0]} to {self.nodes[-1]}"
        return f"{span}{f' ({len(self.nodes)} nodes)' * (len(self.nodes) > 2)}: {'; '.join(self.reasons)}"


@dataclass
class Manifest:
    functions: dict[str, Signature]
    models: list[Record]
    repairs: list[str] = field(default_factory=list)  # Where the front end departed from the letter of the model.
    fp32_regions: list[Fp32Region] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # How to call the package, and what a device may get wrong.
    compression: Any = None  # The JSON data of a `compression.record.Compression`.

    def record_of(self, function: str) -> Record:
        return next(record for record in self.models if function in record.workflow.functions)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **to_data(self)}, separators=(",", ":"))


def read_manifest(package: SavedPackage) -> Manifest | None:
    """None if another tool made the package."""
    spec = package.spec
    if (text := spec.description.metadata.userDefined.get(KEY)) is None:
        return None
    try:
        if (data := json.loads(text))["format"] > FORMAT:
            raise UnsupportedError(f"the package has format {data['format']}: upgrade mil-lower to open it")
        if data["format"] < FORMAT:
            from mil_lower.package.migration import from_format_1

            data = from_format_1(data, package)
        manifest = from_data({key: data[key] for key in data if key != "format"}, Manifest, _METADATA)
        for entry in spec.description.functions or [stages_of(spec)[0].description]:
            signature = manifest.functions[getattr(entry, "name", "main")]
            _check_features(signature, entry)
            _require(bool(signature.detector) == spec.HasField("pipeline"), "it is of another kind")
        _check_workflows(manifest)
        _require(all(region.nodes for region in manifest.fp32_regions), "a region has no nodes")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, StopIteration) as error:
        raise damaged(_METADATA, repr(error)) from None
    return manifest


def _check_workflows(manifest: Manifest) -> None:
    called = [function for record in manifest.models for function in record.workflow.functions]
    _require(sorted(called) == sorted(manifest.functions), f"its workflows call {called}")
    for workflow in (record.workflow for record in manifest.models):
        own = [manifest.functions[name] for name in workflow.functions]
        _require(set(workflow.inputs) <= {port.name for one in own for port in one.inputs}, list(workflow.inputs))
        _require(set(workflow.outputs) <= {port.name for one in own for port in one.outputs}, list(workflow.outputs))
        made = set[str]()
        for call in workflow.calls:
            signature = manifest.functions[call.function]
            _require(set(call.takes) <= made & {port.name for port in signature.inputs}, call)
            made |= {port.name for port in signature.outputs}
        held = [port for one in own for port in (*one.inputs, *one.states)]
        for name, memory in workflow.memories.items():
            _require(memory.shape in [port.shape for port in held if port.name == name], memory)
        if stream := workflow.stream:
            (signature,) = own
            _require(stream.padding in (None, *(port.name for port in signature.inputs)), stream.padding)
            for ports, timed in ((signature.inputs, stream.inputs), (signature.outputs, stream.outputs)):
                sizes = {port.name: port.shape for port in ports}
                _require(all(sizes[name][one.axis] == one.steps for name, one in timed.items()), timed)
        if stage := workflow.generate:
            _require(not stage.stray_tokens(), "a token is out of range")
            for function in stage.functions:
                signature = manifest.functions[function.name]
                shapes = {port.name: port.shape for port in (*signature.inputs, *signature.outputs)}
                _require(shapes[IDS] == [1, function.tokens] and POSITION in shapes, function)
                _require(function.logits == (LOGITS in shapes), function)


def _check_port(port: Port) -> None:
    _require(port.dtype in {dtype.name for dtype in DTYPES} and port.digits in (0, OF_INTEGER, OF_FLOAT), port)
    _require(all(isinstance(size, str) or size >= 0 for size in port.shape + port.carried), port)
    _require(all(int(axis) in range(len(port.shape)) for axis in port.counts), port)
    _require(not port.image or len(port.image.layout) == len(port.shape), port)


def _check_features(signature: Signature, description: Any) -> None:
    """A tool that renames a package's features leaves the metadata behind."""
    inputs = {port.feature for port in signature.inputs} | ({signature.filler} if signature.filler else set())
    outputs = {feature for port in signature.outputs for feature in (port.feature, *port.counts.values())}
    outputs |= {signature.classifier.label, signature.classifier.probabilities} if signature.classifier else set()
    missing = (inputs - {f.name for f in description.input}) | (outputs - {f.name for f in description.output})
    _require(not missing, f"the package has no feature {', '.join(sorted(map(repr, missing)))}")
    _require(not signature.integers or set(signature.integers.inputs) <= {p.name for p in signature.inputs}, "integers")
    for port in (*signature.inputs, *signature.outputs, *signature.states):
        _check_port(port)


def _require(holds: bool, fault: object) -> None:
    if not holds:
        raise ValueError(fault)
