"""What a package records of each model that it holds: how to call it, and what `verify` needs to repeat the check."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from mil_lower.converters.source import Request
from mil_lower.graph.binding import Bindings
from mil_lower.graph.errors import InvalidError
from mil_lower.workflow.data import Workflow


@dataclass(frozen=True)
class Reading:
    """The arguments of `convert` under which the model was read."""

    shapes: dict[str, Any] = field(default_factory=dict)
    dims: dict[str, Any] = field(default_factory=dict)
    fix: dict[str, Any] = field(default_factory=dict)
    state: dict[str, str] = field(default_factory=dict)
    context: int | None = None
    task: str | None = None
    stream: dict[str, int] = field(default_factory=dict)

    @property
    def request(self) -> Request:
        bindings = Bindings(self.shapes, self.dims, self.fix)
        return Request(bindings, self.state, self.context, task=self.task, stream=self.stream)


@dataclass(frozen=True)
class Aim:
    """What the goal follows from: the figures that the user stated, or else how the weights are stored."""

    min_snr: float | None = None
    max_kl: float | None = None
    weights: str | None = None
    max_size: int | None = None  # In bytes.
    calibrated: bool = False  # The weights were compressed to suit the user's samples.

    def __post_init__(self) -> None:
        if (snr := self.min_snr) is not None and not (isinstance(snr, Real) and math.isfinite(snr)):
            raise InvalidError(f"the minimum SNR must be a finite number of decibels, such as 35, not {snr!r}")
        if (kl := self.max_kl) is not None and not (isinstance(kl, Real) and 0 < float(kl) < math.inf):
            raise InvalidError(f"the largest KL divergence must be a positive number, such as 0.1, not {kl!r}")

    @property
    def is_stated(self) -> bool:
        return (self.min_snr, self.max_kl) != (None, None)

    @property
    def compresses(self) -> bool:
        return self.weights is not None or self.max_size is not None


@dataclass(frozen=True)
class Record:
    workflow: Workflow
    reading: Reading = Reading()
    aim: Aim = Aim()
    name: str | None = None  # If the user named each of several models.
    arguments: dict[str, Any] = field(default_factory=dict)  # The others of `convert`, for whoever wants to know.
