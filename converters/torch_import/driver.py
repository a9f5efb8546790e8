"""Walks FX graphs. A node is built by its rule, or computed now if it is constant, or else decomposed by PyTorch."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from mil_lower.converters.refusals import MISSING, Refusals, Refused, require_present
from mil_lower.converters.torch_import.decompositions import Decompositions, computed_now
from mil_lower.converters.torch_import.mutation import functional_form
from mil_lower.converters.torch_import.origins import op_name, origin_of, short_name
from mil_lower.converters.torch_import.private import OpOverload, pytree, schema_of
from mil_lower.converters.torch_import.registry import CUSTOM, ImportRules
from mil_lower.converters.torch_import.results import conform, first_dtype
from mil_lower.converters.torch_import.rules.table import RULES
from mil_lower.converters.torch_import.tensors import constant_of, dtype_of
from mil_lower.graph import limits
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.errors import UnsupportedError

_STORAGE_ARGUMENTS = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking", "generator"})
_DEEPEST_DECOMPOSITION = 16


class _NoRule(UnsupportedError):
    """An op has neither a rule nor a decomposition."""

    def __init__(self, op: str, part: str | None = None) -> None:
        self.part = part or op
        super().__init__(f"op {op} is not supported" + (f" (it needs {part})" if self.part != op else ""))


@dataclass(frozen=True)
class Subgraph:
    """The body of a branch or loop. Calling it on values imports it."""

    module: fx.GraphModule
    importer: Importer
    outer: Origin

    def __call__(self, *arguments: Any) -> list[Any]:
        results = self.importer.run(self.module, arguments, self.outer)
        require_present(results)
        return results


class Importer:
    def __init__(self, own_rules: ImportRules | None = None, decompositions: Decompositions | None = None) -> None:
        self.own_rules = own_rules or ImportRules()
        self.refusals, self.decompositions = Refusals(), decompositions or Decompositions()
        self.count = self.depth = 0

    def run(self, module: fx.GraphModule, arguments: Sequence[Any], outer: Origin | None = None) -> list[Any]:
        """The graph's results. An unsupported node is recorded, and what depends on it is `MISSING`."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in _needed(module.graph):
            origin = origin_of(node, outer)
            with located(origin):
                (found,) = self.refusals.attempt(origin, 1, self._node, node, values, origin)
            values[node] = found
            if outer is None and isinstance(found, Value) and found.node and not found.name:
                found.name = node.name
        return _results(module.graph, values)

    def _inline(self, module: fx.GraphModule, arguments: Sequence[Any], origin: Origin) -> list[Any]:
        """The results of a decomposition, whose nodes all count as the one that it replaces."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in _needed(module.graph):
            try:
                (values[node],) = self._node(node, values, origin)
            except Refused:  # A later node may still show that the op is unsupported.
                values[node] = MISSING
        return _results(module.graph, values)

    def _node(self, node: fx.Node, values: dict[fx.Node, Any], origin: Origin) -> list[Any]:
        self.count += 1
        limits.check_nodes(self.count)
        if node.op == "get_attr":
            held = operator.attrgetter(str(node.target))(node.graph.owning_module)
            return [constant_of(held) if isinstance(held, torch.Tensor) else held]
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.target is operator.getitem:
            require_present(args)
            if args[0][args[1]] is None:
                raise UnsupportedError(
                    f"result {args[1]} of {short_name(node.all_input_nodes[0].target)} is not supported"
                )
            return [args[0][args[1]]]
        return [conform(self._call(node, args, kwargs, values, origin), node.meta.get("val"))]

    def _call(self, node: fx.Node, args: Any, kwargs: Any, values: dict[fx.Node, Any], origin: Origin) -> Any:
        op = functional_form(node.target) or node.target
        operands = [values[source] for source in node.all_input_nodes]
        if rule := self.own_rules.find(name := op_name(op)) or CUSTOM.find(name) or RULES.find(name):
            require_present(operands)
            args, kwargs = fx.node.map_aggregate(_by_schema(op, args, kwargs), _plain)
            args = [Subgraph(item, self, origin) if isinstance(item, fx.GraphModule) else item for item in args]
            found = rule(args, kwargs, {"node": node, "built": values, "result": first_dtype(node.meta.get("val"))})
            if found is not NotImplemented:
                return found
        if (found := computed_now(op, node, operands)) is not None:
            return found
        body = self.decompositions.trace(op, node) if self.depth < _DEEPEST_DECOMPOSITION else None
        if body is None:
            raise UnsupportedError("the op is not supported with these arguments") if rule else _NoRule(short_name(op))
        self.depth += 1
        try:
            results = self._inline(body, [values[source] for source in self.decompositions.inputs(node)], origin)
        except _NoRule as error:
            raise _NoRule(short_name(op), error.part) from None
        finally:
            self.depth -= 1
        require_present(results)
        return results if isinstance(node.meta.get("val"), list | tuple) else results[0]


def _needed(graph: fx.Graph) -> list[fx.Node]:
    """The nodes that the results depend on. That leaves out the assertions that the export adds."""
    needed = set(graph.output_node().all_input_nodes)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return [node for node in graph.nodes if node in needed and node.op != "placeholder"]


def _results(graph: fx.Graph, values: dict[fx.Node, Any]) -> list[Any]:
    return [
        values[item] if isinstance(item, fx.Node) else item for item in pytree.tree_leaves(graph.output_node().args)
    ]


def _by_schema(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Every argument of the schema: by position, unless it can only be given by name."""
    if not isinstance(op, OpOverload):
        return args, kwargs
    by_position, by_name = [], {}
    for index, argument in enumerate(schema_of(op).arguments):
        given = args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        if op.namespace == "aten" and argument.name in _STORAGE_ARGUMENTS:
            continue
        if argument.N and isinstance(given, int):  # One number stands for a list such as int[2].
            given = [given] * argument.N
        if argument.kwarg_only:
            by_name[argument.name] = given
        else:
            by_position.append(given)
    return by_position, by_name


def _plain(item: Any) -> Any:
    return dtype_of(item) if isinstance(item, torch.dtype) else item
