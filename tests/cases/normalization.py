import numpy as np

from mil_lower import graph as g
from tests.cases import Case
from tests.support import noise

X, SCALE, BIAS = noise(3, 4, 8) + 2, noise(8), noise(8, seed=1)
NORMAL = (X - X.mean(-1, keepdims=True)) / np.sqrt(X.var(-1, keepdims=True) + 1e-5)

CASES = [
    Case("layer-norm", lambda x: g.layer_norm(x, SCALE, BIAS), [X], NORMAL * SCALE + BIAS, flexible=True, most_ops=1),
    Case("layer-norm-run-time-scale", g.layer_norm, [X, SCALE, BIAS], NORMAL * SCALE + BIAS),
    Case("layer-norm-of-a-constant-row", lambda x: g.layer_norm(x, epsilon=1e-12), [X * 0], X * 0),
    Case("rms-norm", lambda x: g.rms_norm(x, 1), [X], X / np.sqrt((X * X).mean((1, 2), keepdims=True) + 1e-5)),
]
