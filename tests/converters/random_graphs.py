"""A Hypothesis strategy for valid ONNX graphs of several ops, with fixed or flexible dims.

Every tensor holds small whole numbers or halves, so float results are exact and comparisons never sit on a rounding.
"""

from dataclasses import dataclass

import numpy as np
import onnx
from hypothesis import assume
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from tests.support import onnx_runtime

LOW, HIGH = 1, 5  # The range of the flexible dim.
FLOAT, INT, BOOL = np.dtype("float32"), np.dtype("int64"), np.dtype("bool")


@dataclass
class Tensor:
    name: str
    samples: list  # What ONNX Runtime gives for each set of feeds.

    @property
    def dtype(self):
        return self.samples[0].dtype

    @property
    def rank(self):
        return self.samples[0].ndim

    def sizes(self, axis):
        return [sample.shape[axis] for sample in self.samples]


class Builder:
    """Adds nodes one at a time, and keeps those that ONNX Runtime can run on every set of feeds."""

    def __init__(self, draw):
        self.draw, self.nodes, self.constants, self.pool = draw, [], [], []
        self.count = 0
        self.flexible = draw(st.booleans())
        self.rng = np.random.default_rng(draw(st.integers(0, 99)))
        shape = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
        if self.flexible:
            shape[self.number(0, len(shape) - 1)] = "t"
        self.inputs = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape) for name in "ab"]
        shapes = [[t if size == "t" else size for size in shape] for t in (LOW, 2, HIGH)]
        self.feeds = [{name: self.rng.integers(-3, 4, s).astype(FLOAT) for name in "ab"} for s in shapes]
        self.pool += [Tensor(name, [feeds[name] for feeds in self.feeds]) for name in "ab"]

    def number(self, low, high):
        return self.draw(st.integers(low, high))

    def choice(self, *options):
        return options[self.number(0, len(options) - 1)]

    def axis(self, x, spare=0):
        return self.number(-x.rank - spare, x.rank + spare - 1)

    def axes(self, x):
        return self.draw(st.lists(st.integers(0, x.rank - 1), min_size=1, max_size=3, unique=True))

    def like(self, x):
        """Some tensor of the same shape and dtype."""
        shapes = [sample.shape for sample in x.samples]
        return self.choice(*[y for y in self.pool if y.dtype == x.dtype and [s.shape for s in y.samples] == shapes])

    def data(self, shape, dtype):
        return self.rng.integers(-3, 4, shape).astype(dtype)

    def op(self, op_type, *inputs, outputs=1, **attrs):
        names = []
        for given in inputs:
            if not isinstance(given, Tensor | str):
                self.constants.append(numpy_helper.from_array(np.asarray(given), f"c{len(self.constants)}"))
                given = self.constants[-1].name
            names.append(getattr(given, "name", given))
        results = [f"v{self.count}_{i}" for i in range(outputs)]
        self.count += 1
        self.nodes.append(helper.make_node(op_type, names, results, **attrs))
        return results[0] if outputs == 1 else results

    def model(self, outputs):
        declared = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self.nodes, "random", self.inputs, declared, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)

    def grow(self):
        x = self.choice(*self.pool[:-4:-1], self.choice(*self.pool))
        counts, step = (len(self.nodes), len(self.constants)), self.choice(*STEPS)
        if x.rank == 0 or (x.dtype == BOOL and step not in ON_BOOLS):
            name = self.op("Unsqueeze", x, [0]) if x.rank == 0 else self.op("Cast", x, to=self.choice(1, 7))
        else:
            name = step(self, x)
        try:
            samples = [onnx_runtime(self.model([name]), feeds)[name] for feeds in self.feeds]
        except Exception:  # ONNX Runtime's errors share no narrower class.
            samples = []
        usable = samples and all(s.size <= 3000 and s.ndim <= 7 and (np.abs(s * 1.0) < 500).all() for s in samples)
        if usable and len({s.ndim for s in samples}) == 1:
            self.pool.append(Tensor(name, samples))
        else:
            del self.nodes[counts[0] :], self.constants[counts[1] :]


def unary(b, x):
    return b.op(b.choice("Neg", "Abs", "Sign", *["Relu", "Floor", "Round"] * (x.dtype == FLOAT)), x)


def binary(b, x):
    other = b.choice(b.like(x), b.choice(*[y for y in b.pool if y.dtype == x.dtype]))
    if min(x.sizes(-1)) == max(x.sizes(-1)) and b.choice(False, True):
        other = b.data(x.sizes(-1)[:1], x.dtype)
    return b.op(b.choice("Add", "Sub", "Mul", "Max", "Min", "Less", "Equal"), x, other)


def divide(b, x):
    divisor = np.array(b.choice(2, -2), x.dtype)
    return b.choice(b.op("Div", x, divisor), b.op("Mod", x, divisor, fmod=int(x.dtype == FLOAT)))


def where(b, x):
    return b.op("Where", b.op("Cast", b.like(x), to=9), x, b.choice(b.like(x), np.array(2, x.dtype)))


def cast(b, x):
    return b.op("Cast", x, to=b.choice(1, 7, 9))


def transpose(b, x):
    return b.op("Transpose", x, perm=b.draw(st.permutations(range(x.rank))))


def reshape(b, x):
    axis = b.number(0, x.rank - 1)
    by_shape = b.op("Concat", b.op("Shape", x, start=axis + 1), [-1], axis=0)
    return b.op("Reshape", x, b.choice([0] * axis + [-1], [0] * axis + [2, -1], by_shape))


def unsqueeze(b, x):
    return b.op("Unsqueeze", x, [b.axis(x, 1)])


def outer(b, x):
    wider = b.op("Unsqueeze", x, [b.axis(x, 1)])
    return b.op("Add", wider, b.op("Unsqueeze", b.like(x), [b.axis(x, 1)]))


def expand(b, x):
    return b.op("Expand", x, b.choice([2] + [1] * x.rank, b.op("Shape", b.choice(*b.pool))))


def tile(b, x):
    return b.op("Tile", x, [b.number(1, 2) for _ in range(x.rank)])


def slice_(b, x):
    axis = b.axis(x)
    half = b.op("Div", b.op("Gather", b.op("Shape", x), [axis]), [2])
    start, end = (b.choice([b.number(-4, 4)], half, [far]) for far in (0, b.choice(2**63 - 1, -(2**63))))
    return b.op("Slice", x, start, end, [axis], [b.choice(1, 1, 2, -1, -2)])


def concat(b, x):
    axis = b.axis(x)
    rest = [i for i in range(x.rank) if i != axis % x.rank]
    alike = [y for y in b.pool if y.dtype == x.dtype and y.rank == x.rank]
    other = b.choice(*[y for y in alike if all(y.sizes(i) == x.sizes(i) for i in rest)])
    return b.op("Concat", *b.choice([x, other], [other, x], [x, other, x]), axis=axis)


def split(b, x):
    return b.choice(*b.op("Split", x, outputs=2, num_outputs=2, axis=b.axis(x)))


def pad(b, x):
    mode = b.choice("constant", "constant", "edge") if min(sample.size for sample in x.samples) else "constant"
    return b.op("Pad", x, [b.number(0, 2), b.number(0, 2)], "", [b.axis(x)], mode=mode)


def reduce(b, x):
    # ONNX Runtime ignores negative axes of an empty tensor.
    return b.op(b.choice("ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1"), x, b.axes(x), keepdims=b.number(0, 1))


def arg(b, x):
    if not all(sample.size for sample in x.samples):
        return unary(b, x)
    flags = {"keepdims": b.number(0, 1), "select_last_index": b.number(0, 1)}
    return b.op(b.choice("ArgMax", "ArgMin"), x, axis=b.axis(x), **flags)


def cumsum(b, x):
    return b.op("CumSum", x, b.axis(x), exclusive=b.number(0, 1), reverse=b.number(0, 1))


def top_k(b, x):
    return b.op("TopK", x, [b.number(1, 2)], outputs=2, axis=b.axis(x), largest=b.number(0, 1))[0]


def gather(b, x):
    axis = b.axis(x)
    every_other = b.op("Range", 0, b.op("Gather", b.op("Shape", x), axis), 2)
    most = max(min(x.sizes(axis)), 1)
    return b.op(
        "Gather", x, b.choice(b.number(-most, most - 1), b.rng.integers(-most, most, (2, 2)), every_other), axis=axis
    )


def gather_and_scatter(b, x):
    axis = b.axis(x)
    indices = b.op("Mod", b.op("Cast", b.like(x), to=7), b.op("Max", b.op("Gather", b.op("Shape", x), axis), 1))
    if b.choice(False, True):
        return b.op("GatherElements", x, indices, axis=axis)
    return b.op("ScatterElements", x, indices, b.like(x), axis=axis, reduction=b.choice("add", "max"))


def matmul(b, x):
    if x.rank < 2 or not all(sample.size for sample in x.samples):
        return unary(b, x)
    if min(x.sizes(-1)) == max(x.sizes(-1)) and b.choice(False, True):
        return b.op("MatMul", x, b.data((x.sizes(-1)[0], 2), x.dtype))
    return b.op("MatMul", x, b.op("Transpose", b.like(x), perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))


def trilu(b, x):
    return b.op("Trilu", x, b.number(-1, 1), upper=b.number(0, 1))


def compress(b, x):
    axis = b.number(0, x.rank - 1)
    others = [i for i in range(x.rank) if i != axis]
    total = b.op("ReduceSum", x, np.array(others, INT), keepdims=0, noop_with_empty_axes=1)
    return b.op("Compress", x, b.op("Greater", total, np.array(0, x.dtype)), axis=axis)


def non_zero(b, x):
    return b.op("NonZero", x)


def window(b, x):
    if x.rank not in (3, 4) or x.dtype != FLOAT or not all(sample.size for sample in x.samples):
        return unary(b, x)
    kernel = [b.number(1, 3) for _ in range(x.rank - 2)]
    attrs = {"kernel_shape": kernel, "strides": [b.number(1, 2) for _ in kernel], "pads": [k // 2 for k in kernel] * 2}
    if b.choice(False, True):
        return b.op("MaxPool", x, **attrs)
    return b.op("Conv", x, b.data((2, x.sizes(1)[0], *kernel), FLOAT), **attrs)


def subgraph(b, build, inputs=()):
    first = len(b.nodes)
    outputs = [onnx.ValueInfoProto(name=name) for name in build()]
    graph = helper.make_graph(b.nodes[first:], "inner", inputs, outputs)
    del b.nodes[first:]
    return graph


def branch(b, x):
    flag = b.op("Greater", b.op("ReduceSum", b.choice(*b.pool[:2]), keepdims=0), np.float32(0))
    then, otherwise = (subgraph(b, lambda: [b.choice(unary, concat, slice_, tile)(b, x)]) for _ in range(2))
    return b.op("If", flag, then_branch=then, else_branch=otherwise)


def loop(b, x):
    index, go, state = (f"{name}{b.count}" for name in ("index", "go", "state"))
    types = {index: INT, go: BOOL, state: x.dtype}
    inputs = [helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(t), None) for n, t in types.items()]
    for scalar in inputs[:2]:
        scalar.type.tensor_type.shape.SetInParent()

    def body():
        new = b.op("Sub", b.like(x), b.op(b.choice("Abs", "Neg"), state))
        return [b.choice(b.op("Identity", go), b.op("Less", index, 1)), new, b.op("Neg", new)]

    trips = b.choice(2, 17, b.op("Gather", b.op("Shape", b.pool[0]), 0))
    return b.choice(*b.op("Loop", trips, True, x, outputs=2, body=subgraph(b, body, inputs)))


ON_BOOLS = [cast, transpose, reshape, unsqueeze, expand, tile, slice_, concat, split, gather, non_zero]
STEPS = [unary, binary, divide, where, outer, pad, reduce, arg, cumsum, top_k, gather_and_scatter, matmul, trilu]
STEPS += [compress, window, branch, loop, *ON_BOOLS]


@dataclass
class Example:
    model: onnx.ModelProto
    feeds: list
    dims: dict

    def __repr__(self):
        return f"{onnx.printer.to_text(self.model)}\nwith {self.dims} and {self.feeds}"


@st.composite
def examples(draw, most_steps=10):
    builder = Builder(draw)
    for _ in range(builder.number(2, most_steps)):
        builder.grow()
    # Core ML cannot carry an output that the dims alone make empty.
    full = [x for x in builder.pool[2:] if all(sample.size for sample in x.samples)]
    assume(full)
    sizes = builder.choice(f"{LOW}..{HIGH}", [LOW, 2, HIGH])
    return Example(builder.model([x.name for x in full[-2:]]), builder.feeds, {"t": sizes} if builder.flexible else {})
