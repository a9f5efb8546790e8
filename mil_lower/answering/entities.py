"""Classifying each token, and grouping the tokens into words and entities."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from mil_lower.answering.cutting import windows
from mil_lower.answering.options import choice, count
from mil_lower.answering.reading import TextTask, texts_in
from mil_lower.answering.scores import softmax
from mil_lower.generation.text import Token, checked_text
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.workflow.text import TokenClasses

Entity = dict[str, Any]

_WORD_SCORES = {  # By strategy, a word's probabilities from those of its tokens.
    "first": lambda rows: rows[0],
    "average": lambda rows: rows.mean(0),
    "max": lambda rows: rows[rows.max(1).argmax()],
}
_STRATEGIES = ("none", "simple", *_WORD_SCORES)


class _Piece(NamedTuple):
    """A token or a word."""

    spelling: str
    scores: Array
    start: int | None
    end: int | None
    position: int
    continues: bool  # The word before it.


class EntityFinder(TextTask[TokenClasses]):
    def __call__(self, inputs: Any, **options: Any) -> Any:
        are_texts = isinstance(inputs, list) and all(isinstance(item, str) for item in inputs)
        return super().__call__([inputs] if are_texts and options.get("is_split_into_words") else inputs, **options)

    def answer(
        self,
        given: Any,
        *,
        aggregation_strategy: Any = None,
        ignore_labels: Any = None,
        stride: int | None = None,
        is_split_into_words: bool = False,
        delimiter: str | None = None,
    ) -> list[Entity]:
        strategy = choice("aggregation_strategy", aggregation_strategy, _STRATEGIES)
        if stride is not None or strategy in _WORD_SCORES:
            self.tokenizer.require_offsets("stride" if stride is not None else f"the strategy '{strategy}'")
        text, tokens = self._joined(given, delimiter) if is_split_into_words else (given, self.tokenizer.tokens(given))
        if stride is None:
            rows = [self.fitted(tokens)]
        else:
            rows = list(windows(tokens, 0, min(self.longest, self.limit() or self.longest), count("stride", stride, 0)))
        ignored = ["O"] if ignore_labels is None else texts_in("ignore_labels", ignore_labels)
        entities = (entity for row in rows if row for entity in self._entities(self._pieces(text, row), strategy))
        found = [entity for entity in entities if _label(entity) not in ignored]
        return _without_overlaps(found) if len(rows) > 1 else found

    def lines(self, answer: Any) -> list[str]:
        return [f"{one['score']:.4f}  {_label(one)}  {one['word']}" for one in answer] or ["No token has a class."]

    def _joined(self, given: Any, delimiter: str | None) -> tuple[str, list[Token]]:
        """The text of some words, and its tokens with their places in that text."""
        self.tokenizer.require_offsets("is_split_into_words")
        if isinstance(given, str):
            raise InvalidError("with is_split_into_words, a text is a list of its words")
        words, between = texts_in("the text", given), " " if delimiter is None else checked_text(delimiter)
        starts = [0, *accumulate(len(word) + len(between) for word in words)]
        tokens = self.tokenizer.tokens_of_words(words)
        shifts = [0 if token.word is None else starts[token.word] for token in tokens]
        moved = [t._replace(start=t.start + shift, end=t.end + shift) for t, shift in zip(tokens, shifts, strict=True)]
        return between.join(words), moved

    def _pieces(self, text: str, tokens: Sequence[Token]) -> list[_Piece]:
        pieces, has_offsets = [], self.tokenizer.has_offsets
        for position, (token, scores) in enumerate(zip(tokens, softmax(self.rows_for(tokens)), strict=True)):
            if token.text is None:
                continue
            spelling, written = self.tokenizer.spelling(token.id), text[token.start : token.end]
            if token.id == self.meaning.unknown and has_offsets:
                spelling, continues = written, False
            elif self.meaning.marks_subwords:
                continues = len(spelling) != len(written)
            else:
                continues = token.start > 0 and " " not in text[token.start - 1 : token.start + 1]
            start, end = (token.start, token.end) if has_offsets else (None, None)
            pieces.append(_Piece(spelling, scores, start, end, position, continues))
        return pieces

    def _entities(self, pieces: list[_Piece], strategy: str) -> list[Entity]:
        if strategy in _WORD_SCORES:
            pieces = [self._word(run, strategy) for run in _runs(pieces, [piece.continues for piece in pieces])]
        found: list[Entity] = [
            {"entity": self.meaning.labels[piece.scores.argmax()], "score": float(piece.scores.max())}
            | {"index": piece.position, "word": piece.spelling, "start": piece.start, "end": piece.end}
            for piece in pieces
        ]
        if strategy == "none":
            return found
        labels = [entity["entity"] for entity in found]
        tags = [label[2:] if label.startswith(("B-", "I-")) else label for label in labels]
        continues = [tags[n] == tags[n - 1] and not label.startswith("B-") for n, label in enumerate(labels)]
        return [self._group(run) for run in _runs(found, continues)]

    def _word(self, run: list[_Piece], strategy: str) -> _Piece:
        scores = _WORD_SCORES[strategy](np.array([piece.scores for piece in run]))
        spelling = self.tokenizer.join([piece.spelling for piece in run])
        return run[0]._replace(spelling=spelling, scores=scores, end=run[-1].end)

    def _group(self, run: list[Entity]) -> Entity:
        return {
            "entity_group": run[0]["entity"].split("-", 1)[-1],
            "score": sum(entity["score"] for entity in run) / len(run),
            "word": self.tokenizer.join([entity["word"] for entity in run]),
            "start": run[0]["start"],
            "end": run[-1]["end"],
        }


def _label(entity: Entity) -> str:
    return str(entity.get("entity", entity.get("entity_group")))


def _runs(items: list[Any], continues: list[bool]) -> list[list[Any]]:
    """Splits before each item that does not continue the one before it."""
    starts = [n for n, flag in enumerate(continues) if not (n and flag)]
    return [items[start:end] for start, end in zip(starts, [*starts[1:], len(items)], strict=False)]


def _without_overlaps(entities: list[Entity]) -> list[Entity]:
    """Where windows have found entities that overlap, keeps the longer one, or else the likelier."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda one: one["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda one: (one["end"] - one["start"], one["score"]))
        else:
            kept.append(entity)
    return kept
