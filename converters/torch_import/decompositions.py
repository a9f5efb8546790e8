"""What PyTorch can do for an op that has no rule: compute it now, or write it in simpler ops.

Only the one node is traced. `ExportedProgram.run_decompositions` would trace the whole model a second time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from mil_lower.converters.torch_import.tensors import constant_of, tensor_of
from mil_lower.graph.constants import known
from mil_lower.graph.core import Value


def computed_now(op: Any, node: fx.Node, operands: Sequence[Any]) -> Any:
    """The results as constants, if the op is ATen's, draws nothing at random and reads only constants. Else None."""
    if not isinstance(op, torch._ops.OpOverload) or op.namespace != "aten":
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
        if not isinstance(op, torch._ops.OpOverload):
            return None
        key = repr((op, fx.node.map_arg((node.args, node.kwargs), lambda source: _describe(source.meta["val"]))))
        if key not in self._traced:
            self._traced[key] = None
            for formula in _formulas(op):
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


@cache
def _core_table() -> dict[Any, Callable[..., Any]]:
    return _core_aten_decompositions_post_autograd()


def _formulas(op: Any) -> Iterator[Callable[..., Any]]:
    """PyTorch's formulas for the op. Those that lead to its core set of ops come first."""
    if op in _core_table():
        yield _core_table()[op]
    if op._can_decompose():
        yield op.decompose
    if op in decomposition_table:
        yield decomposition_table[op]


def _trace(formula: Callable[..., Any], node: fx.Node, examples: list[Any]) -> fx.GraphModule:
    def call(*inputs: Any) -> list[Any]:
        supply = iter(inputs)
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda _: next(supply))
        args, kwargs = pytree.tree_map(_mutable, (args, dict(kwargs)), is_leaf=lambda item: isinstance(item, list))
        found = formula(*args, **kwargs)
        if found is NotImplemented:
            raise NotImplementedError
        return pytree.tree_leaves(found)

    mode = detect_fake_mode([examples, node.meta.get("val")]) or FakeTensorMode()
    with mode, enable_python_dispatcher(), torch.no_grad():
        inputs = [item.detach() if isinstance(item, torch.Tensor) else item for item in examples]
        return make_fx(dispatch_functionalize(call, FunctionalTensorMode()))(*inputs)


def _mutable(item: Any) -> Any:
    """The argument with plain lists. FX freezes lists, and some formulas change those that they are given."""
    return list(item) if isinstance(item, list) else item
