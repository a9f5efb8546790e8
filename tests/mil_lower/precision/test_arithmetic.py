"""The emulation's fp16 against the simulator's, which reads the saved package and shares no kernel with it."""

import tempfile
from pathlib import Path

import numpy as np
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import mil_lower
from mil_lower import graph as g
from mil_lower.conversion.building import build
from mil_lower.conversion.members import read_members
from mil_lower.conversion.options import Options
from mil_lower.conversion.pipeline import prepare
from mil_lower.graph import ops
from mil_lower.graph.evaluation import Evaluator
from mil_lower.graph.ops.floats import expm1, log1p
from mil_lower.precision.arithmetic import Arithmetic
from mil_lower.precision.hazards import plan_precision
from tests.support import f32, noise

NUMBERS = [0, 1, -1, 2, 0.1, -0.3, 3, 0.9999, 1e-4, 1e-5, 1e-7, 1e-10, 300, 2049, 6e4, 1e5, -1e9, -np.inf]
W = np.diag(f32(1, -2, 0.3, 100))[::-1] + np.eye(4, dtype=np.float32) / 7
X = np.concatenate([noise(2, 4), noise(4, 4) * f32(1e-3, 1e-6, 300, 3e4)[:, None], f32([0] * 4, [0, 1, 1e-8, 7e4])])

UNARY = "negative sqrt exp log tanh sin erf sign floor relu sigmoid silu gelu softplus"
UNARY += " softsign elu leaky_relu hard_sigmoid softmax log_softmax layer_norm rms_norm cumsum"
BINARY = "add subtract multiply divide maximum minimum power prelu floor_divide"
STEPS = {
    **{name: lambda x, y, c, name=name: getattr(ops, name)(x) for name in UNARY.split()},
    **{name: lambda x, y, c, name=name: getattr(ops, name)(x, y) for name in BINARY.split()},
    **{f"{name} by": lambda x, y, c, name=name: getattr(ops, name)(x, c) for name in BINARY.split()},
    **{f"{name} of": lambda x, y, c, name=name: getattr(ops, name)(c, x) for name in ("divide", "power", "subtract")},
    "abs": lambda x, y, c: abs(x),
    "rsqrt": lambda x, y, c: ops.rsqrt(abs(x)),  # MIL's rsqrt and our rint lose the sign of -0.
    "rint": lambda x, y, c: abs(ops.rint(x)),
    "log1p": lambda x, y, c: log1p(x),
    "expm1": lambda x, y, c: expm1(x),
    "clip": lambda x, y, c: ops.clip(x, min(c, 0.5), max(c, 0.5)),
    "slope": lambda x, y, c: ops.leaky_relu(x, c),
    "epsilon": lambda x, y, c: ops.layer_norm(x, epsilon=min(abs(c), 1)),
    "where": lambda x, y, c: ops.where(y > 0, x, c),
    "compare": lambda x, y, c: ops.cast(x > c, "float32"),
    "through fp16": lambda x, y, c: ops.cast(ops.cast(x, "float16"), "float32"),
    "pad": lambda x, y, c: ops.pad(x, [(0, 0), (1, 0)], fill=c)[:, :4],
    "join": lambda x, y, c: ops.concatenate([x[:, :2], y[:, 2:]], 1),
    "sum": lambda x, y, c: ops.broadcast_to(x.sum(1, keepdims=True), x.shape),
    "mean": lambda x, y, c: x - ops.mean(y, 1, keepdims=True),
    "largest": lambda x, y, c: ops.broadcast_to(ops.reduce_max(x, 1, keepdims=True), x.shape),
    "layer": lambda x, y, c: x @ W,
    "masked": lambda x, y, c: ops.softmax(x @ W + f32(0, c, 0, c)),
}
PROGRAMS = st.lists(
    st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 3), st.sampled_from(NUMBERS)), min_size=1, max_size=5
)


def graph_of(programs):
    """Each program is a chain of steps with an output of its own, so that one package tries several."""
    net = g.Graph()
    for number, program in enumerate(programs):
        values = [net.input(f"x{number}", "float32", X.shape)]
        for name, other, constant in program:
            values.append(STEPS[name](values[-1], values[other % len(values)], float(constant)))
        net.output(f"y{number}", values[-1])
    return net


def emulated_and_simulated(net):
    options = Options.of(precision="fp16")
    (member,) = read_members(net, options, None, None)
    prepared = prepare([member], options)
    graph = prepared.graphs["main"]
    arithmetic = Arithmetic(graph, plan_precision(graph), prepared.target)
    with np.errstate(all="ignore"), tempfile.TemporaryDirectory() as folder:
        emulated = Evaluator(dict.fromkeys(graph.inputs.values(), X), arithmetic.rounded).run(graph.results)
        build(prepared, Path(folder))
        return emulated, list(
            mil_lower.load(folder, runtime="simulator").predict(dict.fromkeys(net.inputs, X)).values()
        )


@settings(max_examples=10, phases=[Phase.explicit, Phase.generate])  # Shrinking would write thousands of packages.
@given(st.lists(PROGRAMS, min_size=4, max_size=4))
@example([[("softplus", 0, 0), ("power by", 0, 3)], [("hard_sigmoid", 0, 0), ("power of", 0, 300)]])
@example([[("softmax", 0, 0), ("pad", 0, -1e9)], [("floor_divide by", 0, 0.1)]])
def test_the_emulation_computes_what_the_package_does(programs):
    for program, emulated, simulated in zip(programs, *emulated_and_simulated(graph_of(programs)), strict=True):
        np.testing.assert_allclose(emulated, simulated, rtol=2**-9, atol=2**-23, err_msg=str(program))
