"""What mil-lower records in a package's metadata: the source's names and types, and how it was converted."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.package.pixels import Pixels

KEY = "mil_lower"
FORMAT = 1


@dataclass
class Port:
    """An input, output or state. A flexible dim is a string: its formula, or "?" if it depends on the data."""

    name: str  # In the source.
    feature: str  # In the package.
    dtype: str  # In the source.
    shape: list[int | str]  # In the source.
    carried: list[int | str]  # In the package.
    counts: dict[str, str] = field(default_factory=dict)  # For a padded output: by axis, the feature with its length.
    image: Pixels | None = None  # For an input that the package takes as an image.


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


@dataclass
class Manifest:
    functions: dict[str, Signature]
    options: dict[str, Any] = field(default_factory=dict)  # The arguments of `convert`.
    source: dict[str, Any] = field(default_factory=dict)  # What the converter knows of the model.

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self)}, separators=(",", ":"))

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
            return cls(functions, dict(fields["options"]), dict(fields["source"]))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InvalidError(f"the package's '{KEY}' metadata is damaged: {error!r}") from None


def _signature(inputs: list[Any], outputs: list[Any], states: list[Any], **rest: Any) -> Signature:
    first, second, third = ([_port(**port) for port in ports] for ports in (inputs, outputs, states))
    classifier = rest.pop("classifier", None)
    return Signature(first, second, third, classifier=classifier and Classifier(**classifier), **rest)


def _port(image: Any = None, **rest: Any) -> Port:
    return Port(image=image and Pixels(**image), **rest)
