"""Random stacks of layers over [1, channels, time], and streaming a graph in the evaluator."""

import math
from functools import partial

import numpy as np
from hypothesis import strategies as st

import mil_lower.graph as g
from mil_lower.graph import dims, ops
from mil_lower.graph.evaluation import Evaluator
from mil_lower.graph.ops import recurrent, resizing
from mil_lower.graph.streaming.driver import stream
from mil_lower.workflow.streams import Streamer

CHANNELS = 2
TIME = g.dim("t", 1024, 4096)


def weight(*shape):
    return g.constant(np.random.default_rng(shape).normal(size=shape) / math.sqrt(math.prod(shape[1:])))


def graph_of(function, channels=CHANNELS):
    graph = g.Graph()
    graph.output("y", function(graph.input("x", "float32", (1, channels, TIME))))
    return graph


def noise(steps, channels=CHANNELS):
    return np.random.default_rng(steps).normal(size=(1, channels, steps)).astype("float32")


def whole(graph, x, **others):
    """Also for a clip that is shorter than the graph declares."""
    return Evaluator({graph.inputs[name]: array for name, array in {"x": x, **others}.items()}).run(graph.results)[0]


def streamed(graph, chunk, x, piece=7, **others):
    """The joined output for pieces of that size."""
    chunked, schedule = stream(graph, "t", chunk)
    assert all(dims.is_static(*value.shape) for node in chunked.nodes for value in node.outputs)
    streamer = Streamer(schedule, partial(chunked.evaluate, state={}))
    found = [y for at in range(0, x.shape[-1], piece) for y in streamer.push({"x": x[..., at : at + piece], **others})]
    return np.concatenate([one["y"] for one in (*found, *streamer.flush())], schedule.outputs["y"].axis)


def conv(x, kernel, stride=1, dilation=1, pads=(0, 0)):
    w = weight(CHANNELS, CHANNELS, kernel)
    return g.tanh(g.conv(x, w, weight(CHANNELS), strides=[stride], dilations=[dilation], pads=[pads]))


def conv_transpose(x, kernel, stride=1, dilation=1, pads=(0, 0)):
    w = weight(CHANNELS, CHANNELS, kernel)
    return ops.conv_transpose_cut(x, w, weight(CHANNELS), cuts=[pads], strides=[stride], dilations=[dilation])


def pool(x, op, kernel, stride, pads):
    return op(x, (kernel,), strides=(stride,), pads=(tuple(min(n, kernel - 1) for n in pads),), dilations=(1,))


def pad(x, pads, mode, fill=0):
    return ops.pad_axis(x, 2, *pads, mode, fill)


def crop(x, pads, stride=1):
    return x[..., pads[0] : x.shape[-1] - pads[1] : stride]


def resize(x, scale, mode, coordinates):
    shape = (1, CHANNELS, dims.floor_div(x.shape[2] * int(scale * 2), 2))
    stretches = (resizing.Stretch(), resizing.Stretch(), resizing.Stretch(scale))
    return resizing.resize(x, shape, stretches, resizing.Sampling(mode, coordinates))


def recur(x, op, starts_from_zeros):
    gates, count = {recurrent.rnn: (1, 1), recurrent.gru: (3, 1), recurrent.lstm: (4, 2)}[op]
    rows, states = gates * CHANNELS, [weight(1, CHANNELS) * (not starts_from_zeros)] * count
    y = op(x.transpose(2, 0, 1), *states, weight(rows, CHANNELS), weight(rows, CHANNELS) / 2, weight(rows))[0]
    return y.transpose(1, 2, 0)


def looped(x):
    """A layer that has no op of its own."""
    step = partial(recurrent.rnn_step, recurrence=weight(CHANNELS, CHANNELS) / 2, activations=[g.relu])
    return recurrent.recur(step, x.transpose(2, 0, 1), [weight(1, CHANNELS)])[0].transpose(1, 2, 0)


def running_mean(x):
    return g.cumsum(x, 2) / g.cast(g.arange(x.shape[2]) + 1, "float32")


def attention(x, pads, is_biased, block):
    places = g.arange(x.shape[2]) // block
    back = places[:, None] - places
    seen = (back <= pads[0]) & (back >= -pads[1])
    mask = g.where(seen, g.cast(back, "float32") * -0.3, -np.inf) if is_biased else seen
    return g.attention(x.mT, g.tanh(x.mT), x.mT * 2, mask).mT


def spectral(x, hop, spans, pad_mode, keeps_length):
    settings = {"n_fft": hop * spans, "hop": hop, "window": "hann"}
    z = g.stft(x, **settings, pad_mode=pad_mode)
    return g.istft(z * g.sigmoid(z.real), **settings, length=x.shape[2] if keeps_length else None)


def fold(x, count):
    """Steps side by side, and back again."""
    x = x[..., : dims.floor_div(x.shape[2], count) * count]
    return (x.reshape(1, CHANNELS, -1, count) @ weight(count, count)).reshape(1, CHANNELS, -1)


def merged(x):
    """A layer that has time in its batch."""
    return g.softmax(x.reshape(-1, 1) * weight(3))[:, 0].reshape(x.shape)


def gathered(x, stride, offsets):
    places = g.arange(dims.floor_div(x.shape[2], stride))[:, None] * stride + np.array(offsets, "int32")
    return g.take(x, g.minimum(g.maximum(places, 0), x.shape[2] - 1), 2).sum(3)


def patched(x, pads, in_place):
    """The steps at each end are kept as they are, as in pre-emphasis."""
    middle = conv(x, sum(pads) + 1)
    if in_place:
        return ops.update_slice(x, middle, (0, 0, pads[0]))
    return g.concatenate([x[..., : pads[0]], middle, x[..., x.shape[2] - pads[1] :]], 2)


def residual(x, layer):
    y = layer(x)
    if dims.most(y.shape[2]) not in range(dims.most(x.shape[2]) - 64, dims.most(x.shape[2]) + 64):
        return y
    length = dims.minimum(x.shape[2], y.shape[2])
    return x[..., :length] + y[..., :length]


def _layer(function, **settings):
    return st.fixed_dictionaries(settings).map(lambda chosen: partial(function, **chosen))


_PADS = st.tuples(st.integers(0, 6), st.integers(0, 6))
_WINDOW = {"kernel": st.integers(1, 5), "stride": st.sampled_from([1, 1, 2, 3]), "pads": _PADS}
_PLAIN = st.one_of(
    _layer(conv, **_WINDOW, dilation=st.integers(1, 3)),
    _layer(
        conv_transpose,
        **_WINDOW | {"pads": st.tuples(st.integers(0, 4), st.integers(-2, 4))},
        dilation=st.integers(1, 2),
    ),
    _layer(pool, **_WINDOW, op=st.sampled_from([ops.max_pool, ops.average_pool, ops.average_pool_inside])),
    _layer(pad, pads=_PADS, mode=st.sampled_from(["constant", "reflect", "edge"]), fill=st.sampled_from([0, 0.5])),
    _layer(crop, pads=_PADS, stride=st.integers(1, 2)),
    _layer(
        resize,
        scale=st.sampled_from([0.5, 1.5, 2.0, 3.0]),
        mode=st.sampled_from(["nearest", "linear", "cubic"]),
        coordinates=st.sampled_from(["half_pixel", "asymmetric"]),
    ),
    _layer(recur, op=st.sampled_from([recurrent.rnn, recurrent.gru, recurrent.lstm]), starts_from_zeros=st.booleans()),
    _layer(attention, pads=_PADS, is_biased=st.booleans(), block=st.sampled_from([1, 1, 2])),
    _layer(
        spectral,
        hop=st.integers(2, 3),
        spans=st.sampled_from([2, 4]),
        pad_mode=st.sampled_from(["constant", "reflect"]),
        keeps_length=st.booleans(),
    ),
    _layer(fold, count=st.integers(2, 3)),
    _layer(gathered, stride=st.integers(1, 2), offsets=st.lists(st.integers(-3, 3), min_size=1, max_size=2)),
    _layer(patched, pads=_PADS, in_place=st.booleans()),
    st.sampled_from([looped, running_mean, merged]),
)
STACKS = st.lists(_PLAIN | _layer(residual, layer=_PLAIN), min_size=1, max_size=4)
