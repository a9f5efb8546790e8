import numpy as np

from mil_lower import graph as g
from mil_lower.graph.ops import random
from tests.cases import Case
from tests.support import f32

# Each statistic is rounded to a step that is more than ten of its standard errors.
ZEROS = np.zeros(40000, np.float32)


def moments(x, step):
    return g.rint(g.stack([x.mean(), (x * x).mean()]) / step) * step


CASES = [
    Case("uniform", lambda x: moments(x + random.random_uniform(x.shape, 1), 1 / 6), [ZEROS], f32(1 / 2, 1 / 3)),
    Case("normal", lambda x: moments(x + random.random_normal(x.shape, 1), 0.25), [ZEROS], f32(0, 1), flexible=True),
    Case("certain-flags", random.bernoulli, [f32(0, 1, 1, 0)], np.array([False, True, True, False])),
    Case(
        "certain-classes",
        lambda x: random.categorical(x, 2),
        [f32([0, 200, 0], [200, 0, 0])],
        np.int32([[1, 1], [0, 0]]),
    ),
]
