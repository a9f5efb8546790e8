"""Answering a question with a span of its context, as the pipeline of transformers 4 did."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mil_lower.answering.cutting import excerpt, length_of, room_for, windows
from mil_lower.answering.options import count
from mil_lower.answering.reading import TextTask, texts_in
from mil_lower.answering.scores import softmax
from mil_lower.answering.task import text_of
from mil_lower.generation.text import Token, checked_text
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.workflow.text import AnswerStarts

_MOST_OVERLAP = 128
_HOW_TO_ASK = "give question= and context=, or a mapping with those keys"


class QuestionAnswerer(TextTask[AnswerStarts]):
    def __call__(self, inputs: Any = None, context: Any = None, **options: Any) -> Any:
        question = options.pop("question", None)
        if context is not None and (inputs is None) != (question is None):
            questions, contexts = texts_in("question", inputs or question or ""), texts_in("context", context)
            contexts *= len(questions) if isinstance(context, str) else 1
            if len(questions) != len(contexts):
                raise InvalidError(f"there are {len(questions)} questions, but {len(contexts)} contexts")
            inputs = [{"question": a, "context": b} for a, b in zip(questions, contexts, strict=True)]
        elif context is not None or question is not None:
            raise InvalidError(_HOW_TO_ASK)
        return super().__call__(inputs[0] if isinstance(inputs, list) and len(inputs) == 1 else inputs, **options)

    def answer(
        self,
        given: Any,
        *,
        top_k: int = 1,
        doc_stride: int | None = None,
        max_answer_len: int = 15,
        max_seq_len: int | None = None,
        max_question_len: int = 64,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
    ) -> Any:
        """The best answer, or a list if `top_k` gives several. Spans with the same text add up their scores."""
        if not isinstance(given, Mapping) or not {"question", "context"} <= set(given):
            raise InvalidError(_HOW_TO_ASK)
        top, longest = count("top_k", top_k), count("max_answer_len", max_answer_len)
        context, answers, no_answer = given["context"], dict[str, dict[str, Any]](), 1.0
        for row in self._rows(given["question"], context, max_seq_len, doc_stride, max_question_len):
            is_context = np.array([token.text == self._context for token in row])
            is_null = np.array([token.id == self.meaning.no_answer for token in row])
            outputs = self.outputs_for(row)
            starts, ends = (
                softmax(np.where(is_context | is_null, outputs[name][0, : len(row)], -np.inf))
                for name in (self.output, self.meaning.ends)
            )
            no_answer = min(no_answer, float((starts * ends)[is_null.argmax()]))
            # Several spans of tokens may become the same words, so more of them are needed.
            for first, last in _best_spans(starts, ends, is_context, longest, 2 * top + 10 if align_to_words else top):
                start, end = _whole_words(row, first, last) if align_to_words else (row[first].start, row[last].end)
                new = {"score": 0.0, "start": start, "end": end, "answer": context[start:end]}
                answers.setdefault(context[start:end].lower(), new)["score"] += float(starts[first] * ends[last])
        empty = [{"score": no_answer, "start": 0, "end": 0, "answer": ""}] if handle_impossible_answer else []
        best = sorted([*answers.values(), *empty], key=lambda one: -one["score"])[:top]
        return best[0] if len(best) == 1 else best

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        if len(found := text_of(texts, file, most=2)) != 2:
            raise InvalidError("give the question as --text, and then its context as a second --text or as --inputs")
        return self(*found, **options)

    def lines(self, answer: Any) -> list[str]:
        return [f"{answer['score']:.4f}  {answer['answer']}"]

    @property
    def _context(self) -> int:
        """Which text of the pair it is."""
        return 0 if self.meaning.context_first else 1

    def _rows(self, question: Any, context: Any, length: Any, overlap: Any, longest_question: Any) -> list[list[Token]]:
        """The question, with one window of the context after another."""
        self.tokenizer.require_offsets("answering a question")
        pair, own = (checked_text(question), checked_text(context)), self._context
        tokens = self.tokenizer.tokens(*(pair if own else pair[::-1]))
        for name, text in (("question", 1 - own), ("context", own)):
            if not length_of(tokens, text):
                raise InvalidError(f"the {name} is empty")
        most = min(self.meaning.window if length is None else count("max_seq_len", length), self.longest)
        stride = min(most // 2, _MOST_OVERLAP) if overlap is None else count("doc_stride", overlap, 0)
        if len(tokens) > most and room_for(tokens, own, most) <= stride:  # The windows would not advance.
            half = (most - length_of(tokens, None)) // 2
            tokens = excerpt(tokens, 1 - own, 0, max(min(count("max_question_len", longest_question), half), 0))
            stride = stride if overlap is not None else min(stride, max(room_for(tokens, own, most) // 2, 0))
        return list(windows(tokens, own, most, stride))


def _best_spans(starts: Array, ends: Array, allowed: Array, longest: int, most: int) -> Iterator[tuple[int, int]]:
    """The first and the last token of the likeliest spans."""
    firsts, lasts = np.nonzero(np.tril(np.triu(np.outer(allowed, allowed)), min(longest, len(allowed)) - 1))
    for n in np.argsort(-starts[firsts] * ends[lasts], kind="stable")[:most]:
        yield int(firsts[n]), int(lasts[n])


def _whole_words(row: Sequence[Token], first: int, last: int) -> tuple[int, int]:
    """The characters from the start of one token's word to the end of another's."""

    def word(at: int) -> list[Token]:
        return [token for token in row if (token.text, token.word) == (row[at].text, row[at].word)]

    return word(first)[0].start, word(last)[-1].end
