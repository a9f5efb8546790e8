"""The tasks that read a text in one call."""

from __future__ import annotations

from typing import Any

from mil_lower.answering.entities import EntityFinder
from mil_lower.answering.masks import MaskFiller
from mil_lower.answering.spans import QuestionAnswerer
from mil_lower.answering.task import Task
from mil_lower.answering.text_classes import TextClassifier
from mil_lower.answering.text_vectors import FeatureExtractor, TextEmbedder
from mil_lower.workflow.meanings import ClassScores, Embedding
from mil_lower.workflow.text import AnswerStarts, MaskedWords, TokenClasses, TokenFeatures

TASKS: dict[type, type[Task[Any, Any]]] = {
    Embedding: TextEmbedder,
    TokenFeatures: FeatureExtractor,
    ClassScores: TextClassifier,
    TokenClasses: EntityFinder,
    MaskedWords: MaskFiller,
    AnswerStarts: QuestionAnswerer,
}
