"""Finding the memories of which attention reads only the last few slots."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from mil_lower.graph import ops
from mil_lower.graph.core import Node, Value, walk
from mil_lower.graph.evaluation import Evaluator
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import translate
from mil_lower.graph.types import BOOL, INT32, Array, with_dim
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.stages import POSITION, Generate

_HIDDEN = -1e9  # A score with this added gets no weight.


def views_of(graph: Graph, workflow: Workflow) -> dict[Value, str]:
    """The values that show a memory with the call's new rows, whole or from its first slot."""
    views = {value: name for name, value in graph.updates.items() if workflow.memories[name].appends}
    slices = [node for node in graph.nodes if node.op is ops.strided_slice and node.operands[0] in views]
    return views | {node.output: views[node.operands[0]] for node in slices if _takes_first_slots(node)}


def is_causal(node: Node) -> bool:
    """Whether the node is an attention that is masked by position alone."""
    return node.op is attend and len(node.operands) == 4 and node.attrs["ahead"] == 0


def name_windows(graphs: Mapping[str, Graph], workflow: Workflow) -> dict[str, Graph]:
    """A traced model computes its masks. Those that amount to a sliding window become an attribute of the attention.

    The function that reads chunks is tried at every position. The others are made by the same code.
    """
    if (stage := workflow.generate) is None:
        return dict(graphs)
    chunks, found = graphs[stage.functions[0].name], dict[str, set[int | None]]()
    window_of = cache(lambda mask: _window(mask, chunks.inputs[POSITION], stage))
    for node, name in _masked(chunks, workflow).items():
        found.setdefault(name, set()).add(window_of(node.operands[4]))
    windows = {name: window for name, (window, *others) in found.items() if window and not others}

    def named(graph: Graph) -> Graph:
        chosen = {node: windows[name] for node, name in _masked(graph, workflow).items() if name in windows}

        def apply(node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
            if node not in chosen:
                return node.op.apply(*operands, **attrs)
            kept, offset = {key: attrs[key] for key in ("scale", "softcap")}, ops.reshape(graph.inputs[POSITION], ())
            return [attend(*operands[:3], offset, behind=chosen[node] - 1, ahead=0, **kept)]

        return translate(graph, apply) if chosen else graph

    return {name: named(graph) for name, graph in graphs.items()}


def windows_of(graphs: Mapping[str, Graph], workflow: Workflow) -> dict[str, int]:
    """By memory, how many of the newest slots a query sees, if nothing reads the others."""
    found: dict[str, set[int | None]] = {}
    for graph in graphs.values():
        views, readers = views_of(graph, workflow), Readers(graph.results)
        for view, name in views.items():
            for node in (node for node in readers.of(view) if node.outputs[0] not in views):
                slides = is_causal(node) and node.attrs["behind"] is not None and views.keys() >= {*node.operands[1:3]}
                found.setdefault(name, set()).add(node.attrs["behind"] + 1 if slides else None)
    return {name: window for name, (window, *others) in found.items() if window and not others}


def _takes_first_slots(node: Node) -> bool:
    whole, attrs = node.operands[0].shape, node.attrs
    return {*attrs["starts"]} == {0} and {*attrs["steps"]} == {1} and with_dim(attrs["sizes"], 2, whole[2]) == whole


def _masked(graph: Graph, workflow: Workflow) -> dict[Node, str]:
    """The attentions over a memory whose one mask follows from the position, each with its memory of keys."""
    views, position = views_of(graph, workflow), graph.inputs.get(POSITION)

    @cache
    def follows_position(mask: Value) -> bool:
        read = [mask, *(value for node in walk([mask]) for value in node.needs)]
        return all(value.node or value.is_constant or value is position for value in read)

    return {
        node: views[node.operands[1]]
        for node in graph.nodes
        if node.op is attend and len(node.operands) == 5 and node.operands[1] in views
        if node.attrs["ahead"] is node.attrs["behind"] is None and follows_position(node.operands[4])
        if node.operands[4].dtype != BOOL or node.attrs["replacement"] <= _HIDDEN
    }


def _window(mask: Value, position: Value, stage: Generate) -> int | None:
    if mask.ndim < 2 or mask.size != stage.chunk * mask.shape[-1]:  # It differs between heads.
        return None

    def bias(start: int) -> Array:
        (found,) = Evaluator({position: np.array([start], INT32)}).run([mask])
        rows: Array = (np.where(found, 0, -np.inf) if mask.dtype == BOOL else found).reshape(stage.chunk, -1)
        return rows[: stage.context - start]

    last = stage.context - stage.chunk
    if not 0 < (window := int((bias(last)[-1] == 0).sum())) < stage.context:
        return None
    for start in [*range(0, last, stage.chunk), last]:
        rows = bias(start)
        age = np.arange(start, start + len(rows))[:, None] - np.arange(rows.shape[1])
        if not np.where((age >= 0) & (age < window), rows == 0, rows <= _HIDDEN).all():
            return None
    return window
