"""The options of a conversion, as the steps read them and as a package records them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any

import numpy as np

from mil_lower.converters.source import Request
from mil_lower.graph.binding import Bindings
from mil_lower.graph.errors import InvalidError
from mil_lower.package.candidates import Detector
from mil_lower.package.manifest import SAMPLE_RATES
from mil_lower.package.targets import parse_target

PRECISIONS = ("auto", "fp16", "fp32")
_KEYWORDS = ("precision", "cache", "weights", "task", "io")  # Options whose values may be in either case.


@dataclass(frozen=True)
class Options:
    shapes: Mapping[str, Sequence[int | str] | str] = field(default_factory=dict)
    dims: Mapping[str, int | str | Sequence[int]] = field(default_factory=dict)
    fix: Mapping[str, Any] = field(default_factory=dict)
    precision: str = "auto"
    target: str | None = None
    attention_tile: int | None = None
    state: Mapping[str, str] = field(default_factory=dict)
    context: int | None = None
    cache: str | None = None
    weights: str | None = None
    max_size: int | None = None  # Bytes.
    min_snr: float | None = None  # With `max_kl`, the goal, if the user stated one.
    max_kl: float | None = None
    calibrated: bool = False  # The weights were compressed to suit the user's samples.
    uncompressed: Sequence[str] = ()
    images: Mapping[str, Any] = field(default_factory=dict)
    labels: Sequence[str] = ()
    classifier: str | None = None  # The output that holds the scores, if the package is a classifier.
    metadata: Mapping[str, str] = field(default_factory=dict)
    task: str | None = None
    detector: str | Mapping[str, str] | Detector | None = None  # The last once the model has been read.
    io: str = "fp32"
    sample_rate: int | None = None
    parts: Mapping[str, Options] = field(default_factory=dict)  # For several models, the options of each.

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InvalidError(f"precision '{self.precision}' is not one of {', '.join(PRECISIONS)}")
        if (snr := self.min_snr) is not None and not (isinstance(snr, Real) and math.isfinite(snr)):
            raise InvalidError(f"the minimum SNR must be a finite number of decibels, such as 35, not {snr!r}")
        if (kl := self.max_kl) is not None and not (isinstance(kl, Real) and 0 < float(kl) < math.inf):
            raise InvalidError(f"the largest KL divergence must be a positive number, such as 0.1, not {kl!r}")
        if self.io not in ("fp16", "fp32"):
            raise InvalidError(f"io '{self.io}' is not one of fp16, fp32")
        if (rate := self.sample_rate) is not None and not (isinstance(rate, Integral) and int(rate) in SAMPLE_RATES):
            raise InvalidError(f"the sample rate is {rate!r}: expected a whole number of Hz, such as 16000")

    @classmethod
    def of(cls, **given: Any) -> Options:
        """From `convert`'s arguments or a package's record. None means the default."""
        given["parts"] = {name: cls.of(**own) for name, own in dict(given.get("parts") or {}).items()}
        words = {name: given[name].lower() for name in _KEYWORDS if isinstance(given.get(name), str)}
        return cls(**{name: value for name, value in (given | words).items() if value is not None})

    @property
    def compresses(self) -> bool:
        return self.weights is not None or self.max_size is not None

    @property
    def request(self) -> Request:
        """The options that a front end reads."""
        return Request(Bindings(self.shapes, self.dims, self.fix), self.state, self.context, self.cache, task=self.task)

    @property
    def ios(self) -> int | None:
        """The iOS version of the target, if one was asked for."""
        return None if self.target is None else parse_target(self.target)

    def recorded(self) -> dict[str, Any]:
        """What differs from the defaults, as JSON data. The package holds three options elsewhere."""
        chosen, defaults = ({f.name: _plain(getattr(o, f.name)) for f in fields(self)} for o in (self, Options()))
        return {
            name: value
            for name, value in chosen.items()
            if value != defaults[name] and name not in ("labels", "metadata", "detector")
        }


def _plain(item: Any) -> Any:
    if isinstance(item, Options):
        return item.recorded()
    if isinstance(item, Mapping):
        return {key: _plain(item[key]) for key in sorted(item)}
    if isinstance(item, np.ndarray | np.generic):
        return _plain(item.tolist())
    if isinstance(item, list | tuple | range):
        return [_plain(part) for part in item]
    return str(item) if isinstance(item, complex) else item
