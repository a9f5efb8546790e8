"""Storing keys less the mean of their bias.

A bias in the hundreds would leave few of an fp16 cache's bits for the rest of a key. Taking one vector from every key
changes no softmax, so the cache holds each key less what its bias adds on average.

The ops between a projection and its keys are linear in the projection, and in the tables of RoPE. Call them
f(x, tables). Then the keys less their centre, f(bias, mean of the tables), are

    f(x, tables) + f(bias, tables - their mean) - f(bias, 0)

and no term holds a large number that another must cancel, except the last, which is copied and cancels exactly.
A model may break these assumptions, or use its keys outside a plain softmax, so both forms are compared.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mil_lower.converters.recording import trial_steps
from mil_lower.converters.reference import GraphReference, state_key
from mil_lower.converters.remembering import KEYS, role_and_layer
from mil_lower.graph import ops
from mil_lower.graph.constants import as_dim, constant
from mil_lower.graph.core import Node, Origin, Value, located, next_serial, walk
from mil_lower.graph.evaluation import Evaluator
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.rewrite import Rewriter, translate
from mil_lower.graph.traits import Role
from mil_lower.graph.types import FLOAT32, INT32, Array
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.stages import LOGITS, POSITION, Generate

_LARGE = 4  # A centre of this many times the keys' spread takes two of fp16's bits from them.
_TRIAL_TOKENS = 32
_LARGEST_CHANGE = 1e-3  # Relative, of the logits.


@dataclass
class _Path:
    """From a biased projection to a layer's new keys, in one function."""

    projection: Node
    biased: Value
    bias: Value
    nodes: list[Node]
    tables: list[Value]  # The operands that follow from the position alone.
    keys: Value

    def rebuilt(self, x: Value, tables: Sequence[Value]) -> Value:
        """f(x, tables)."""
        given = {self.biased: x, **dict(zip(self.tables, tables, strict=True))}
        mark, (keys,) = next_serial(), Rewriter(given=given).copy(self.nodes, [self.keys])
        for node in walk([keys], mark):
            for value in node.outputs:
                value.name = None  # It is not the source's tensor.
        return keys

    def of_bias(self, tables: Sequence[Value]) -> Value:
        return self.rebuilt(ops.broadcast_to(self.bias, self.biased.shape), tables)

    def at(self, rows: Sequence[Array]) -> Array:
        """[heads, 1, head size]: what the bias adds to a key, given one row of each table."""
        tables = [constant(np.resize(row, old.shape), FLOAT32) for old, row in zip(self.tables, rows, strict=True)]
        return Evaluator({}).run([self.of_bias(tables)])[0][0, :, :1]


def centre_keys(functions: Mapping[str, Graph], workflow: Workflow) -> dict[str, Graph]:
    """The functions, with each centre taken out that is large enough to matter."""
    if (stage := workflow.generate) is None:
        return dict(functions)
    paths = {each.name: _paths(functions[each.name]) for each in stage.functions}
    first = stage.functions[0]
    biased = {
        name: path
        for name, path in paths[first.name].items()
        if all(name in found for found in paths.values()) and not (path.tables and first.reach)
    }
    if not biased:
        return dict(functions)
    steps = trial_steps(workflow, functions, min(_TRIAL_TOKENS, 4 * stage.chunk))

    def tried(graphs: Mapping[str, Graph]) -> dict[str, Array]:
        with np.errstate(all="ignore"):
            *_, last = GraphReference(graphs).run(steps)
        return last

    @functools.cache
    def whole(table: Value) -> Array:
        """[positions, width], in float64."""
        position, starts = functions[first.name].inputs[POSITION], range(0, stage.context, first.tokens)
        chunks = [Evaluator({position: np.array([start], INT32)}).run([table])[0] for start in starts]
        return np.concatenate([chunk.reshape(first.tokens, -1) for chunk in chunks])[: stage.context].astype(float)

    @functools.cache
    def centred(table: Value) -> Value:
        """With rows for the padding of a last chunk."""
        return constant(np.pad(whole(table) - whole(table).mean(0), [(0, first.tokens - 1), (0, 0)]), FLOAT32)

    plain, tables = tried(functions), {}
    for name, path in biased.items():
        seen = plain[state_key(name)][:, :, : steps[-1].inputs[POSITION].item() + 1]
        if np.abs(path.at([whole(table).mean(0) for table in path.tables])).max() > _LARGE * np.sqrt(
            seen.var(2).mean()
        ):
            tables[name] = [centred(table) for table in path.tables]
    if not tables:
        return dict(functions)
    graphs = {**functions} | {name: _centred(functions[name], stage, own, tables) for name, own in paths.items()}
    got, want = tried(graphs)[LOGITS], plain[LOGITS]
    return (
        graphs if np.linalg.norm(got - want) <= _LARGEST_CHANGE * np.linalg.norm(want - want.mean()) else {**functions}
    )


def _paths(graph: Graph) -> dict[str, _Path]:
    """By memory, for the layers whose keys come from one projection with a bias."""
    varying = {*graph.inputs.values(), *graph.states.values()} - {graph.inputs[POSITION]}
    for node in walk(graph.results):
        if varying.intersection(node.needs):
            varying.update(node.outputs)
    writes = {name: value.node for name, value in graph.updates.items() if role_and_layer(name)[0] == KEYS}
    found = {name: _path(node.operands[1], varying) for name, node in writes.items() if node}
    return {name: path for name, path in found.items() if path}


def _path(keys: Value, varying: set[Value]) -> _Path | None:
    reached: dict[Node, None] = {}
    stack = [keys]
    while stack:
        if (node := stack.pop().node) is None:
            return None
        if node not in reached and not _projects(node):
            stack += [operand for operand in node.operands if operand in varying]
        reached[node] = None
    projection, *nodes = sorted(reached, key=lambda node: node.serial)
    if any(map(_projects, nodes)):
        return None
    if projection.op is ops.linear and len(projection.operands) == 3:
        biased, bias = projection.output, projection.operands[2]
    elif nodes and nodes[0].op is ops.add:
        adding = nodes.pop(0)
        biased, bias = adding.output, adding.operands[1]
    else:
        return None
    operands = dict.fromkeys(operand for node in nodes for operand in node.operands)
    tables = [operand for operand in operands if operand not in varying and not operand.is_known]
    has_rows = all(table.dtype == FLOAT32 and table.size % keys.shape[2] == 0 for table in tables)
    return _Path(projection, biased, bias, nodes, tables, keys) if bias.is_known and has_rows else None


def _projects(node: Node | None) -> bool:
    """A product, or the sum of two that an adapter makes of it, which DoRA then scales."""
    if node is None or node.op not in (ops.add, ops.multiply):
        return bool(node and node.has(Role.CONTRACTS))
    first, second = node.operands
    if node.op is ops.multiply:
        return second.is_known and _projects(first.made_by(ops.add))
    return all(value.node and value.node.has(Role.CONTRACTS) for value in (first, second))


def _centred(graph: Graph, stage: Generate, paths: Mapping[str, _Path], tables: Mapping[str, Sequence[Value]]) -> Graph:
    """`tables` has the centred tables of each layer that is to change."""
    function = stage.function(graph.name)
    with located(Origin("Cache", "key_centres")):
        start = as_dim(graph.inputs[POSITION], 0, stage.last_position(function))
        rows = {
            layer: [
                ops.reshape(ops.narrow(table, 0, start, function.tokens), old.shape)
                for table, old in zip(tables[layer], paths[layer].tables, strict=True)
            ]
            for layer in tables
        }
    projections, layers = {paths[layer].projection for layer in tables}, {paths[layer].keys: layer for layer in tables}
    new: dict[Value, Value] = {}
    unbiased: dict[Node, Value] = {}
    shifted = set(layers)  # Up to the softmax, these differ from the source's tensors, so they lose those names.

    def apply(node: Node, operands: list[Value], attrs: dict[str, Any]) -> Sequence[Value]:
        if node in projections:  # Queries and values may come from the same one, and keep their bias.
            unbiased[node] = product = node.op.apply(*operands[:2], **attrs)[0]
            built: Sequence[Value] = [product + operands[2] if len(operands) == 3 else product]
        else:
            built = node.op.apply(*operands, **attrs)
        if node.outputs[0] in layers:
            path = paths[layer := layers[node.output]]
            keys = path.rebuilt(unbiased[path.projection], [new[table] for table in path.tables])
            if path.tables:
                with located(Origin("Cache", f"key_centres.{layer}")):
                    turned, unturned = path.of_bias(rows[layer]), path.at([np.zeros(1)] * len(path.tables))
                    keys = keys + (turned - constant(unturned) if unturned.any() else turned)
            built = [keys]
        if node.op not in (ops.softmax, attend) and not shifted.isdisjoint([*node.operands, *node.outputs]):
            shifted.update(node.outputs)
            for old, value in zip(node.outputs, built, strict=True):
                value.name = old.name and f"{old.name}.centred"
        new.update(zip(node.outputs, built, strict=True))
        return built

    return translate(graph, apply)
