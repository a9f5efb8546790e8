import numpy as np

from mil_lower import graph as g
from mil_lower.graph import ops
from tests.cases import Case
from tests.support import f32, noise

X, SCALE, BIAS = noise(3, 4, 8) + 2, noise(8), noise(8, seed=1)
NORMAL = (X - X.mean(-1, keepdims=True)) / np.sqrt(X.var(-1, keepdims=True) + 1e-5)

CASES = [
    Case("layer-norm", lambda x: g.layer_norm(x, SCALE, BIAS), [X], NORMAL * SCALE + BIAS, flexible=True, most_ops=1),
    Case("layer-norm-run-time-scale", g.layer_norm, [X, SCALE, BIAS], NORMAL * SCALE + BIAS),
    Case("layer-norm-of-a-constant-row", lambda x: g.layer_norm(x, epsilon=1e-12), [X * 0], X * 0),
    Case("rms-norm", lambda x: g.rms_norm(x, 1), [X], X / np.sqrt((X * X).mean((1, 2), keepdims=True) + 1e-5)),
    Case(
        "instance-norm",
        lambda x: ops.instance_norm(x, SCALE[:4], BIAS[:4]),
        [X],
        NORMAL * SCALE[:4, None] + BIAS[:4, None],
        flexible=True,
        most_ops=1,
    ),
    Case("lp-normalize", ops.lp_normalize, [f32([300, -400], [0, 0])], f32([0.6, -0.8], [0, 0])),
    Case("standardize", lambda x: ops.standardize(x, [1], 1e-9), [f32([300, 900], [5, 5])], f32([-1, 1], [0, 0])),
    Case("response-norm", lambda x: ops.local_response_norm(x, 2, 2, 0.5, 0), [f32([3, 4])], f32([0.6, 1])),
]
