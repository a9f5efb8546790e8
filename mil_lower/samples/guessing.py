"""Guessing what a model's inputs and outputs hold, from their names, their types and the ops next to them."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from dataclasses import replace

from mil_lower.graph import dims, ops
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Type
from mil_lower.package.manifest import Port, Signature
from mil_lower.samples.audio import time_axis
from mil_lower.samples.indices import index_limits
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.meanings import ClassScores, Embedding

_AUDIO_NAME = re.compile(r"audio|wav|pcm|speech|signal|sample|mix|noisy|input_values")
_SCORES = re.compile(r"logit|prob|score|class", re.IGNORECASE)
_EMBEDDING = re.compile(r"embed|hidden_state|pooler", re.IGNORECASE)
_SMALLEST_PICTURE, _SHORTEST_AUDIO, _SHORTEST_UNNAMED_AUDIO, _SMALLEST_VOCABULARY = 24, 256, 8000, 64
_MOST_SETTINGS = 4


class Kind(enum.Enum):
    PICTURE = enum.auto()
    AUDIO = enum.auto()
    FEATURES = enum.auto()  # Floats of which nothing more is known.
    SETTINGS = enum.auto()  # A few floats beside a larger input, such as a speed or a temperature.
    TOKENS = enum.auto()
    INDICES = enum.auto()  # Into a table that is too short to be a vocabulary, or that holds positions.
    MASK = enum.auto()
    LENGTHS = enum.auto()
    FLAGS = enum.auto()
    INTEGERS = enum.auto()


def input_kinds(graph: Graph, signature: Signature) -> dict[str, Kind]:
    tables = index_limits(graph, {})
    types = {name: value.type for name, value in graph.inputs.items()}
    largest = max((dims.most(*type.shape) for type in types.values()), default=0)
    return {port.name: _kind(port, types[port.name], tables, largest) for port in signature.inputs}


def _kind(port: Port, type: Type, tables: Mapping[str, int], largest: int) -> Kind:
    name, kind = port.name.lower(), type.dtype.kind
    if port.image:
        return Kind.PICTURE
    if port.name in tables:
        is_text = tables[port.name] >= _SMALLEST_VOCABULARY and type.shape and "pos" not in name
        return Kind.TOKENS if is_text else Kind.INDICES
    if "mask" in name and type.shape:
        return Kind.MASK
    if (kind == "f" or type.dtype.name == "uint8") and channel_axis(type) is not None:
        return Kind.PICTURE
    if kind in "fc":
        if (axis := time_axis(type)) is not None:
            shortest = _SHORTEST_AUDIO if _AUDIO_NAME.search(name) else _SHORTEST_UNNAMED_AUDIO
            if dims.most(type.shape[axis]) >= shortest:
                return Kind.AUDIO
        is_small = dims.most(*type.shape) <= _MOST_SETTINGS < largest and len(type.shape) <= 1
        return Kind.SETTINGS if is_small else Kind.FEATURES
    return Kind.FLAGS if kind == "b" else Kind.LENGTHS if "len" in name and len(type.shape) <= 1 else Kind.INTEGERS


def channel_axis(type: Type) -> int | None:
    """For [batch, 3, height, width] or [batch, height, width, 3], the axis of the colours."""
    for axis in (1, 3) if len(type.shape) == 4 else ():
        sides = [size for index, size in enumerate(type.shape) if index not in (0, axis)]
        if type.shape[axis] == 3 and all(dims.most(side) >= _SMALLEST_PICTURE for side in sides):
            return axis
    return None


def with_guessed_meanings(workflow: Workflow, graphs: Mapping[str, Graph]) -> Workflow:
    found = dict(workflow.outputs)
    for name, value in (pair for graph in graphs.values() for pair in graph.outputs.items()):
        if _SCORES.search(name) or value.made_by(ops.softmax):
            found.setdefault(name, ClassScores(activation="none"))
        elif _EMBEDDING.search(name):
            found.setdefault(name, Embedding())
    return replace(workflow, outputs=found)
