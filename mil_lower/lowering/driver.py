"""Walks legal graphs and calls the rule of each node, to make a MIL program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mil_lower.apple import Var, ct, internals, mb, types
from mil_lower.graph import dims
from mil_lower.graph.core import Node, Origin, Region, Value, located
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.compressed import compressed_node
from mil_lower.graph.weights import Weight
from mil_lower.lowering.context import MIL_DTYPES, Context, active
from mil_lower.lowering.naming import name_everything
from mil_lower.lowering.order import group_by_unit
from mil_lower.lowering.state import StateWriter
from mil_lower.lowering.target import Target
from mil_lower.progress import progress
from mil_lower.workflow.data import SOLE_FUNCTION

# The only passes of coremltools that run. Several of its others change results (rules B1 to B4, B9, B14, B24, B27).
ALLOWED_PASSES = ("common::dead_code_elimination", "nn_backend::handle_unused_inputs")


AddWeight = Callable[[Var, Weight], None]


def lower(functions: Mapping[str, Graph], target: Target, add_weight: AddWeight) -> Any:
    """A coremltools program. The graphs' inputs, outputs and states must already have their names in the package.

    Large constants are stand-ins without data. `add_weight` gets each with its numbers, as soon as an op reads it.
    """
    multifunction = list(functions) != [SOLE_FUNCTION]
    builders = [_FunctionBuilder(graph, target, add_weight, multifunction) for graph in functions.values()]
    with internals.using_builder():
        program = internals.Program()
        for name, builder in zip(functions, builders, strict=True):
            program.add_function(name, builder.build())
        internals.run_passes(program, ALLOWED_PASSES)
    for function, builder in zip(program.functions.values(), builders, strict=True):
        group_by_unit(function)
        name_everything(function, list(builder.graph.outputs), builder.origins, builder.names)
    return program


class _FunctionBuilder:
    def __init__(self, graph: Graph, target: Target, add_weight: AddWeight, multifunction: bool) -> None:
        self.graph, self.target, self.add_weight = graph, target, add_weight
        self.context = Context(list(graph.inputs.values()), self._region, multifunction)
        self.origins: dict[Any, Origin | None] = {}  # By MIL op.
        self.names: dict[Var, str] = {}

    def build(self) -> Any:
        graph, context = self.graph, self.context
        flexible = dict.fromkeys(n for value in graph.inputs.values() for n in value.shape if not isinstance(n, int))
        symbols = {size: internals.new_symbol() for size in flexible}
        placeholders = {
            name: mb.placeholder([symbols.get(n, n) for n in value.shape], dtype=_mil_dtype(value))
            for name, value in graph.inputs.items()
        } | {name: mb.state_tensor_placeholder(value.shape, dtype=types.fp16) for name, value in graph.states.items()}
        token = active.set(context)
        try:
            with internals.Function(placeholders, opset_version=ct.target[f"iOS{self.target.ios}"]) as function:
                inputs = function.inputs
                context.vars.update({value: inputs[name] for name, value in graph.inputs.items()})
                state = StateWriter(graph, inputs, context)
                for node in progress(graph.nodes, "Lowering", "op"):
                    self._node(node)
                    state.after(node)
                state.finish()
                results = [state.apart_from_writes(context.var(value)) for value in graph.outputs.values()]
                outputs = self._own_outputs(results, function)
                self._hand_over_weights()
                function.set_outputs(outputs)
        finally:
            active.reset(token)
        return function

    def _hand_over_weights(self) -> None:
        for var, weight in self.context.stand_ins:
            self.add_weight(var, weight)
        self.context.stand_ins.clear()

    def _region(self, region: Region, arguments: Sequence[Var]) -> list[Var]:
        with self.context.block():
            self.context.vars.update(zip(region.parameters, arguments, strict=True))
            for node in region.nodes:
                self._node(node)
            block = internals.current_block()
            return self._own_outputs([self.context.var(value) for value in region.results], block)

    @staticmethod
    def _own_outputs(results: Sequence[Var], block: Any) -> list[Var]:
        """Each output of a block must be a result of its own, computed in that block (rules A8, A9, A17)."""
        outputs: list[Var] = []
        for var in results:
            own = var.op is not None and var.op.enclosing_block is block and not var.op.op_type.startswith("const")
            outputs.append(var if own and not any(var is other for other in outputs) else mb.identity(x=var))
        return outputs

    def _node(self, node: Node) -> None:
        with located(node.origin):
            if (rule := self.target.rule_for(node)) is None:
                given = ", ".join(str(value.type) for value in node.operands)
                raise UnsupportedError(f"Core ML has no sound form of {node.op.name}({given})")
            self.context.node = node
            # The rule for a compressed constant takes its parts from the node, in the forms that it needs.
            operands = [] if compressed_node(node.outputs[0]) else node.operands
            found = rule(*map(self.context.var, operands), **node.attrs)
        results = [found] if isinstance(found, Var) else list(found)
        for value, var in zip(node.outputs, results, strict=True):
            _check(node, value, var)
            self.context.vars[value] = var
            internals.forget_ancestors(var)
            if value.name:
                self.names.setdefault(var, value.name)
        self._hand_over_weights()
        new = [var.op for var in results]
        while new:
            if (op := new.pop()) is not None and op not in self.origins:
                self.origins[op] = node.origin
                new += [var.op for var in op.get_flattened_inputs()]


def _mil_dtype(value: Value) -> Any:
    return types.string_to_builtin(MIL_DTYPES.get(value.dtype.name, value.dtype.name))


def _check(node: Node, value: Value, var: Var) -> None:
    """Asserts that the lowered value has the graph's type. MIL's builder infers types independently."""
    agrees = var.dtype == _mil_dtype(value) and var.rank == value.ndim
    for ours, theirs in zip(value.shape, var.shape, strict=False):
        agrees &= ours == theirs or bool(getattr(theirs, "free_symbols", None)) or dims.may_equal(ours, int(theirs))
    assert agrees, f"{node.op.name} from {node.origin} is {value.type}, but was lowered to {var.shape_str()}"
