"""What PyTorch can do for an op that has no rule: compute it now, or write it in simpler ops.

Only the one node is traced. `ExportedProgram.run_decompositions` would trace the whole model a second time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import fx

from mil_lower.converters.torch_import import private
from mil_lower.converters.torch_import.private import OpOverload, pytree
from mil_lower.converters.torch_import.tensors import constant_of, tensor_of
from mil_lower.graph.constants import known
from mil_lower.graph.core import Value


def computed_now(op: Any, node: fx.Node, operands: Sequence[Any]) -> Any:
    """The results as constants, if the op is ATen's, draws nothing at random and reads only constants. Else None."""
    if not isinstance(op, OpOverload) or op.namespace != "aten":
        return None
    if torch.Tag.nondeterministic_seeded in op.tags or op.is_view:
        return None
    if not all(item.is_known if isinstance(item, Value) else isinstance(item, int | float) for item in operands):
        return None
    given = {
        source: tensor_of(known(item), getattr(source.meta["val"], "dtype", None)) if isinstance(item, Value) else item
        for source, item in zip(node.all_input_nodes, operands, strict=True)
    }
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
    kwargs = {name: "cpu" if name == "device" else item for name, item in kwargs.items()}
    return pytree.tree_map_only(torch.Tensor, constant_of, op(*args, **kwargs))


class Decompositions:
    """Traces each op once for each set of argument types."""

    def __init__(self) -> None:
        self._traced: dict[str, fx.GraphModule | None] = {}

    @staticmethod
    def inputs(node: fx.Node) -> list[fx.Node]:
        """The nodes that feed the placeholders of the traced graph. A node that is read twice feeds two."""
        found: list[fx.Node] = []
        fx.node.map_arg((node.args, node.kwargs), found.append)
        return found

    def trace(self, op: Any, node: fx.Node) -> fx.GraphModule | None:
        """A graph without mutation that computes the node from other ops, if PyTorch has one."""
        if not isinstance(op, OpOverload):
            return None
        key = repr((op, fx.node.map_arg((node.args, node.kwargs), lambda source: _describe(source.meta["val"]))))
        if key not in self._traced:
            self._traced[key] = None
            for formula in private.formulas_of(op):
                with suppress(Exception):  # A formula may decline, or need to know what depends on data.
                    body = _trace(formula, node, [source.meta["val"] for source in self.inputs(node)])
                    if not body.graph.find_nodes(op="call_function", target=op):
                        self._traced[key] = body
                        break
        return self._traced[key]


def _describe(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return str((item.dtype, item.shape, item.stride(), item.storage_offset()))
    return repr(item)


def _trace(formula: Callable[..., Any], node: fx.Node, examples: list[Any]) -> fx.GraphModule:
    def call(*inputs: Any) -> list[Any]:
        supply = iter(inputs)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _: next(supply))
        args, kwargs = pytree.tree_map(_mutable, (args, dict(kwargs)), is_leaf=lambda item: isinstance(item, list))
        found = formula(*args, **kwargs)
        if found is NotImplemented:
            raise NotImplementedError
        return pytree.tree_leaves(found)

    return private.functional_graph(call, examples, node.meta.get("val"))


def _mutable(item: Any) -> Any:
    """The argument with plain lists. FX freezes lists, and some formulas change those that they are given."""
    return list(item) if isinstance(item, list) else item
