import numpy as np
import scipy.special

from mil_lower import graph as g
from mil_lower.graph import ops
from tests.cases import Case
from tests.support import Terms, f32, i32, noise

X = noise(3, 5) * 3
IMAGE, SLOPES = noise(2, 3, 4, 4), noise(3, 1, 1)
GATE = Terms("the formula's x/2 + x/2·erf(x/√2) cancels for negative x", size=np.abs(X) / 2)
HALVES = Terms("in fp16, x/2 + x/2·tanh(x/2) cancels for negative x", size=np.abs(X) / 2)

CASES = [
    Case("relu", g.relu, [X], np.maximum(X, 0), most_ops=1),
    Case("relu-int", g.relu, [i32(-3, 4)], i32(0, 4)),
    Case("leaky-relu", lambda x: g.leaky_relu(x, 0.2), [X], np.where(X < 0, 0.2 * X, X), most_ops=1),
    Case(
        "prelu-by-channel", lambda x: ops.prelu(x, SLOPES), [IMAGE], np.where(IMAGE < 0, SLOPES, 1) * IMAGE, most_ops=1
    ),
    Case("prelu-of-one-slope", lambda x: ops.prelu(x, 0.3), [X], np.where(X < 0, 0.3 * X, X), most_ops=1),
    Case("prelu-at-run-time", ops.prelu, [X, X[0]], np.where(X < 0, X[0] * X, X)),
    Case("elu", lambda x: ops.elu(x, 2.0), [X], np.where(X < 0, 2 * np.expm1(X), X), most_ops=1),
    Case("softplus", ops.softplus, [f32(-9, 0, 9, 11, 60, 200)], lambda x: np.logaddexp(x, 0), most_ops=1),
    Case("softplus-of-negatives", ops.softplus, [f32(-6, -7)], lambda x: np.logaddexp(x, 0)),
    Case("mish", ops.mish, [X], X * np.tanh(np.logaddexp(X, 0))),
    Case("softsign", ops.softsign, [X], X / (1 + np.abs(X)), most_ops=1),
    Case("hard-swish", ops.hard_swish, [X], X * np.clip(X + 3, 0, 6) / 6, most_ops=2),
    Case("sigmoid", g.sigmoid, [f32(-200, -2, 0, 3, 200)], scipy.special.expit, most_ops=1),
    Case("hard-sigmoid", ops.hard_sigmoid, [X], np.clip(0.2 * X + 0.5, 0, 1), most_ops=1),
    Case("silu", g.silu, [X], X * scipy.special.expit(X), most_ops=1, terms=HALVES),
    Case("gelu", g.gelu, [X], X * scipy.special.ndtr(X), most_ops=1, terms=GATE),
    Case("gelu-tanh", lambda x: g.gelu(x, True), [f32(-1, 0, 2)], f32(-0.158808, 0, 1.954598), most_ops=1),
    Case("softmax", lambda x: g.softmax(x, 0), [X], scipy.special.softmax(X, 0), flexible=True, most_ops=1),
    Case("log-softmax-with-a-spike", g.log_softmax, [f32(0, 40, 0, 1)], scipy.special.log_softmax),
]
