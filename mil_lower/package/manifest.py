"""What mil-lower records in a package's metadata: the source's names and types, and how it was converted."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from mil_lower.converters.decoder import Decoder
from mil_lower.converters.encoder_decoder import EncoderDecoder
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import DTYPES
from mil_lower.package.candidates import Detector
from mil_lower.package.digits import OF_FLOAT, OF_INTEGER
from mil_lower.package.integer_bounds import IntegerBounds
from mil_lower.package.pixels import Pixels
from mil_lower.package.stages import stages_of

KEY = "mil_lower"
FORMAT = 2
SAMPLE_RATES = range(100, 1_000_001)
_OPTIONAL = (
    "half",
    "digits",
    "sample_rate",
    "detector",
    "stretched",
    "compression",
    "integers",
)  # Keys that are written only if they are set.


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
        """ "shape" or "carried" for a reader. An older package has no ranges, and its long formulas are left out."""
        sizes = map(str, self.ranges.get(key) or getattr(self, key))
        return ["?" if "(" in size else size for size in sizes]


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
    sample_rate: int | None = None  # Of its audio, in Hz.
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
    options: dict[str, Any] = field(default_factory=dict)  # The arguments of `convert`.
    decoder: Decoder | None = None
    repairs: list[str] = field(default_factory=list)  # Where the front end departed from the letter of the model.
    fp32_regions: list[Fp32Region] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # How to call the package, and what a device may get wrong.
    encoder_decoder: EncoderDecoder | None = None
    compression: Any = None  # The JSON data of a `compression.record.Compression`.
    format: int = FORMAT

    def to_json(self) -> str:
        fields = asdict(self, dict_factory=lambda items: {k: v for k, v in items if v or k not in _OPTIONAL})
        source = {key: known for key in ("decoder", "encoder_decoder", "repairs") if (known := fields.pop(key))}
        return json.dumps({"format": fields.pop("format"), **fields, "source": source}, separators=(",", ":"))

    @classmethod
    def of(cls, spec: Any) -> Manifest | None:
        """The manifest in a Core ML model's metadata. None if another tool made the model."""
        text = spec.description.metadata.userDefined.get(KEY)
        if text is None:
            return None
        try:
            fields = json.loads(text)
            if fields["format"] > FORMAT:
                raise UnsupportedError(f"the package has format {fields['format']}: upgrade mil-lower to open it")
            functions = {name: _signature(**signature) for name, signature in fields["functions"].items()}
            for entry in spec.description.functions or [stages_of(spec)[0].description]:
                if (name := getattr(entry, "name", "main")) in functions:
                    _check_features(functions[name], entry)
                    _require(bool(functions[name].detector) == spec.HasField("pipeline"), "it is of another kind")
            source = dict(fields["source"])
            decoder = Decoder.from_json(source["decoder"]) if source.get("decoder") is not None else None
            regions = [_region(**region) for region in fields.get("fp32_regions", [])]
            repairs, notes = list(_texts(source.get("repairs", []))), list(_texts(fields.get("notes", [])))
            pair = EncoderDecoder.from_json(source["encoder_decoder"]) if "encoder_decoder" in source else None
            options = dict(fields["options"])
            return cls(
                functions, options, decoder, repairs, regions, notes, pair, fields.get("compression"), fields["format"]
            )
        except (ValueError, LookupError, ArithmeticError, TypeError, AttributeError, RecursionError) as error:
            raise InvalidError(f"the package's '{KEY}' metadata is damaged: {error!r}") from None


def _texts(items: Any) -> tuple[str, ...]:
    _require(isinstance(items, list) and all(isinstance(text, str) for text in items), items)
    return tuple(items)


def _region(nodes: Any, reasons: Any, macs: Any) -> Fp32Region:
    _require(bool(nodes) and type(macs) is int, macs)
    return Fp32Region(_texts(nodes), _texts(reasons), macs)


def _signature(inputs: list[Any], outputs: list[Any], states: list[Any], **rest: Any) -> Signature:
    first, second, third = ([_port(**port) for port in ports] for ports in (inputs, outputs, states))
    classifier = rest.pop("classifier", None)
    if rest.get("detector") is not None:
        rest["detector"] = Detector(**rest["detector"])
    if rest.get("integers") is not None:
        rest["integers"] = IntegerBounds(**rest["integers"])
        _require(set(rest["integers"].inputs) <= {port.name for port in first}, rest["integers"].inputs)
    return Signature(first, second, third, classifier=Classifier(**classifier) if classifier else None, **rest)


def _port(image: Any = None, **rest: Any) -> Port:
    port = Port(image=Pixels(**image) if image else None, **rest)
    _require(isinstance(port.name, str) and port.dtype in {dtype.name for dtype in DTYPES}, port)
    _require(isinstance(port.shape, list) and isinstance(port.carried, list), port)
    _require(
        all(isinstance(size, str) or (type(size) is int and size >= 0) for size in port.shape + port.carried), port
    )
    _require(all(int(axis) in range(len(port.shape)) for axis in port.counts), port)
    _require(all(map(_texts, port.ranges.values())), port)
    _require(type(port.digits) is int and port.digits in (0, OF_INTEGER, OF_FLOAT), port)
    _require(not port.image or len(port.image.layout) == len(port.shape), port)
    return port


def _check_features(signature: Signature, description: Any) -> None:
    """A tool that renames a package's features leaves the metadata behind."""
    inputs = {port.feature for port in signature.inputs} | ({signature.filler} if signature.filler else set())
    outputs = {feature for port in signature.outputs for feature in (port.feature, *port.counts.values())}
    outputs |= {signature.classifier.label, signature.classifier.probabilities} if signature.classifier else set()
    missing = (inputs - {f.name for f in description.input}) | (outputs - {f.name for f in description.output})
    _require(not missing, f"the package has no feature {', '.join(sorted(map(repr, missing)))}")
    _require(all(isinstance(sizes, str) for sizes in signature.dims.values()), signature.dims)
    _require((rate := signature.sample_rate) is None or (type(rate) is int and rate in SAMPLE_RATES), rate)


def _require(holds: bool, fault: object) -> None:
    if not holds:
        raise ValueError(fault)
