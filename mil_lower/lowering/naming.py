"""Names for MIL ops and values that lead back to the source model, and are the same on every run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mil_lower.apple import Var
from mil_lower.graph.core import Origin
from mil_lower.package.names import identifier


def name_everything(
    function: Any, outputs: Sequence[str], origins: Mapping[Any, Origin | None], names: Mapping[Var, str]
) -> None:
    """An op is `<source node>__<number>`. A value is named as the source's tensor if it holds one, else as its op."""
    features = dict(zip(function.outputs, outputs, strict=True))
    taken = {*function.inputs, *outputs}
    count = 0

    def visit(block: Any, outer: Origin | None) -> None:
        nonlocal count
        for op in block.operations:
            origin = origins.get(op) or outer
            count += 1
            op.name = f"{identifier(origin.name) if origin and op.op_type != 'const' else op.op_type}__{count}"
            for index, var in enumerate(op.outputs):
                own = identifier(names[var]) if var in names else None
                spare = f"{op.name}__{index}" if index else op.name
                var.name = features.get(var) or (own if own and own not in taken else spare)
                taken.add(var.name)
            for inner in op.blocks:
                for index, var in enumerate(inner.inputs):
                    var.name = f"{op.name}__{len(op.outputs) + index}"
                visit(inner, origin)

    visit(function, None)
