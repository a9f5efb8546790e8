"""The rules for ops whose steps each read, or add to, a few neighbours."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from functools import partial

import numpy as np

from mil_lower.graph import dims, ops
from mil_lower.graph.constants import constant, known
from mil_lower.graph.core import Node, Value
from mil_lower.graph.ops.framing import overlap_add
from mil_lower.graph.ops.normalization import per_channel
from mil_lower.graph.ops.resizing import REACH, Stretch, nearest_indices, source_positions
from mil_lower.graph.streaming.call import Call, Flow
from mil_lower.graph.streaming.clip import Refusal
from mil_lower.graph.streaming.layouts import Operands, padded, series, stepwise
from mil_lower.graph.timing import Spread, Synthesis, Window
from mil_lower.graph.types import INT32, Array, with_dim

_TRIED_CALLS, _TRIED_STEPS = 8, 256  # The least length of the clip on which a pattern of indices is read.
_LOCAL_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "tf_half_pixel_for_nn")
_BY_LENGTH = (
    "the places that it reads depend on the length of the clip, "
    "as they do with align_corners, or in resizing to a size and not by a factor"
)


def slides(window: Window, call: Call, node: Node, operands: Operands) -> list[Flow]:
    """The op runs without padding, on the chunk and as many earlier steps as its first window needs."""
    x, (before, after), stride = series(operands[0]), window.pads, window.stride
    inputs, outputs = _lengths(call, x, node.outputs[0])
    reads_end = ((outputs - 1) * stride + window.span - before > inputs).any()
    x = padded(call, x, before, after if reads_end else 0, fill=window.fill)
    x = replace(x, border=x.border and x.border._replace(unread=window.unread[0]))
    delay = call.least_delay(x, stride * np.arange(call.unit(x.rate) // stride) + window.span - window.unread[1] - 1)
    steps = call.steps(x, -delay * stride, x.rate - stride + window.span)
    chunks = node.with_operands(steps, *node.operands[1:], **window.unpadded)
    found = [call.result(whole, chunk, delay) for whole, chunk in zip(node.outputs, chunks, strict=True)]
    # A window of nothing but padding would pass its infinities on, to be taken for an overflow.
    return [call.masked(y, before > 0, bool(reads_end)) for y in found] if math.isinf(window.fill) else found


def _lengths(call: Call, x: Flow, result: Value) -> tuple[Array, Array]:
    """The steps of an operand and of a result, for each way in which a clip can end."""
    size = result.shape[call.clip.axes(result)[0]]
    clips = np.arange(math.lcm(call.clip.period(size), call.clip.period(x.size)))
    return call.lengths(x, clips), call.clip.sizes(size, clips)


def spreads(spread: Spread, call: Call, node: Node, operands: Operands) -> list[Flow]:
    def apply(chunk: Value) -> Value:
        return node.with_operands(chunk, *node.operands[1:2], **spread.uncut)[0]

    _, total, delay = _overlapped(call, series(operands[0]), spread, node.output, apply)
    return [call.result(node.output, sum((per_channel(bias, total) for bias in node.operands[2:]), total), delay)]


def synthesizes(synthesis: Synthesis, call: Call, node: Node, operands: Operands) -> list[Flow]:
    """The sum of the squared windows needs no memory: it follows from which frames lie inside the clip."""
    window, hop, cut = synthesis
    blank, spread = int((window != 0).argmax()), Spread(len(window), hop, cut)
    x, total, delay = _overlapped(
        call, series(operands[0]), spread, node.output, lambda frames: overlap_add(frames * window, hop), blank
    )
    back = (len(window) - 1) // hop
    squares = ops.broadcast_to(constant(window * window, total.dtype), (back + x.rate, len(window)))
    if (inside := call.inside(x, -x.delay - back, back + x.rate)) is not None:
        squares = squares * ops.cast(inside, total.dtype)[:, None]
    envelope = ops.narrow(ops.pad_axis(overlap_add(squares, hop), 0, 0, hop), 0, back * hop + blank, x.rate * hop)
    return [call.result(node.output, total / ops.where(envelope > 0, envelope, 1), delay)]


def _overlapped(
    call: Call, x: Flow, spread: Spread, result: Value, apply: Callable[[Value], Value], blank: int = 0
) -> tuple[Flow, Value, int]:
    """`x` as it was read, the steps of the sum that are complete, and their delay. Each step adds `blank` zeros first.

    What reaches beyond the chunk is kept in one memory for each later call. So no memory feeds itself, which the
    choice of precision would take for a total that keeps growing.
    """
    (axis,), (span, stride, cut, _) = call.clip.axes(result), spread
    inputs, outputs = _lengths(call, x, result)
    x = call.masked(x, start=span - stride > cut, end=bool((outputs + cut > inputs * stride + blank).any()))
    rate, tail = x.rate * stride, span - stride - blank
    whole, unit = ops.pad_axis(apply(x.chunk), axis, 0, max(-tail, 0)), call.unit(rate)
    memories = [call.recall(x, with_dim(whole.shape, axis, min(unit, tail - at))) for at in range(0, tail, unit)]

    def total(start: int, count: int) -> Value:
        part = ops.narrow(whole, axis, blank + start, count)
        for memory in memories[start // unit :][:1]:
            part += ops.pad_axis(memory.held, axis, 0, count - memory.held.shape[axis])
        return part

    for number, memory in enumerate(memories):
        memory.new = total(rate + number * unit, memory.held.shape[axis])
    return x, total(0, rate), x.delay * stride + cut - blank


def picks(call: Call, node: Node, operands: Operands) -> list[Flow]:
    """For indices that follow from the clip's length, and repeat one pattern from call to call."""
    x, indices, clip = series(operands[0]), node.operands[1], call.clip
    if not clip.is_table(indices):
        raise Refusal("the data decides which steps it reads")
    (axis,), unit = clip.axes(indices), call.unit(x.rate)
    rate = call.count(indices.shape[axis])
    calls = 2 * max(_TRIED_CALLS, _TRIED_STEPS // unit, clip.time.low // call.unit(call.chunk))
    tried, period = calls * call.unit(call.chunk), math.lcm(clip.period(x.size), clip.period(indices.shape[axis]))

    def read(steps: int) -> tuple[Array, int]:
        """The indices for a clip of that many steps, and the length of what they index."""
        length = int(dims.substitute(x.size, {clip.time: steps}))
        return np.moveaxis(clip.table(indices, steps), axis, -1) % length, length

    pattern = read(tried)[0][..., calls // 2 * call.unit(rate) :][..., : call.unit(rate)] - calls // 2 * unit
    reads, before, after = partial(_repeated, pattern, unit), 0, 0
    for rest in sorted({0, 1, period // 2, period - 1}):  # A clip may end at any place in a chunk.
        table, length = read(tried + rest)
        if (
            pattern.shape[-1] < call.unit(rate)
            or ((regular := reads(np.arange(table.shape[-1]))).clip(0, length - 1) != table).any()
        ):
            raise Refusal(
                _BY_LENGTH if rest else "the steps that it reads follow no pattern that repeats with each chunk"
            )
        before, after = max(-int(regular.min()), before), max(int(regular.max()) - length + 1, after)
    x = padded(call, x, before, after and after + unit, "edge")
    delay = call.least_delay(x, pattern.reshape(-1, pattern.shape[-1]).max(0) + before)
    places = np.moveaxis(reads(np.arange(rate) - delay), -1, axis) + before
    steps = call.steps(x, int(places.min()), int(np.ptp(places)) + 1)
    chunk = ops.take(steps, constant(places - places.min(), INT32), x.axis, wraps=False)
    return [call.result(node.output, chunk, delay)]


def _repeated(pattern: Array, advance: int, steps: Array) -> Array:
    """The pattern along the last axis, for any steps. Each repeat reads `advance` further on."""
    repeats, places = np.divmod(steps, pattern.shape[-1])
    return np.asarray(pattern[..., places] + repeats * advance)


def resizes(call: Call, node: Node, operands: Operands) -> list[Flow]:
    """The op runs on a stretch that starts where a step of the input and one of the result start together."""
    x, shape, stretches, how = operands[0], *(node.attrs[key] for key in ("shape", "stretches", "how"))
    axis = x.axis if isinstance(x, Flow) else series(x).axis
    if not stretches[axis].changes(node.operands[0].shape[axis], shape[axis]):
        return stepwise(call, node, operands)
    x, rate, reach = series(x), call.count(shape[axis]), REACH[how.mode]
    scale, (inputs, outputs) = Fraction(rate, x.rate), _lengths(call, x, node.output)
    given, stretch = stretches[axis].scale, Stretch(float(scale))
    is_even = math.isclose(given, scale, rel_tol=1e-7) if given else (outputs * x.rate == inputs * rate).all()
    if not is_even or how.coordinates not in _LOCAL_COORDINATES:
        raise Refusal(_BY_LENGTH)
    if how.antialias or how.exclude_outside:
        raise Refusal("it resizes time with antialiasing, or with exclude_outside")

    # The middle one of three periods, whose indices are not clamped.
    up, down = scale.numerator, scale.denominator
    if reach:
        places = np.asarray(known(source_positions(3 * down, 3 * up, stretch, how.coordinates))).round(4)
        lows, highs = np.floor(places) + 1 - reach, np.ceil(places) - 1 + reach
    else:
        lows = highs = np.asarray(known(nearest_indices(3 * down, 3 * up, stretch, how)))
    low, high = (partial(_repeated, ends[up : 2 * up].astype(int) - down, down) for ends in (lows, highs))
    before = max(-int(low(np.zeros(1, int))[0]), 0)
    x = padded(call, x, before, max(int((high(outputs - 1) - inputs).max()) + 1, 0), "edge")
    delay = call.least_delay(x, high(np.arange(call.unit(rate))) + before)
    first = min(int(low(np.array([-delay]))[0]) // down, -delay // up)
    periods = max(int(high(np.array([rate - delay - 1]))[0]) // down, (rate - delay - 1) // up) + 1 - first
    steps = call.steps(x, first * down + before, periods * down)
    sizes = with_dim(tuple(map(call.count, shape)), axis, periods * up)
    (resized,) = node.with_operands(steps, shape=sizes, stretches=with_dim(stretches, axis, stretch))
    return [call.result(node.output, ops.narrow(resized, axis, -delay - first * up, rate), delay)]
