"""Ops on tensors of rank above 5, against NumPy. The simulator refuses a package that holds such a tensor."""

import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

from mil_lower import graph as g
from tests.support import assert_close, converted, noise

INNER = (2, 3, 2, 2, 3, 2)
SECOND = np.arange(2).reshape(2, 1, 1, 1, 1, 1)
TUPLES = np.array([[0, 1, -1, 0, 1, 2], [-1, 0, 0, 1, 0, -3]], np.int32)


def check(ours, theirs, flexible):
    """The first axis of a tensor of rank 7 is 1 to 3 long."""
    net = g.Graph()
    flat = net.input("x", "float32", (g.dim("n", 1, 3) if flexible else 3, 144))
    net.output("y", ours(flat.reshape(flat.shape[0], *INNER)).reshape(-1))
    arrays = [noise(n, 144) for n in ((1, 3) if flexible else (3,))]
    _, *results = converted(net, *[{"x": x} for x in arrays])
    for x, got in zip(arrays, results, strict=True):
        assert_close(got["y"], theirs(x.reshape(-1, *INNER)).reshape(-1))


def alternate(x, first):
    return x[tuple(slice(1) if axis % 2 == first else slice(None) for axis in range(7))]


ALIKE = {
    "broadcasting": lambda xp, x: alternate(x, 0) - alternate(x, 1),
    "where": lambda xp, x: xp.where(alternate(x, 0) > 0, x, alternate(x, 1)),
    "broadcast-to": lambda xp, x: xp.broadcast_to(alternate(x, 0), x.shape),
    "tile": lambda xp, x: xp.tile(x, (2, 1, 2, 1, 1, 2, 1)),
    "slices": lambda xp, x: x[::-1, 1:, ::2, :, :1, 1:, ::-1],
    "pad": lambda xp, x: xp.pad(x, [(1, 0), (0, 0), (0, 2), *[(1, 1)] * 4]),
    "reflect": lambda xp, x: xp.pad(x, [(0, 0), (1, 1), (2, 0), *[(0, 1)] * 4], "reflect"),
    "concatenate": lambda xp, x: xp.concatenate([x, -x[:, :, :2]], 2),
    "sum": lambda xp, x: x.sum((0, 2, 4, 6)),
    "mean": lambda xp, x: x.mean((1, 2, 5), keepdims=True),
    "argmax": lambda xp, x: xp.argmax(x, 2),
    "cumsum": lambda xp, x: xp.cumsum(x, 5),
    "take": lambda xp, x: xp.take(x, np.array([[2, -3], [1, 1]]), 2),
    "take-along-axis": lambda xp, x: xp.take_along_axis(x, (x > 0).astype("int32") - 1, 3),
    "matmul": lambda xp, x: x[:, :1, :, :1] @ x[:1, :, :1, :, :1].mT,
}
UNLIKE = {
    "softmax": (lambda x: g.softmax(x, 2), lambda x: scipy.special.softmax(x, 2)),
    "top-k": (lambda x: g.top_k(x, 2, 2, False)[0], lambda x: np.sort(x, 2)[:, :, :2]),
    "gather-nd": (lambda x: g.gather_nd(x, TUPLES), lambda x: x[tuple(TUPLES.T)]),
    "scatter-nd": (lambda x: g.scatter_nd(x, TUPLES, np.full((2, 2), 9), "max"), lambda x: nines(x.copy())),
    "scatter-along-axis": (
        lambda x: g.scatter_along_axis(x, g.zeros(x.shape, "int32"), x, 1, "add"),
        lambda x: np.concatenate([x[:, :1] + x.sum(1, keepdims=True), x[:, 1:]], 1),
    ),
    "sizes": (lambda x: x * (g.arange(2) * x.shape[0]).reshape(2, 1, 1, 1, 1, 1), lambda x: x * len(x) * SECOND),
    "loop": (lambda x: g.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y + x), [0, x])[1], lambda x: 3 * x),
}


def nines(x):
    x[tuple(TUPLES.T)] = 9
    return x


@pytest.mark.parametrize("flexible", [False, True])
@pytest.mark.parametrize("name", [*ALIKE, *UNLIKE])
def test_every_kind_of_op(name, flexible):
    check(*UNLIKE.get(name, (lambda x: ALIKE[name](g, x), lambda x: ALIKE[name](np, x))), flexible)


@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.permutations(range(7)), st.booleans())
def test_any_transpose(order, flexible):
    check(lambda x: x.transpose(order), lambda x: x.transpose(order), flexible)
