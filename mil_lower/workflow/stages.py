"""The calls that a workflow makes. All arithmetic is in the functions: the host only moves tensors and picks tokens."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import INT32, Array
from mil_lower.workflow.doubts import Thresholds
from mil_lower.workflow.rows import check_tokens
from mil_lower.workflow.rules import TokenRules
from mil_lower.workflow.sight import Sight

IDS, POSITION, LOGITS = "input_ids", "position", "logits"  # Of each function of a `Generate`.
ENCODED = "encoded"  # The frames that an encoder gives for a `Transduce`.
NEXT = "next_"  # Before an input's name, that of the output which the next call takes for it.
PADDING = -1  # The id that fills the end of a short chunk, for a recurrent model.


@dataclass(frozen=True)
class Call:
    """One call, on what the media make of the user's input, and on any outputs of earlier calls."""

    function: str
    takes: list[str] = field(default_factory=list)  # The inputs that are earlier outputs of the same names.


@dataclass(frozen=True)
class Reader:
    """A function that reads some tokens, which follow those that are remembered."""

    name: str
    tokens: int
    logits: bool = True
    reach: int | None = None  # If set, position + tokens may not exceed it.
    looks: bool = False  # It takes the features of pictures too.


@dataclass(frozen=True)
class Ring:
    """Layers with a sliding window keep only their newest rows, which limits how far a call can go back."""

    slots: int  # Until this many are written, nothing is lost.
    back: int  # After that, a call may start this many positions before the end of what was written.

    def holds(self, position: int, written: int) -> bool:
        """Whether a call at `position` finds its window. `written` counts padding, and starts anew at position 0."""
        return position == 0 or written <= self.slots or written - position <= self.back


@dataclass(frozen=True)
class Generate:
    """Tokens, one after another."""

    functions: list[Reader]  # The first reads a chunk and the second one token. Both give logits, at any position.
    context: int
    vocab_size: int
    end_tokens: list[int] = field(default_factory=list)
    rules: TokenRules = field(default_factory=TokenRules)
    # Some memory sums up all tokens so far. It cannot go back, except to position 0, and padding must be `PADDING`.
    recurrent: bool = False
    ring: Ring | None = None
    start: list[int] = field(default_factory=list)  # The tokens to start from. With none, it continues the user's text.
    languages: dict[str, int] = field(default_factory=dict)  # By code, the tokens of which one must come second.
    language: str | None = None  # If the checkpoint was tuned for one.
    sight: Sight | None = None  # If the prompt may have pictures.

    def __post_init__(self) -> None:
        sizes = [self.context, *(n for f in self.functions for n in (f.tokens, f.reach) if n is not None)]
        if min(sizes) < 1 or [f.logits for f in self.functions[:2]] != [True, True] or self.functions[1].tokens != 1:
            raise ValueError("the functions that generate are not a prefill and a decode of sizes from 1")
        if sum(function.looks for function in self.functions) != (self.sight is not None):
            raise ValueError("a model that sees has one function that looks, and any other has none")

    @property
    def chunk(self) -> int:
        return self.functions[0].tokens

    @property
    def widest(self) -> int:
        """The most tokens in a call."""
        return max(function.tokens for function in self.functions)

    @property
    def look(self) -> Reader:
        return next(function for function in self.functions if function.looks)

    def stray_tokens(self) -> list[int]:
        """The ids that it names and that are outside the vocabulary."""
        named = [*self.start, *self.languages.values(), *self.rules.stray_tokens(self.vocab_size)]
        return [token for token in named if type(token) is not int or not 0 <= token < self.vocab_size]

    def function(self, name: str) -> Reader:
        return next(function for function in self.functions if function.name == name)

    def last_position(self, function: Reader) -> int:
        return self.context - 1 if function.reach is None else function.reach - function.tokens

    def by_cost(self, tokens: int, logits: bool) -> list[Reader]:
        """The functions that take this many tokens, and give logits if those are needed. The cheapest is first."""
        able = [f for f in self.functions if f.tokens == tokens and f.logits >= logits and not f.looks]
        return sorted(able, key=lambda function: (function.logits, function.reach or self.context))

    def cheapest(self, position: int, tokens: int, logits: bool) -> Reader:
        able = (function for function in self.by_cost(tokens, logits) if position <= self.last_position(function))
        return next(able, self.functions[1])

    def inputs(self, function: Reader, ids: Sequence[int], position: int) -> dict[str, Array]:
        """Too few ids are repeated. No real token sees that padding, and each one that follows overwrites a slot."""
        row = np.resize(np.array(ids, INT32), (1, function.tokens))
        if self.recurrent:
            row[:, len(ids) :] = PADDING
        return {IDS: row, POSITION: np.array([position], INT32)}

    def check_prompt(self, prompt: Sequence[int]) -> None:
        if not len(prompt):
            raise InvalidError("the prompt has no tokens")
        if len(prompt) > self.context:
            raise InvalidError(
                f"the prompt has {len(prompt)} tokens, but the package's context is {self.context}: "
                "shorten it, or convert with a larger --context"
            )
        check_tokens(prompt, self.vocab_size)

    def check_call(self, function: Reader, ids: list[int], position: int) -> None:
        if not 0 <= position < self.context:
            raise InvalidError(
                f"position {position} is outside the context of {self.context} tokens: "
                "start again from position 0, or convert with a larger --context"
            )
        if position > (last := self.last_position(function)):
            fitting = self.cheapest(position, function.tokens, function.logits).name
            raise InvalidError(f"'{function.name}' takes positions up to {last}, not {position}: call '{fitting}'")
        while self.recurrent and len(ids) > 1 and ids[-1] == PADDING:
            ids = ids[:-1]
        check_tokens(ids, self.vocab_size)


@dataclass(frozen=True)
class Timestamps:
    """Tokens with which a model says where in a window it heard its words."""

    off: int  # The token that asks for none. They are the tokens after it.
    samples: int  # From one to the next.
    latest_start: int | None = None  # How many of them into a window its first segment may begin.

    @property
    def no_speech(self) -> int:
        """The token that comes in place of a language if nobody speaks."""
        return self.off - 1


@dataclass(frozen=True)
class Frames:
    """Where in a recording the rows of an output [batch, frames, width] lie."""

    span: int  # The samples that the first frame needs.
    step: int  # From one to the next.

    def __post_init__(self) -> None:
        if self.step < 1:
            raise ValueError(f"frames are {self.step} samples apart")

    def count(self, samples: int) -> int:
        return max((samples - self.span) // self.step + 1, 0)


@dataclass(frozen=True)
class Chunks:
    """Windows that follow one another, for an encoder that is given its own past. Zeros come before a recording."""

    frames: int  # From each.
    lead: int  # Its samples before the first of those.
    carried: list[str]  # The inputs that are the last call's outputs, and at first zeros.

    def __post_init__(self) -> None:
        if self.frames < 1 or self.lead < 0:
            raise ValueError(f"a chunk has {self.frames} frames after {self.lead} samples")


@dataclass(frozen=True)
class Transduce(Call):
    """Calls that score a few `frames` after a `token`, with an LSTM's `hidden` and `cell`, until no frame is left."""

    start: int = 0  # The first token.
    durations: list[int] = field(default_factory=list)  # The frames to go on by, for each class of that output.
    most_at_once: int = 1  # Tokens at one frame.

    def __post_init__(self) -> None:
        if min([self.start, *self.durations]) < 0:
            raise ValueError(f"a transducer starts from {self.start} and has the durations {self.durations}")


@dataclass(frozen=True)
class Vocode(Call):
    """Calls that turn windows of `latents` into a `waveform`. Each token gives as many frames as it has `durations`."""

    step: int = 1  # The samples of a frame.
    reach: int = 0  # The frames at each end of a window that lack context.
    speaking_rate: float = 1.0
    noise_scale: float = 0.0
    noise_scale_duration: float = 0.0


Inner: TypeAlias = Call | Generate | Transduce | Vocode


@dataclass(frozen=True)
class Windows:
    """The stages, for one stretch of a recording after another. Each is as long as the input allows.

    With neither tokens nor frames, the first output is of the whole window, and the windows' mean is taken.
    """

    stages: list[Inner]
    timestamps: Timestamps | None = None  # They say where the next window starts.
    frames: Frames | None = None  # Those of the first output. The windows' frames are joined.
    overlap: float = 0.0  # The share at each end of a window whose frames are taken from its neighbour.
    chunks: Chunks | None = None  # In place of an overlap.
    thresholds: Thresholds = field(default_factory=Thresholds)  # For windows that generate.
    language_names: dict[str, str] = field(default_factory=dict)  # The code for each.

    def __post_init__(self) -> None:
        if not 0 <= self.overlap < 0.5:
            raise ValueError(f"the windows' overlap is {self.overlap}")


Stage: TypeAlias = Inner | Windows
