"""Walks ONNX graphs and function bodies, and calls the rule of each node."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx
import onnx_ir as ir

from mil_lower.converters.onnx_import.branches import Either, Fork, decided, on_both_sides, settle
from mil_lower.converters.onnx_import.external_data import DataFiles
from mil_lower.converters.onnx_import.functions import standard_body
from mil_lower.converters.onnx_import.phases import ATAN2_REPAIR, ZEROS_REPAIR, Atan2, find_phases
from mil_lower.converters.onnx_import.rules.table import RULES
from mil_lower.converters.onnx_import.tensors import constant_of
from mil_lower.converters.onnx_import.validity import check_attributes, check_header, check_node
from mil_lower.converters.refusals import Refusals, Refused, require_present
from mil_lower.converters.repairs import Repairs
from mil_lower.graph import limits, ops
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError
from mil_lower.graph.ops.floats import arctan2

_MOST_FORKS = 4  # A node is built for up to 2⁴ combinations of branches.


@dataclass(frozen=True)
class Scope:
    """What the nodes of one graph or function body can see.

    An ONNX value maps to a Value, to a list or a `PaddedSequence` for a sequence, to None for an empty optional, or
    to an `Either` of those.
    """

    values: MutableMapping[ir.Value, Any]
    opsets: Mapping[str, int]
    attrs: Mapping[str, ir.Attr]  # Inside a function body, the attributes of the node that calls it.
    caller: Origin | None = None  # Inside a standard op's function body, the node that messages name.
    prefix: str = ""
    depth: int = 0
    sides: Mapping[Fork, bool] = field(default_factory=dict)  # For a node that is built once for each side of an If.

    def inner(self, values: Mapping[ir.Value, Any], **changes: Any) -> Scope:
        limits.check_nesting(self.depth + 1)
        return replace(self, values=ChainMap(dict(values), self.values), depth=self.depth + 1, **changes)


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute. Calling it on values imports it, as often as needed or never."""

    graph: ir.Graph
    importer: Importer
    scope: Scope

    def __call__(self, *arguments: Any) -> list[Any]:
        if len(arguments) != len(self.graph.inputs):
            raise InvalidError(f"its subgraph takes {len(self.graph.inputs)} inputs, not {len(arguments)}")
        scope = self.scope.inner(dict(zip(self.graph.inputs, arguments, strict=True)))
        results = self.importer.run(self.graph, scope)
        require_present(results)
        return results


class Importer:
    def __init__(self, model: ir.Model, files: DataFiles, verifying: bool) -> None:
        self.model, self.files, self.verifying = model, files, verifying
        # By the tensor's id. The tensor is kept too, so that Python cannot reuse the id.
        self.constants: dict[int, tuple[ir.TensorProtocol, Value]] = {}
        self.refusals, self.repairs = Refusals(), Repairs()
        self.phases = find_phases(model, files)
        self.count = 0

    def run(self, graph: ir.Graph | ir.Function, scope: Scope) -> list[Any]:
        for node in _needed(graph):
            self.count += 1
            limits.check_nodes(self.count)
            name = node.name or next((value.name for value in node.outputs if value.name), "")
            origin = scope.caller or Origin(node.op_type, scope.prefix + name)
            with located(origin):
                results = self.refusals.attempt(origin, len(node.outputs), self._node, node, scope, origin)
                if any(
                    value.name and (value.uses() or value.is_graph_output()) for value in node.outputs[len(results) :]
                ):
                    raise UnsupportedError(f"only its first {len(results)} outputs are supported")
            for value, result in zip(node.outputs, results, strict=False):
                scope.values[value] = result
                if scope.depth == 0 and isinstance(result, Value) and result.node and not result.name:
                    result.name = value.name
        return [self._lookup(value, scope) for value in graph.outputs]

    def _node(self, node: ir.Node, scope: Scope, origin: Origin) -> list[Any]:
        if formula := self.phases.formulas.get(node):
            return [self._atan2(formula, scope, origin)]
        inputs = [None if value is None else self._lookup(value, scope) for value in node.inputs]
        while inputs and inputs[-1] is None and node.inputs[len(inputs) - 1] is None:
            inputs.pop()
        attrs = {
            name: found
            for name, attr in node.attributes.items()
            if (found := scope.attrs.get(attr.ref_attr_name or "") if attr.is_ref() else attr) is not None
        }
        if (function := self.model.functions.get(node.op_identifier())) is not None:
            return self._call(function, inputs, attrs, scope, prefix=f"{origin.name}/")
        if len(scope.sides) == _MOST_FORKS:
            inputs = list(map(settle, inputs))
        if fork := next((item.fork for item in inputs if isinstance(item, Either)), None):
            return on_both_sides(
                fork,
                lambda side: self._node(node, replace(scope, sides={**scope.sides, fork: side}), origin),
                always_runs=not any(attr.type == ir.AttributeType.GRAPH for attr in attrs.values()),
            )
        domain = "" if node.domain == "ai.onnx" else node.domain
        opset = scope.opsets.get(domain, 1)
        rule = RULES.find(domain, node.op_type, opset)
        if attrs:
            check_attributes(node.op_type, opset, domain, attrs)
        if rule is None:
            try:
                body = standard_body(node, attrs, inputs, opset)
            except onnx.shape_inference.InferenceError as error:
                raise InvalidError(f"it is not valid ONNX: {error}") from None
            if isinstance(body, ir.Function):
                return self._call(body, inputs, attrs, scope, caller=origin)
            if body is None:
                name = f"{domain}.{node.op_type}" if domain else node.op_type
                raise UnsupportedError(f"op {name} (opset {opset}) is not supported")
            raise Refused  # Its body depends on the type of an input that could not be built.
        require_present(inputs)
        values = {name: self._attribute(attr, scope) for name, attr in attrs.items()}
        context: dict[str, Any] = {"n_outputs": len(node.outputs), "node": node, "verifying": self.verifying}
        if "opset" not in attrs:  # QLinearSoftmax has an attribute of that name.
            context["opset"] = opset
        if node in self.phases.transforms:
            context["exact_zeros"] = True
            self.repairs.record(origin, ZEROS_REPAIR)
        try:
            found = rule(inputs, values, context)
        except (Error, Refused, MemoryError):
            raise
        except Exception:  # Rules assume a valid node. If it is not, blame the model and not the rule.
            check_node(node, opset, domain, attrs, inputs)
            raise
        results = list(found) if isinstance(found, tuple) else [found]
        for result in results:
            if isinstance(result, Value):
                limits.check_axes(result.shape)
        return results

    def _atan2(self, formula: Atan2, scope: Scope, origin: Origin) -> Value:
        """One arctan2 in place of an exporter's formula for it, whose other nodes are then left unread."""
        y, x = (settle(self._lookup(value, scope)) for value in (formula.y, formula.x))
        require_present((y, x))
        self.repairs.record(origin, ATAN2_REPAIR)
        angle = arctan2(y, x)
        return ops.with_rank(angle, max(angle.ndim, formula.least_rank))

    def _call(
        self, function: ir.Function, inputs: Sequence[Any], attrs: Mapping[str, ir.Attr], scope: Scope, **where: Any
    ) -> list[Any]:
        arguments = dict.fromkeys(function.inputs) | dict(zip(function.inputs, inputs, strict=False))
        defaults = {name: attr for name, attr in function.attributes.items() if attr.value is not None}
        opsets = {**scope.opsets, **function.opset_imports}
        return self.run(function, scope.inner(arguments, opsets=opsets, attrs={**defaults, **attrs}, **where))

    def _lookup(self, value: ir.Value, scope: Scope) -> Any:
        if value in scope.values:
            return decided(scope.values[value], scope.sides)
        if value.const_value is None:
            raise InvalidError(f"tensor '{value.name}' is read, but nothing defines it")
        found = self._constant(value.const_value)
        found.name = value.name
        return found

    def _constant(self, tensor: ir.TensorProtocol) -> Value:
        if id(tensor) not in self.constants:
            check_header(tensor)
            self.constants[id(tensor)] = tensor, constant_of(tensor, self.files)
        return self.constants[id(tensor)][1]

    def _attribute(self, attr: ir.Attr, scope: Scope) -> Any:
        if attr.type == ir.AttributeType.TENSOR:
            return self._constant(attr.value)
        return Subgraph(attr.value, self, scope) if attr.type == ir.AttributeType.GRAPH else attr.value


def _reads(node: ir.Node) -> list[ir.Value]:
    """A node's inputs, and whatever its subgraphs read."""
    values = [value for value in node.inputs if value is not None]
    for attr in node.attributes.values():
        if attr.type == ir.AttributeType.GRAPH and not attr.is_ref():
            values += [*attr.value.outputs, *(value for inner in attr.value for value in _reads(inner))]
    return values


def _needed(graph: ir.Graph | ir.Function) -> list[ir.Node]:
    """The nodes that the outputs depend on: in the file's order, but each after those that it reads from."""
    own = set(graph)
    sources = {node: [p for value in _reads(node) if (p := value.producer()) in own] for node in own}
    needed, stack = set(), [value.producer() for value in graph.outputs]
    while stack:
        if (node := stack.pop()) in own and node not in needed:
            needed.add(node)
            stack += sources[node]
    order: dict[ir.Node, None] = {}
    for root in filter(needed.__contains__, graph):
        if all(map(order.__contains__, sources[root])):  # As in any file that is sorted.
            order[root] = None
            continue
        path = {root: iter(sources[root])}
        while path and root not in order:
            top = next(reversed(path))
            if (source := next((p for p in path[top] if p not in order), None)) is None:
                order[top] = None
                del path[top]
            elif source in path:
                raise InvalidError(
                    f"the graph has a cycle through {source.op_type} '{source.name or source.outputs[0].name}'"
                )
            else:
                path[source] = iter(sources[source])
    return list(order)
