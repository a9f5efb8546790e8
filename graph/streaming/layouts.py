"""The rules for ops that keep steps apart, or only move them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Node, Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.streaming.call import Border, Call, Flow
from mil_lower.graph.streaming.clip import Refusal
from mil_lower.graph.types import INT32, with_dim

Operands: TypeAlias = Sequence[Flow | Value]


def series(operand: Flow | Value) -> Flow:
    """An operand that an op works along."""
    if isinstance(operand, Value):
        raise Refusal("it reads a table by position, and a stream would outlast the table")
    if operand.outer > 1:
        raise Refusal("it works along an axis that holds several clips, one after another")
    return operand


def stepwise(call: Call, node: Node, operands: Operands, **attrs: Any) -> list[Flow]:
    """Branches meet at the delay of the latest. A border that copies steps may as well be filled in afterwards."""
    flows = [x for x in operands if isinstance(x, Flow)]
    moving = [x for x in flows if not x.is_steady] or flows
    if len({x.outer for x in flows if not x.is_steady or x.outer > 1}) > 1:
        raise Refusal("its operands hold their steps in different orders")
    if len({(x.delay, x.border) for x in moving}) > 1:
        delay = max(call.least_delay(x, np.arange(call.unit(x.rate))) for x in moving)
        operands = [call.delayed(x, delay) if isinstance(x, Flow) else x for x in operands]
        moving = [x for x in operands if isinstance(x, Flow) and not x.is_steady]
    attrs = {name: _in_a_call(call, attr) for name, attr in (node.attrs | attrs).items()}
    chunks = node.op.apply(*[x.chunk if isinstance(x, Flow) else x for x in operands], **attrs)
    like = max(moving, key=lambda x: x.outer) if moving else Flow(chunks[0], 0, 0, 0, is_steady=node.op.pure)
    return [call.result(whole, chunk, like.delay, like) for whole, chunk in zip(node.outputs, chunks, strict=True)]


def _in_a_call(call: Call, attr: Any) -> Any:
    if not dims.symbols(attr):
        return attr
    return tuple(_in_a_call(call, part) for part in attr) if isinstance(attr, tuple) else call.count(attr)


def reshapes(call: Call, node: Node, operands: Operands) -> list[Flow]:
    """Axes before time may merge with it. Those after it change the number of elements that make a step."""
    (x,), (axis,) = operands, call.clip.axes(node.output)
    assert isinstance(x, Flow)
    shape = tuple(map(call.count, node.output.shape))
    outer, rest = divmod(math.prod(x.chunk.shape[: x.axis]) * x.outer, math.prod(shape[:axis]))
    if rest or not outer or shape[axis] % outer:
        raise Refusal("it cuts the clip into a fixed number of pieces")
    old, new = math.prod(x.chunk.shape[x.axis + 1 :]), math.prod(shape[axis + 1 :])
    if old != new:
        x, group = replace(call.delayed(x, x.delay), is_steady=False), new // math.gcd(old, new)
        x = call.delayed(x, dims.ceil_div(x.delay, group) * group)
    return [call.result(node.output, ops.reshape(x.chunk, shape), x.delay * old // new, replace(x, outer=outer))]


def slices(call: Call, node: Node, operands: Operands) -> list[Flow]:
    (x,), starts, sizes, steps = operands, *(node.attrs[key] for key in ("starts", "sizes", "steps"))
    axis = x.axis if isinstance(x, Flow) else series(x).axis
    if steps[axis] < 0:
        raise Refusal("it runs backwards in time")
    start = call.clip.fixed(starts[axis], "where it starts")
    if (start, steps[axis]) == (0, 1) and dims.same(sizes[axis], node.operands[0].shape[axis]):
        return stepwise(call, node, operands, starts=with_dim(starts, axis, 0))
    x = call.delayed(x := series(x), x.delay)
    if call.count(sizes[axis]) * steps[axis] != x.rate:
        raise Refusal("it keeps a share of the clip")
    delay = call.least_delay(x, start + steps[axis] * np.arange(call.unit(x.rate) // steps[axis]))
    chunk = call.steps(x, start - delay * steps[axis], x.rate - steps[axis] + 1)
    firsts = [call.clip.fixed(first, "where it starts") for first in with_dim(starts, axis, 0)]
    return [call.result(node.output, ops.strided_slice(chunk, firsts, map(call.count, sizes), steps), delay)]


def pads(call: Call, node: Node, operands: Operands) -> list[Flow]:
    (x,), widths, mode, fill = operands, *(node.attrs[key] for key in ("widths", "mode", "fill"))
    axis = x.axis if isinstance(x, Flow) else series(x).axis
    if widths[axis] == (0, 0):
        return stepwise(call, node, operands)
    x = padded(call, series(x), widths[axis][0], widths[axis][1], mode, fill)
    others = [[call.clip.fixed(n, "its padding") for n in pair] for pair in with_dim(widths, axis, (0, 0))]
    return [call.result(node.output, ops.pad(x.chunk, others, mode, fill), x.delay, x)]


def padded(call: Call, x: Flow, before: Dim, after: Dim, mode: str = "constant", fill: float = 0) -> Flow:
    """Padding takes the place of what the positions outside the clip hold."""
    size, most = x.size + before + after, call.clip.bounds(after, "its padding")[1]
    width = call.clip.fixed(before, "its padding at the start")
    if mode == "wrap":
        raise Refusal("it pads the start of the clip with its end")
    if not width and not most:
        return x
    if mode == "constant":
        x = call.masked(x, start=width > 0, end=most > 0, fill=fill)
        return replace(x, delay=x.delay - width, size=size)
    x = replace(call.delayed(x, 0 if width else x.delay), is_steady=False)
    x = _with_copied_end(call, call.certain(x), most, mode == "reflect") if most else x
    return replace(x, delay=x.delay - width, size=size, border=Border(width, mode == "reflect") if width else None)


def _with_copied_end(call: Call, x: Flow, width: int, reflects: bool) -> Flow:
    back = 2 * width if reflects else width
    recent = call.steps(x, -x.delay - back, back + x.rate)
    if (inside := call.inside(x, -x.delay - back, back + x.rate, start=False)) is None:
        return x
    last, places = ops.cast(inside, INT32).sum(keepdims=True) - 1, constant(back + np.arange(x.rate), INT32)
    sources = ops.minimum(places, ops.maximum(2 * last - places if reflects else last, 0))
    return replace(x, chunk=ops.take(recent, sources, x.axis, wraps=False))


def joins(call: Call, node: Node, operands: Operands) -> list[Flow]:
    """Zeros on either side of a clip are padding."""
    axis, clip = node.attrs["axis"], call.clip
    sizes = [value.shape[axis] for value in node.operands]
    at, *others = [index for index, size in enumerate(sizes) if clip.slope(size)]
    if others:
        raise Refusal("it puts one clip after another")
    for value in with_dim(node.operands, at):
        if not clip.is_table(value) or any(clip.table(value, clip.time.low + more).any() for more in (0, 1)):
            raise Refusal("it joins steps other than zeros to the clip")
    x = padded(call, series(operands[at]), sum(sizes[:at]), sum(sizes[at + 1 :]))
    return [call.result(node.output, x.chunk, x.delay)]
