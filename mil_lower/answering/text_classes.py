"""Classifying a text or a pair: by the model's own labels, or by any labels if it is a model of entailment."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mil_lower.answering.reading import TextTask, texts_in
from mil_lower.answering.scores import ranked, ranking_lines, softmax
from mil_lower.answering.task import text_of
from mil_lower.graph.errors import InvalidError
from mil_lower.workflow.meanings import ClassScores

_BEST: Any = object()  # Without `top_k`, transformers gives the best class by itself and not in a list.
_log = logging.getLogger("mil_lower")


class TextClassifier(TextTask[ClassScores]):
    def __call__(self, inputs: Any, candidate_labels: Any = None, **options: Any) -> Any:
        if candidate_labels is None:
            answer = super().__call__(inputs, **options)
            return [answer] if isinstance(inputs, str) and "top_k" not in options else answer
        if isinstance(candidate_labels, str):
            candidate_labels = list(filter(None, map(str.strip, candidate_labels.split(","))))
        labels, options = texts_in("candidate_labels", candidate_labels), self.checked(options, self._zero_shot)
        if isinstance(inputs, list | tuple | Iterator):
            return [self._zero_shot(text, labels, **options) for text in inputs]
        return self._zero_shot(inputs, labels, **options)

    def answer(
        self,
        given: Any,
        *,
        top_k: int | None = _BEST,
        function_to_apply: Any = None,
        truncation: Any = None,
        max_length: int | None = None,
    ) -> Any:
        tokens = self.fitted(self.tokenizer.tokens(*_texts(given)), truncation, max_length)
        logits = self.outputs_for(tokens)[self.output][0]
        best = ranked(logits, self.meaning, 1 if top_k is _BEST else top_k, function_to_apply)
        return best[0] if top_k is _BEST else best

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        first, *second = text_of(texts, file, most=1 if "candidate_labels" in options else 2)
        return self({"text": first, "text_pair": second[0]} if second else first, **options)

    def lines(self, answer: Any) -> list[str]:
        if "labels" in answer:
            answer = [{"label": a, "score": b} for a, b in zip(answer["labels"], answer["scores"], strict=True)]
        return ranking_lines([answer] if isinstance(answer, dict) else answer)

    def _zero_shot(
        self,
        text: Any,
        labels: list[str],
        *,
        hypothesis_template: Any = "This example is {}.",
        multi_label: Any = False,
    ) -> dict[str, Any]:
        """Asks for each label whether the text entails a sentence about it (Yin et al. 2019)."""
        if not labels:
            raise InvalidError("candidate_labels is empty")
        pairs = [self.tokenizer.tokens(text, hypothesis(hypothesis_template, label)) for label in labels]
        logits = np.array([self.outputs_for(self.fitted(pair, "only_first"))[self.output][0] for pair in pairs])
        entails = self._entailment()
        if multi_label or len(labels) == 1:
            contradicts = -1 if entails == 0 else 0
            scores = softmax(logits[:, [contradicts, entails]])[:, 1]
        else:
            scores = softmax(logits[:, entails])
        order = np.argsort(scores, kind="stable")[::-1]
        return {"sequence": text, "labels": [labels[n] for n in order], "scores": scores[order].tolist()}

    def _entailment(self) -> int:
        labels = self.meaning.labels
        if found := [n for n, label in enumerate(labels) if label.lower().startswith("entail")]:
            return found[0]
        _log.warning("none of the model's labels is 'entailment', so its last, %r, is taken to mean that", labels[-1])
        return -1


def _texts(given: Any) -> list[Any]:
    """A text, {"text": …, "text_pair": …}, or a pair as CrossEncoder takes it."""
    if isinstance(given, Mapping):
        if "text" not in given or not set(given) <= {"text", "text_pair"}:
            raise InvalidError(f"a pair has the keys 'text' and 'text_pair', not {', '.join(map(repr, given))}")
        return [given["text"], given.get("text_pair")]
    if isinstance(given, list | tuple) and len(given) == 1 and not isinstance(given[0], str):
        return _texts(given[0])
    return list(given) if isinstance(given, list | tuple) and len(given) == 2 else [given]


def hypothesis(template: Any, label: str) -> str:
    try:
        sentence = template.format(label)
    except (AttributeError, LookupError, TypeError, ValueError):
        sentence = template
    if sentence == template:
        raise InvalidError(f"hypothesis_template is {template!r}, but needs one {{}} where the label goes")
    return str(sentence)
