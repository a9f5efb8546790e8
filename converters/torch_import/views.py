"""Rewriting a program without the writes that other nodes can see.

PyTorch can do so for any write, but by tracing the model again, which is slow with flexible sizes. So the usual case,
`y[a:b, i] = z` for a tensor that the graph made itself, becomes scatters here.
"""

from __future__ import annotations

import operator
from contextlib import ExitStack
from unittest.mock import patch

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from mil_lower.converters.torch_import.mutation import functional_form, storages, writes, writes_are_private
from mil_lower.converters.torch_import.private import OpOverload

aten = torch.ops.aten

_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


def without_shared_writes(program: ExportedProgram, is_ours: bool) -> ExportedProgram:
    """A program that `is_ours`, and not the user's, may be changed in place."""
    root, *bodies = (module.graph for module in program.graph_module.modules() if isinstance(module, fx.GraphModule))
    if all(map(writes_are_private, bodies)):
        if writes_are_private(root):
            return program
        if is_ours and (graph := _with_scatters(root)):
            program.graph_module.graph = graph
            return program
    with _without_twins(program):
        return program.run_decompositions({})


def _without_twins(program: ExportedProgram) -> ExitStack:
    """A part with two paths has its buffers listed twice, and PyTorch cannot rewrite a write into such a one."""
    inputs = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"), strict=True)
    unread = [spec.target for spec, node in inputs if spec.kind == InputKind.BUFFER and not node.users]
    stack = ExitStack()
    for held in (program.state_dict, program.constants):
        stack.enter_context(patch.dict(held, {path: held[path].clone() for path in unread if path in held}))
    return stack


def _with_scatters(graph: fx.Graph) -> fx.Graph | None:
    """A graph in which each write is into a copy that nothing else reads. None if a write is of another kind."""
    if (parents := _parents(graph)) is None:
        return None
    copy = fx.Graph()
    latest: dict[fx.Node, fx.Node] = {}  # A view is left out after a write, until it is read again.

    def value(node: fx.Node) -> fx.Node:
        if node not in latest:
            latest[node] = value(parents[node]) if writes(node.target) else copy.node_copy(node, value)
        return latest[node]

    def call(target: OpOverload, like: fx.Node, *args: object) -> fx.Node:
        made = copy.call_function(target, args)
        made.meta = dict(like.meta)
        return made

    for node in graph.nodes:
        if not writes(node.target):
            value(node)
            continue
        view, *_ = node.all_input_nodes
        own = call(aten.clone.default, view, value(view))
        new = copy.node_copy(node, value)
        new.update_arg(0, own)
        while view in parents:
            if view.target in _SCATTERS:
                place = fx.node.map_arg(view.args[1:], value)
                new = call(_SCATTERS[view.target], parents[view], value(parents[view]), new, *place)
            view = parents[view]
        for other in [other for other in latest if other in parents and _base(other, parents) is view]:
            del latest[other]
        latest[view] = new
    return copy


def _base(node: fx.Node, parents: dict[fx.Node, fx.Node]) -> fx.Node:
    while node in parents:
        node = parents[node]
    return node


def _parents(graph: fx.Graph) -> dict[fx.Node, fx.Node] | None:
    """For each view of a tensor that is written, what it views. A write's result views what was written into."""
    written = {memory for node in graph.nodes if writes(node.target) for memory in storages(node)}
    parents = {}
    seen: set[int] = set()
    for node in graph.nodes:
        if node.op == "output" or not ((memory := set(storages(node)) & written) or writes(node.target)):
            continue
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        if not isinstance(source.target, OpOverload):
            return None
        if node.all_input_nodes and memory & set(storages(node.all_input_nodes[0])):
            if node.target is operator.getitem and source not in parents:  # One of several new tensors.
                continue
            parents[node] = node.all_input_nodes[0]
        elif memory & seen or writes(node.target):
            return None
        seen |= memory
        if writes(node.target) and not _can_scatter(node, parents):
            return None
    return parents


def _can_scatter(node: fx.Node, parents: dict[fx.Node, fx.Node]) -> bool:
    if functional_form(node.target) is None or torch.Tag.inplace_view in node.target.tags:
        return False
    while (node := parents[node]) in parents:
        is_same = writes(node.target) or node.target in (aten.alias.default, aten.detach.default)
        if not (is_same or (node.target in _SCATTERS and not node.kwargs)):
            return False
    return True
