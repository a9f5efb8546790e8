"""What the pass promises beyond equal results: the least delay, no repeated work, lasting totals and clear refusals."""

import numpy as np
import pytest

import mil_lower.graph as g
from mil_lower.graph import ops
from mil_lower.graph.errors import Error
from mil_lower.graph.op import OPS
from mil_lower.graph.ops import recurrent
from mil_lower.graph.streaming.driver import stream
from mil_lower.graph.traits import multiply_accumulates
from tests.graph.streaming import stacks
from tests.graph.streaming.stacks import TIME, conv, conv_transpose, graph_of, noise, pad, streamed, weight, whole


def centred_stft(x, window, pad_mode):
    return g.stft(x, 16, 8, window=window, pad_mode=pad_mode).real


@pytest.mark.parametrize(
    ("function", "chunk", "delay", "is_told_of_the_end"),
    [
        (lambda x: conv(x, 3, dilation=9, pads=(18, 0)), 4, 0, False),
        (lambda x: x + conv(conv(x, 5, pads=(2, 2)), 3, dilation=3, pads=(3, 3)), 4, 5, True),
        # All the padding comes first, so the layers' first steps are computed before the first call.
        (lambda x: conv(conv(pad(x, (20, 0), "constant"), 3), 3, dilation=9), 1, 0, False),
        # Padded on both sides, and then cut.
        (lambda x: conv(x, 3, pads=(2, 2))[..., :-2], 4, 0, False),
        (lambda x: conv_transpose(x, 8, 4, pads=(2, 2)), 1, 2, True),
        # The layer starts in the middle of a chunk.
        (lambda x: stacks.recur(conv(x, 4), recurrent.lstm, False), 8, 3, False),
        # The first frame reaches sample 7, or by its mirror image sample 8, unless the window is 0 there.
        (lambda x: centred_stft(x, "hamming", "constant"), 8, 0, True),
        (lambda x: centred_stft(x, "hamming", "reflect"), 8, 1, True),
        (lambda x: centred_stft(x, "hamming", "reflect"), 16, 0, True),
        (lambda x: centred_stft(x, "hann", "reflect"), 8, 0, True),
        # Only three steps later is it known that a step is not among the last three.
        (lambda x: x[..., :-3], 4, 3, False),
        # Pre-emphasis, in its two usual spellings, and a clip that is framed by its own ends.
        (lambda x: g.concatenate([x[..., :1], x[..., 1:] - x[..., :-1]], 2), 4, 0, False),
        (lambda x: ops.update_slice(x, x[..., 1:] - x[..., :-1], (0, 0, 1)), 4, 0, False),
        (lambda x: g.concatenate([x[:, ::-1, 1:3], x, x[..., -2:]], 2), 4, 1, True),
    ],
)
def test_the_delay_is_the_least(function, chunk, delay, is_told_of_the_end):
    graph, x = graph_of(function), noise(61)
    _, schedule = stream(graph, "t", chunk)
    assert (schedule.outputs["y"].delay, schedule.padding is not None) == (delay, is_told_of_the_end)
    np.testing.assert_allclose(streamed(graph, chunk, x), whole(graph, x), atol=1e-5)


def test_a_call_computes_only_its_own_steps():
    graph = graph_of(lambda x: conv_transpose(conv(x, 5, 2, dilation=30, pads=(60, 60)), 12, 2))
    products = sum(map(multiply_accumulates, stream(graph, "t", 6)[0].nodes))
    assert products == 3 * (2 * 2 * 5) + 3 * (2 * 2 * 12)


def test_steps_before_the_first_call_may_depend_on_another_input():
    graph = g.Graph()
    x, voice = graph.input("x", "float32", (1, 2, TIME)), graph.input("voice", "float32", (1, 2, 1))
    graph.output("y", conv(pad(x, (4, 0), "constant") + voice, 5))
    assert stream(graph, "t", 3)[1].outputs["y"].delay == 0
    np.testing.assert_allclose(
        streamed(graph, 3, noise(20), voice=noise(1)), whole(graph, noise(20), voice=noise(1)), atol=1e-5
    )


def halved_and_restored(x):
    """The indices are regular for an even length alone."""
    half = conv(x, 2, 2)
    return g.take(half, g.arange(x.shape[2]) * half.shape[2] // x.shape[2], 2)


def in_blocks(x):
    blocks = g.arange(x.shape[2]) // 4
    back = blocks[:, None] - blocks
    return g.softmax(g.where((back >= 0) & (back <= 2), x.mT @ x, -1e9)) @ x.mT


def test_attention_in_blocks_waits_for_no_more_than_its_block():
    graph = graph_of(in_blocks)
    assert stream(graph, "t", 8)[1].outputs["y"].delay == 0
    np.testing.assert_allclose(streamed(graph, 8, noise(45)), whole(graph, noise(45)), atol=1e-5)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x - x.mean(2, keepdims=True), "reduce_mean cannot be streamed, since it needs the whole clip"),
        (lambda x: g.flip(g.cumsum(g.flip(x, 2), 2), 2), "runs backwards in time"),
        (lambda x: ops.instance_norm(x, weight(2), weight(2)), "instance_norm .* whole clip"),
        (lambda x: g.attention(x.mT, x.mT, x.mT, causal=True), "attend .* all of its past"),
        (in_blocks, "repeat every 4 steps. Use a chunk of 4 or 8"),
        (lambda x: in_blocks(x)[:, ::3], "Use a chunk of 12 or 24"),
        (lambda x: x.mT @ x, "every step to every other"),
        (lambda x: x / g.cast(x.shape[2], "float32"), "needs the clip's length"),
        (lambda x: x + weight(2, 5000)[:, : x.shape[2]], "outlast the table"),
        (lambda x: x + g.take(weight(5000), g.arange(x.shape[2])), "outlast the table"),
        (lambda x: x[..., -1], "fixed number"),
        (halved_and_restored, "to a size and not by a factor"),
        (lambda x: pad(x, (1, 0), "wrap"), "with its end"),
        (lambda x: g.concatenate([x, x], 2), "one clip after another"),
        (lambda x: x.reshape(-1), "output 'y' .* several clips"),
        (lambda x: conv(conv(x, 2, 2), 2, 2), "up to conv: use a multiple of 4, such as --stream t=4 or --stream t=8"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(Error, match=message):
        stream(graph_of(function), "t", 6)


def test_every_primitive_says_how_it_streams():
    """One that does not is refused if it touches time, which is right for a size and for a branch."""
    silent = [op for op in OPS.values() if not (op.body or op.elementwise or op.traits.streams)]
    assert [op.name for op in silent if op.build.__module__.startswith("mil_lower.graph")] == ["sizes", "cond"]
