import numpy as np
import scipy.special

from mil_lower import graph as g
from mil_lower.graph import ops
from tests.cases import Case
from tests.support import f32, i32, noise

X = noise(3, 5) * 3

CASES = [
    Case("relu", g.relu, [X], np.maximum(X, 0), most_ops=1),
    Case("relu-int", g.relu, [i32(-3, 4)], i32(0, 4)),
    Case("leaky-relu", lambda x: g.leaky_relu(x, 0.2), [X], np.where(X < 0, 0.2 * X, X), most_ops=1),
    Case("sigmoid", g.sigmoid, [f32(-200, -2, 0, 3, 200)], scipy.special.expit, most_ops=1),
    Case("hard-sigmoid", ops.hard_sigmoid, [X], np.clip(0.2 * X + 0.5, 0, 1), most_ops=1),
    Case("silu", g.silu, [X], X * scipy.special.expit(X), most_ops=1),
    Case("gelu", g.gelu, [X], X * scipy.special.ndtr(X), most_ops=1),
    Case("gelu-tanh", lambda x: g.gelu(x, True), [f32(-1, 0, 2)], f32(-0.158808, 0, 1.954598), most_ops=1),
    Case("softmax", lambda x: g.softmax(x, 0), [X], scipy.special.softmax(X, 0), flexible=True, most_ops=1),
    Case("log-softmax-with-a-spike", g.log_softmax, [f32(0, 40, 0, 1)], scipy.special.log_softmax),
]
