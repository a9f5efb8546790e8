"""Finding the nodes that fp16 would break whatever the inputs. Each kind of hazard has an analysis of its own."""

from __future__ import annotations

from mil_lower.graph.core import Node, nested
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.compressed import compressed_node
from mil_lower.graph.readers import Readers
from mil_lower.precision.epsilons import WideValues
from mil_lower.precision.exactness import continues_a_count, coordinate_nodes, feeding_decisions
from mil_lower.precision.halving import LARGEST
from mil_lower.precision.magnitudes import Magnitudes, estimate
from mil_lower.precision.masks import Masks
from mil_lower.precision.memories import around_exact_states
from mil_lower.precision.overflow import range_hazard
from mil_lower.precision.plan import BRIDGE, COORDINATES, EXACT, FORMULA, MEMORY, Keep, Plan, floats
from mil_lower.precision.selection import bridges


def plan_precision(graph: Graph, keep_fp32: Keep = lambda node: None, *, scan_weights: bool = False) -> Plan:
    """The nodes to keep in fp32 and the masks to limit. Unless `scan_weights`, only possible masks are read."""
    top = graph.nodes
    nodes = [node for node in nested(top) if not compressed_node(node.outputs[0])]
    readers, magnitudes = Readers(graph.results, top), Magnitudes(scan_weights)
    masks, wide = Masks(nodes, readers, set(graph.inputs.values())), WideValues(nodes, readers)
    plan = Plan(scanned=magnitudes.scanned, keeps_infinities=masks.keeps_infinities, logits=masks.logits)
    state_nodes = around_exact_states(graph, readers)

    def decide(node: Node, asked: str | None) -> None:
        operands = magnitudes.of_operands(node)
        limits = {} if asked or node.op.needs_fp32 else masks.limits(node, operands)
        operands |= {index: operands[index]._replace(scale=1.0, mask=False) for index in limits}
        result = estimate(node, list(operands.values()))
        magnitudes.record(node, result)
        if not floats((*node.operands, *node.outputs)):
            return
        wide_reason = wide.reason(node)  # Asked of every node, since it follows values from one to the next.
        reason = FORMULA if node.op.needs_fp32 else wide_reason or range_hazard(node, operands, result)
        reason = reason or (EXACT if continues_a_count(node, result, plan.fp32) else None)
        if kept := asked or reason:
            plan.fp32[node] = kept
        if not reason:
            plan.limits.update({(node, index): limit for index, limit in limits.items()})
        elif limits:  # In fp32 the mask is not limited after all, so the result is a mask too.
            magnitudes.record(node, result._replace(scale=LARGEST, mask=True))

    for node in nodes:
        if node.regions:
            magnitudes.pass_through(node)
        else:
            decide(node, keep_fp32(node) or (MEMORY if node in state_nodes else None))
    for node in feeding_decisions(nodes, readers, magnitudes):
        plan.fp32.setdefault(node, EXACT)
    for node in coordinate_nodes(nodes, magnitudes):
        plan.fp32.setdefault(node, COORDINATES)
    plan.fp32 |= dict.fromkeys(bridges(top, plan.fp32), BRIDGE)
    return plan
