import numpy as np

from mil_lower import graph as g
from tests.cases import Case
from tests.support import noise

X = noise(3, 2)


def branch(x, flag):
    return g.cond(flag, lambda: (x * 2, x), lambda: (x - 1, -x))


def loop(x, count):
    return g.while_loop(lambda i, y: i < count, lambda i, y: (i + 1, y + x), [np.int64(0), x])


CASES = [
    Case("cond-true", branch, [X, np.array(True)], (X * 2, X), flexible=True),
    Case("cond-false", branch, [X, np.array([False])], (X - 1, -X)),
    Case("while", loop, [X, np.int64(3)], (np.int64(3), X * 4), flexible=True),
    Case("while-never", loop, [X, np.int64(0)], (np.int64(0), X)),
]
