"""What an output holds. That chooses how it is judged, and how it becomes an answer."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeAlias

JudgedAs: TypeAlias = Literal["values", "tokens", "classes", "embedding"]


@dataclass(frozen=True)
class Values:
    """Numbers of which nothing more is known."""

    judged_as: ClassVar[JudgedAs] = "values"


@dataclass(frozen=True)
class TokenScores:
    """For each token, the logits of the next."""

    judged_as: ClassVar[JudgedAs] = "tokens"


@dataclass(frozen=True)
class ClassScores:
    """A score for each class, along the last axis."""

    judged_as: ClassVar[JudgedAs] = "classes"
    labels: list[str] = field(default_factory=list)  # Empty if they are not known.
    activation: Literal["softmax", "sigmoid", "none"] = "softmax"  # What makes probabilities of them.


@dataclass(frozen=True)
class Embedding:
    """One vector for the whole input."""

    judged_as: ClassVar[JudgedAs] = "embedding"


@dataclass(frozen=True)
class SharedSpace:
    """A picture's embedding of length 1, in the space of a text's. If it has several rows, the nearest one counts."""

    judged_as: ClassVar[JudgedAs] = "embedding"
    text: str  # The output with the text's.
    scale: float  # The logit that the two match is scale · their dot product + bias.
    bias: float = 0.0
    activation: Literal["softmax", "sigmoid"] = "softmax"  # Whether the texts compete for a picture.
