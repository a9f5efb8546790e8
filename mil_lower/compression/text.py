"""The tokens on which a language model is calibrated, and the other ones on which its loss is measured."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mil_lower.compression.data import Data
from mil_lower.compression.running.language import sample_text, scoring_calls
from mil_lower.compression.running.sessions import Run
from mil_lower.converters.source import Source
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.samples import recordings
from mil_lower.samples.chats import chat_tokens, chats
from mil_lower.samples.generating import Style, tokens
from mil_lower.samples.sizes import is_large, work
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.stages import Generate

_ROW, _ROWS_IN_A_RUN = 64, 16  # Tokens in a row that is calibrated on, and rows that run as one batch.
_FEWEST_TOKENS, _USUAL_TOKENS = 512, 4096
_HELD_OUT_ROW, _HELD_OUT_TOKENS = 256, 1024
_LEAST_CHATS, _MOST_CHATS = 1 / 4, 1 / 2  # Shares of the rows.
_COARSE, _FINE = 5 / 4, 1 / 2  # The most tokens for a large model with 4 bits and with more, as shares of the usual.
_FIRST_TOKEN, _OPENING = 300, 20  # For how many others these tokens count.


@dataclass
class Text:
    """The user's tokens and built-in chats, filled up with the model's own text. A large model gets built-in text."""

    source: Source
    workflow: Workflow
    stage: Generate
    graphs: Mapping[str, Graph]
    prompts: Sequence[Array]
    widest: int  # The most inputs that any layer has.
    _rows_by_count: dict[int, tuple[Array, str]] = field(default_factory=dict)

    def calibration(self, bits: int) -> Data:
        rows, what = self._rows(bits)
        count = math.ceil(len(rows) / _ROWS_IN_A_RUN)
        return Data([self._stressed(rows[at::count]) for at in range(count)], what)

    def _stressed(self, rows: Array) -> Run:
        """The calls for some rows, with more weight on the tokens that every later one depends on.

        Most attention goes to a sequence's first token, whose values nearly cancel. So an error there reaches all
        tokens. It is much the same vector whatever the token, but a chat has its own, and then its template's opening.
        """
        opening, first, *others = self._opening, *scoring_calls(self.workflow, self.graphs, rows)
        is_chat = rows[:, 0] == (opening[0] if opening.size else -1)
        places, mixes = np.arange(self.stage.chunk), []
        for group in (group for group in (is_chat, ~is_chat) if group.any()):
            mixes.append(np.outer(group, places == 0) * math.sqrt(_FIRST_TOKEN / group.sum()))
        opens = (rows[:, : len(opening)] == opening).all(1) & is_chat
        for place in places[1 : len(opening)] if opens.any() else ():
            mixes.append(np.outer(opens, places == place) * math.sqrt(_OPENING) / opens.sum())
        return [replace(first, stress=np.reshape(mixes, (len(mixes), -1)).astype(FLOAT32)), *others]

    @cached_property
    def _opening(self) -> Array:
        """The tokens that every chat starts with."""
        one, other = (chat_tokens(self.source, "calibrated", first) for first in (0, 1))
        if one is None or other is None:
            return np.zeros(0, int)
        count = min(len(one), len(other), _ROW, self.stage.context)
        return one[: max(int(np.cumprod(one[:count] == other[:count]).sum()), 1)]

    @cached_property
    def held_out(self) -> Data:
        ids, what = self._held_out_text, "of your text"
        if not ids.size and self._passages:
            ids, what = np.array(self._passages.ids), "of built-in English text"
        length = min(_HELD_OUT_ROW, self.stage.context, ids.size - 1) + 1
        has_chats = chat_tokens(self.source, "measured") is not None
        most = _HELD_OUT_TOKENS // (2 if self._is_large and has_chats else 1)
        if length > len(self._prefix) + 1:
            rows = _whole(_cut(ids, self._prefix, length), length)[: most // (length - 1)]
        else:
            length, what = min(_ROW, self.stage.context) + 1, "that the model sampled"
            count = min(self._tokens, most) // (length - 1)
            rows = list(sample_text(self.workflow, self.graphs, self._first_tokens(count, 1), length, 1))
        openings = range(min(len(rows), len(chats("measured"))) if has_chats else 0)
        found = (chat_tokens(self.source, "measured", first) for first in openings)
        talks = _whole([ids[:length] for ids in found if ids is not None], length)
        run = scoring_calls(self.workflow, self.graphs, np.stack([*rows, *talks]))
        return Data([run], f"{len(rows) * (length - 1):,} tokens {what}", len(talks))

    def trial(self, most_work: float) -> Sequence[Run]:
        rows, length = self._rows(4)[0], min(_ROW, self.stage.context)
        count = min(max(int(most_work / (self._work * length)), 1), _ROWS_IN_A_RUN, len(rows))
        return [scoring_calls(self.workflow, self.graphs, rows[:: -(len(rows) // count)][:count])]

    @cached_property
    def _work(self) -> float:
        """For one token."""
        return work(self.graphs[self.stage.functions[0].name], {}) / self.stage.chunk

    @cached_property
    def _is_large(self) -> bool:
        return is_large(self.graphs[self.stage.functions[0].name])

    @property
    def _tokens(self) -> int:
        """How many tokens to calibrate on. With the right damping, twice as many gain only about 0.1 dB."""
        return min(max(8 * self.widest, _FEWEST_TOKENS), _USUAL_TOKENS)

    @cached_property
    def _passages(self) -> Any:
        return self._encoded(recordings.passages())

    def _encoded(self, text: str) -> Any:
        found = recordings.encoded(self.source.tokenizer, text) if self.source.tokenizer else None
        return found if found and max(found.ids) < self.stage.vocab_size else None

    @cached_property
    def _prefix(self) -> Array:
        """The tokens that the model expects at the start of any text."""
        if not (found := self._passages):
            return np.zeros(0, int)
        return np.array(found.ids[: min(int(np.argmin(found.special_tokens_mask)), self.stage.context // 2)], int)

    @cached_property
    def _held_out_text(self) -> Array:
        """The start of the user's first text, if that is long enough to spare it for measuring."""
        first = self.prompts[0] if self.prompts else np.zeros(0, int)
        return first[: _HELD_OUT_TOKENS + _ROW if len(first) > 2 * _HELD_OUT_TOKENS else 0]

    def _rows(self, bits: int) -> tuple[Array, str]:
        """The rows of tokens to calibrate on, and what they are."""
        length = min(_ROW, self.stage.context) + 1
        count = math.ceil(self._tokens * ((_FINE if bits > 4 else _COARSE) if self._is_large else 1) / (length - 1))
        if count not in self._rows_by_count:
            self._rows_by_count[count] = self._mixed(count, length)
        return self._rows_by_count[count]

    def _mixed(self, count: int, length: int) -> tuple[Array, str]:
        texts = [ids if number else ids[len(self._held_out_text) :] for number, ids in enumerate(self.prompts)]
        given = [row for ids in texts for row in _cut(ids, self._prefix, length)]
        # The first token of a sequence draws most of the attention, so each row starts with a chat's.
        talk = chat_tokens(self.source, "calibrated")
        talks = [] if talk is None else _whole(_cut(talk, talk[:1], length), length)
        talks = _spread(talks, int(np.clip(count - len(given), _LEAST_CHATS * count, _MOST_CHATS * count)))
        given = _spread(given, count - len(talks))
        lacking, built_in = count - len(talks) - len(given), list[Array]()
        if self._is_large and (found := self._encoded(recordings.read("calibration.txt"))):
            built_in, lacking = _spread(_whole(_cut(np.array(found.ids), self._prefix, length), length), lacking), 0
        prompts = [*given, *talks, *built_in, *self._first_tokens(lacking, 0)]
        if not lacking:  # Sampling the rest of a short row would read all weights for each token. It is repeated.
            prompts = [np.resize(row, length) for row in prompts]
        kinds = {"of your tokens": given, "tokens of chats": talks, "tokens of built-in text": built_in}
        counts = {what: sum(min(len(row), length - 1) for row in rows) for what, rows in kinds.items()}
        counts["tokens that the model sampled"] = len(prompts) * (length - 1) - sum(counts.values()) if lacking else 0
        what = " and ".join(f"{n:,} {what}" for what, n in counts.items() if n)
        return sample_text(self.workflow, self.graphs, prompts, length, 0), what

    def _first_tokens(self, count: int, seed: int) -> list[Array]:
        """A random common token to start each row. From one beginning a chat model would always say much the same."""
        firsts = tokens(Style(), count, self.stage.vocab_size, None, np.random.default_rng(seed))
        return [np.append(self._prefix, token) for token in firsts]


def _cut(ids: Array, opening: Array, length: int) -> list[Array]:
    """Rows that each start with `opening`. The last may be shorter."""
    ids = ids[len(opening) :] if np.array_equal(ids[: len(opening)], opening) else ids
    step = length - len(opening)
    return [np.concatenate([opening, ids[at : at + step]]) for at in range(0, len(ids), step)]


def _whole(rows: Sequence[Array], length: int) -> list[Array]:
    return [row for row in rows if len(row) == length]


def _spread(rows: list[Array], most: int) -> list[Array]:
    """At most so many of the rows, from all over."""
    return [rows[n * len(rows) // most] for n in range(most)] if len(rows) > most else rows
