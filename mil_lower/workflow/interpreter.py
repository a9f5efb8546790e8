"""Running a workflow on an engine: Core ML, the simulator, a graph's evaluator, or a recorder."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from PIL import Image

from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import Array, Type
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.picture import Picture
from mil_lower.workflow.rules import Limits, TokenRules
from mil_lower.workflow.sight import FEATURES, PIXELS, Encoded, Shown, first_difference
from mil_lower.workflow.stages import LOGITS, Generate, Reader
from mil_lower.workflow.text import Text

Engine: TypeAlias = Callable[[str, dict[str, Any]], Mapping[str, Any]]  # Calls a function, and keeps the memories.
Types: TypeAlias = Mapping[str, Mapping[str, Type]]  # By function, those of its inputs.
Choose: TypeAlias = Callable[[Array, Sequence[int]], int]  # The next token, from its scores and the tokens so far.

_FEW = 4  # Tokens. Up to this many at the start of an answer are read one at a time.
_UNKNOWN = -2  # In place of a held token whose picture has gone. It equals none, so it is read again.


def likeliest(scores: Array, ids: Sequence[int]) -> int:
    return int(scores.argmax())


class Interpreter:
    """One user of a model, with its own memories."""

    def __init__(self, workflow: Workflow, types: Types, engine: Engine) -> None:
        self.workflow, self.types, self._engine = workflow, types, engine
        self._written = 0  # The slots that calls have reached since position 0, with padding.
        self._given: Mapping[str, Any] = {}  # To the last `run`.
        self.held: list[int] = []  # The tokens that the memories hold.
        self._shown: Sequence[Shown] = ()

    @property
    def stage(self) -> Generate:
        stage = self.workflow.generate
        assert stage is not None
        return stage

    def input_type(self, name: str) -> Type:
        return next(types[name] for function in self.workflow.functions if name in (types := self.types[function]))

    def run(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs of the `Call` stages. By input, `given` has a row of tokens or samples, a picture or a tensor.

        Of several calls, only those are made that read some of it. What a call takes from one that is not made must be
        given too, so an encoder's outputs can be used again.
        """
        outputs: dict[str, Any] = {}
        for call in (calls := self.workflow.calls):
            types, inputs = self.types[call.function], dict(given)
            if len(calls) > 1:
                inputs = {name: item for name, item in given.items() if name in types}
                inputs |= {name: outputs[name] for name in call.takes if name in outputs}
                own = types.keys() - {*call.takes, *self.workflow.memories}
                if inputs.keys().isdisjoint(own or call.takes):
                    continue
            for name, medium in self.workflow.inputs.items():
                inputs |= medium.tensors(name, given, types) if name in types else {}
            outputs |= self._engine(call.function, inputs)
        self._given, self.held = given, []
        return outputs

    def see(self, image: Image.Image) -> Encoded:
        """Encodes a picture, for a model that takes pictures in its prompt."""
        sight, framing = self.stage.sight, self.workflow.media(Picture)[PIXELS]
        assert sight is not None
        calls, grid = sight.calls(image, framing, framing.input_size(image.size, self.input_type(PIXELS)))
        return sight.encoded([self._engine(sight.encoder, inputs)[FEATURES] for inputs in calls], grid, image.size)

    def show(self, shown: Sequence[Shown]) -> None:
        """Sets the pictures of the prompt that is read next."""
        if shown and (count := len(shown[0].prompt)) > self.stage.look.tokens:
            raise InvalidError(
                f"the prompt has {count} tokens, but this model reads it in one call of {self.stage.look.tokens}: "
                "shorten its text, and give it one picture"
            )
        if (at := first_difference(self._shown, shown)) is not None and at < len(self.held):
            self.held[at] = _UNKNOWN
        self._shown = shown

    def read(self, ids: Sequence[int], end: int, function: Reader | None = None) -> Mapping[str, Any]:
        """Brings the memories to `ids[:end]`, by `function` or the cheapest ones. Returns the last call's outputs.

        Tokens that they hold already cost nothing.
        """
        stage, pairs = self.stage, enumerate(zip(self.held, ids[:end], strict=False))
        shared = next((at for at, (old, new) in pairs if old != new), min(len(self.held), end))
        is_lost = stage.recurrent or (stage.ring and not stage.ring.holds(shared, self._written))
        del self.held[0 if is_lost and shared < len(self.held) else shared :]
        outputs: Mapping[str, Any] = {}
        while (at := len(self.held)) < end:
            # The few tokens that an answer starts from are not worth loading another function for (rule N29).
            is_few = stage.start and end - at <= _FEW
            reader = function or stage.cheapest(at, 1 if is_few else stage.chunk, logits=False)
            reader, stop, others = self._with_pictures(reader, at, end)
            padded = ids[at:stop] if stage.recurrent else ids[at : at + reader.tokens]
            outputs = self._engine(reader.name, stage.inputs(reader, padded, at) | others)
            self.held += ids[at:stop]
            self._written = max(self._written if at else 0, at + reader.tokens)
        return outputs

    def _with_pictures(self, reader: Reader, at: int, end: int) -> tuple[Reader, int, dict[str, Array]]:
        """The function that reads on from `at`, where its real tokens stop, and its inputs beside the tokens."""
        stage, shown, stop = self.stage, self._shown, min(at + reader.tokens, end)
        if (sight := stage.sight) is None:
            return reader, stop, {}
        furthest, others = sight.stop(shown, at, min(at + stage.look.tokens, end)), {}
        stop = min(stop, furthest)
        if any(at < one.span.stop and one.span.start < stop and at != len(one.prompt) - 1 for one in shown):
            reader, stop = stage.look, furthest
            others = sight.features(shown, at, stop, self.types[reader.name][FEATURES].shape)
        return reader, stop, others | sight.positions(shown, at, reader.tokens)

    def read_before_last(self, ids: Sequence[int]) -> None:
        """If they see the last token, it is read with them, and then left for `decode` to read again."""
        if self._shown and len(ids) == len(self._shown[0].prompt):
            self.read(ids, len(ids))
        self.read(ids, len(ids) - 1)

    def scores(self, ids: Sequence[int]) -> Array:
        """The logits of the token after `ids`. The tokens before the last need none (rule N18)."""
        position = len(ids) - 1
        if any(position in one.places[-1:] for one in self._shown):
            raise InvalidError("the prompt ends with a picture: put some text after it")
        self.read_before_last(ids)
        logits: Array = self.read(ids, len(ids), self.stage.cheapest(position, 1, logits=True))[LOGITS][0, 0]
        if not np.isfinite(logits).all():
            raise UnsupportedError(
                f"the logits at position {position} are not finite, so the model overflows in this package: "
                "convert it with a higher --precision (fp16, auto, fp32)"
            )
        return logits

    def tokens(
        self,
        prompt: Sequence[int],
        choose: Choose = likeliest,
        max_tokens: int | None = None,
        end_tokens: Sequence[int] | None = None,
        rules: TokenRules | None = None,
    ) -> Iterator[int]:
        """The tokens after `prompt`, computed on demand, up to an end token, `max_tokens` or a full context.

        `end_tokens` and `rules` take the place of the stage's own.
        """
        stage, ids, given, shown = self.stage, list(prompt), self._given, self._shown
        stage.check_prompt(ids)
        ends = stage.end_tokens if end_tokens is None else end_tokens
        encoded = [int(token) for name in self.workflow.media(Text) for token in given.get(name, ())]
        source = encoded if stage.start else prompt
        limits = Limits.of(rules or stage.rules, ends, len(ids), stage.context, max_tokens, source)
        while len(ids) < limits.most_tokens:
            if self._given is not given:  # While this generator was paused, the encoder read another input.
                self.run(given)
            if self._shown is not shown:
                self.show(shown)
            ids.append(token := choose(limits.apply(self.scores(ids), ids), ids))
            yield token
            if token in ends:
                return
