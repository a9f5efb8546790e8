"""The arguments of `convert`, as the user gave them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

from mil_lower.converters.source import Request
from mil_lower.graph.binding import Bindings
from mil_lower.graph.errors import InvalidError
from mil_lower.package.records import Aim, Reading, Record
from mil_lower.package.stored_json import plain
from mil_lower.package.targets import parse_target
from mil_lower.workflow.audio import SAMPLE_RATES
from mil_lower.workflow.data import Workflow

CACHES = ("state", "io")
PRECISIONS = ("auto", "fp16", "fp32")
_KEYWORDS = ("precision", "cache", "weights", "task", "io")  # Options whose values may be in either case.
_HELD_ELSEWHERE = ("aim", "labels", "metadata", "detector", "name")


@dataclass(frozen=True)
class Options:
    shapes: Mapping[str, Sequence[int | str] | str] = field(default_factory=dict)
    dims: Mapping[str, int | str | Sequence[int]] = field(default_factory=dict)
    fix: Mapping[str, Any] = field(default_factory=dict)
    precision: str = "auto"
    target: str | None = None
    attention_tile: int | None = None
    state: Mapping[str, str] = field(default_factory=dict)
    stream: Mapping[str, int] = field(default_factory=dict)
    context: int | None = None
    cache: str | None = None
    aim: Aim = field(default_factory=Aim)
    uncompressed: Sequence[str] = ()
    images: Mapping[str, Any] = field(default_factory=dict)
    labels: Sequence[str] = ()
    classifier: str | None = None  # The output that holds the scores, if the package is a classifier.
    metadata: Mapping[str, str] = field(default_factory=dict)
    task: str | None = None
    detector: str | Mapping[str, str] | None = None
    io: str = "fp32"
    sample_rate: int | None = None
    part_size: int | None = None  # In bytes.
    name: str = "model"  # The destination's, which its parts are named after.

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise InvalidError(f"precision '{self.precision}' is not one of {', '.join(PRECISIONS)}")
        if self.cache not in (None, *CACHES):
            raise InvalidError(f"the cache is {self.cache!r}, not one of {', '.join(CACHES)}")
        if self.io not in ("fp16", "fp32"):
            raise InvalidError(f"io '{self.io}' is not one of fp16, fp32")
        if (rate := self.sample_rate) is not None and not (isinstance(rate, Integral) and int(rate) in SAMPLE_RATES):
            raise InvalidError(f"the sample rate is {rate!r}: expected a whole number of Hz, such as 16000")

    @classmethod
    def of(cls, **given: Any) -> Options:
        """None means the default."""
        given |= {name: given[name].lower() for name in _KEYWORDS if isinstance(given.get(name), str)}
        aim = Aim(**{each.name: given.pop(each.name) for each in fields(Aim) if each.name in given})
        return cls(aim=aim, **{name: value for name, value in given.items() if value is not None})

    @property
    def request(self) -> Request:
        """The options that a front end reads."""
        bindings = Bindings(self.shapes, self.dims, self.fix)
        return Request(bindings, self.state, self.context, task=self.task, ios=self.ios, stream=self.stream)

    @property
    def ios(self) -> int | None:
        """The iOS version of the target, if one was asked for."""
        return None if self.target is None else parse_target(self.target)

    def record(self, workflow: Workflow, aim: Aim, name: str | None) -> Record:
        chosen, usual = ({f.name: plain(getattr(o, f.name)) for f in fields(self)} for o in (self, Options()))
        rest = {key: value for key, value in chosen.items() if key not in _HELD_ELSEWHERE and value != usual[key]}
        reading = Reading(**{each.name: rest.pop(each.name) for each in fields(Reading) if each.name in rest})
        return Record(workflow, reading, aim, name, rest)
