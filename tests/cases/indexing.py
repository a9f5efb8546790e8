import numpy as np

from mil_lower import graph as g
from tests.cases import Case
from tests.support import f32, i32, noise

X, ROWS = noise(4, 5), i32([0, -1], [-4, 2], [1, 1])
PAIRS, ALONG = i32([0, 1], [-1, -2]), i32([-1, 0], [2, -5], [1, 3], [0, 4])


def written(x, where, values, combine=None):
    x = x.copy()
    x[where] = values if combine is None else combine(x[where], values)
    return x


def at(x, position):
    return g.update_slice(x, -x[:2, :3], (g.as_dim(position, 0, 2), 1))


CASES = [
    Case("take", g.take, [X, ROWS], X[ROWS], flexible=True),
    Case("take-constant-indices", lambda x: x[:, [4, -5, -1]], [X], X[:, [4, 0, 4]], flexible=True, most_ops=1),
    Case("take-one", g.take, [X, np.int64(-2)], X[2]),
    Case("take-bools", g.take, [X > 0, ROWS], (X > 0)[ROWS]),
    Case("take-large-integers", g.take, [i32(90000, -50000, 128255), i32(2, 0)], i32(128255, 90000)),
    Case("take-along-axis", lambda x, i: g.take_along_axis(x, i, 1), [X, ALONG], np.take_along_axis(X, ALONG, 1)),
    Case("gather-nd", g.gather_nd, [X, PAIRS], X[[0, 3], [1, 3]], flexible=True),
    Case("gather-nd-one", g.gather_nd, [X, i32(2, 1)], X[2, 1]),
    Case("scatter-nd", g.scatter_nd, [X, PAIRS, f32(7, 8)], written(X, ([0, 3], [1, 3]), [7, 8])),
    Case("scatter-nd-one", g.scatter_nd, [X, i32(-1), X[0]], written(X, 3, X[0])),
    Case(
        "scatter-nd-adds-repeats",
        lambda x, i: g.scatter_nd(x, i, [1, 2, 4], "add"),
        [f32(1, 1), i32([0], [1], [0])],
        f32(6, 3),
    ),
    Case(
        "scatter-along-axis",
        lambda x, i, u: g.scatter_along_axis(x, i, u, 1, "max"),
        [X, ALONG, noise(4, 2)],
        written(X, (np.arange(4)[:, None], ALONG), noise(4, 2), np.maximum),
    ),
    Case("update-slice", lambda x: g.update_slice(x, -x[:2, :3], (2, 1)), [X], written(X, np.s_[2:, 1:4], -X[:2, :3])),
    Case("update-slice-at-run-time", at, [X, np.int32(1)], written(X, np.s_[1:3, 1:4], -X[:2, :3])),
    Case("slice-at-run-time", lambda x, n: x[:, : g.as_dim(n, 1, 5)] * 2, [X, np.int32(3)], X[:, :3] * 2),
]
