"""Bounds and formulas found for a value must hold for what NumPy computes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from mil_lower import graph as g
from mil_lower.graph import dims
from mil_lower.graph.op import sizes
from mil_lower.graph.ranges import interval
from mil_lower.graph.tracing import trace_dims

NUMBERS = st.sampled_from([-3, -1, -0.5, 0.1, 0.3, 0.25, 1, 1.5, 2, 3, 7])
STEPS = [
    lambda xp, x, c: x + c,
    lambda xp, x, c: c - x,
    lambda xp, x, c: x * c,
    lambda xp, x, c: x / c,
    lambda xp, x, c: xp.maximum(x, c),
    lambda xp, x, c: xp.minimum(x, c),
    lambda xp, x, c: xp.floor(x),
    lambda xp, x, c: xp.ceil(x),
    lambda xp, x, c: abs(x),
    lambda xp, x, c: x.astype("int64").astype("float32"),
]
quick = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@quick
@given(st.lists(st.tuples(st.sampled_from(STEPS), NUMBERS), max_size=5))
def test_sizes_through_floats(steps):
    t, points = g.dim("t", 1, 40), np.arange(1, 41)
    value, want = sizes(t).astype("float32"), points.astype("float32")
    for step, number in steps:
        value, want = step(g, value, number), step(np, want, np.float32(number))
    low, high = interval(value)
    assert low <= want.min() and want.max() <= high
    (size,) = trace_dims(value.astype("int64"))
    low, high = dims.bounds(size)
    assert low <= int(want.min()) and int(want.max()) <= high
    if not dims.depends_on_data(size):
        assert [dims.substitute(size, {t: int(n)}) for n in points] == want.astype("int64").tolist()


@quick
@given(*[st.integers(-9, 9)] * 4)
def test_clamped_lines_have_exact_bounds_over_any_range(a, b, c, d):
    def window(n, low, high):
        return high(low(n + a, b), c) - low(high(n, -9) + d, 5)

    want = window(np.arange(1, 100), np.minimum, np.maximum)
    assert dims.bounds(window(g.dim("t"), dims.minimum, dims.maximum)) == (want.min(), want.max())
