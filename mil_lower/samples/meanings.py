"""Guessing what the outputs of an ONNX file or a module hold, from their names and their last ops."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from mil_lower.graph import ops
from mil_lower.graph.function import Graph
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.meanings import ClassScores, Embedding

_SCORES = re.compile(r"logit|prob|score|class", re.IGNORECASE)
_EMBEDDING = re.compile(r"embed|hidden_state|pooler", re.IGNORECASE)


def with_guessed_meanings(workflow: Workflow, graphs: Mapping[str, Graph]) -> Workflow:
    found = dict(workflow.outputs)
    for name, value in (pair for graph in graphs.values() for pair in graph.outputs.items()):
        if _SCORES.search(name) or value.made_by(ops.softmax):
            found.setdefault(name, ClassScores(activation="none"))
        elif _EMBEDDING.search(name):
            found.setdefault(name, Embedding())
    return replace(workflow, outputs=found)
