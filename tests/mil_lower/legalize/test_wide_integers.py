import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mil_lower
from mil_lower import graph as g
from mil_lower.legalize.integer_formulas import is_wide
from mil_lower.legalize.wide_integers import fit_wide_integers
from mil_lower.package.reading import read_package
from tests.support import assert_close, converted

X = np.int64([0, 1, -1, 2200, -50000, 1_700_000_000, 2**31 - 1, -(2**31)])
Y = np.int64([7, -(2**31), 2**31 - 1, 30000, -3, 1_700_000_123, 2**31 - 1, 0])


def graph_of(formula, dtype="int64", length=8):
    net = g.Graph()
    net.output("z", formula(g, net.input("x", dtype, (length,)), net.input("y", dtype, (length,))))
    return net


class Numpy:
    """The builder's names for NumPy's functions."""

    def __getattr__(self, name):
        return (lambda x, dtype: x.astype(dtype)) if name == "cast" else getattr(np, name)


def in_limbs(formula, x=X, y=Y):
    """The result, which must come from integers that all fit in int32."""
    net, bounds = fit_wide_integers(graph_of(formula, x.dtype))
    for index, node in enumerate(net.nodes):
        if is_wide(node.output):
            net.output(str(index), node.output)
    result, *wide = net.evaluate({"x": x, "y": y}).values()
    assert bounds is None and all((array == array.astype(np.int32)).all() for array in wide)
    return result


def mix(m, x):
    x = m.cast(x, "uint64") * np.uint64(0x9E3779B97F4A7C15)
    return m.bitwise_xor(x, m.right_shift(x, np.uint64(30)))


EXACT = {
    "hash": lambda m, x, y: (x * 1000003 + 7) % 1000,
    "n-gram": lambda m, x, y: m.bitwise_xor(x * 7046029254386353131, y * 36313) % 50021,
    "mask": lambda m, x, y: m.bitwise_and(x * 2654435761, 0xFFFF),
    "large modulus": lambda m, x, y: (x * 48271 - y) % (2**31 - 1),
    "moduli": lambda m, x, y: (x * y)[:, None] % np.int64([3, 1009, 99991]),
    "c remainder": lambda m, x, y: m.fmod(x * 1000, 86400),
    "top bits": lambda m, x, y: m.right_shift(x * 2654435761 % 2**32, 20),
    "unsigned": lambda m, x, y: m.cast(mix(m, x) % np.uint64(977), "int32"),
    "shift": lambda m, x, y: m.bitwise_or(m.left_shift(x, 33), y) % 1021,
    "power": lambda m, x, y: x**3 % 97,
    "sum": lambda m, x, y: m.cumsum(m.concatenate([x * y, x[::-1] * 1000])) % 11,
    "hours": lambda m, x, y: x * 1000 // 3_600_000 % 24,
    "order": lambda m, x, y: (x * 1000 < y * 999) ^ (x * y == 0),
    "clip": lambda m, x, y: m.clip(abs(x * 1000) - 5000, -100, 10**7),
    "choice": lambda m, x, y: m.where(x < y, -x * 100000, y) % 13,
    "low bits": lambda m, x, y: m.cast(x * 1000003, "int32"),
    "from floats": lambda m, x, y: m.cast(m.cast(x, "float32") * 1234.5, "int64") % 1000,
    "milliseconds": lambda m, x, y: m.cast(x * 1000 - y * 1000, "float32"),
}


@pytest.mark.parametrize("name", EXACT)
def test_a_large_number_that_is_reduced_is_exact(name):
    assert_close(in_limbs(EXACT[name]), EXACT[name](Numpy(), X, Y))


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(st.integers(2**20, 2**63 - 1), st.integers(-(2**63), 2**63 - 1), st.integers(1, 2**18))
def test_any_linear_hash(factor, offset, modulus):
    def formula(m, x, y):
        return (x * factor + offset) % modulus

    assert_close(in_limbs(formula), formula(np, X, Y))


def test_uint32_wraps_at_32_bits():
    def formula(m, x, y):
        return m.cast(m.bitwise_xor(x, y) * np.uint32(16777619) % np.uint32(1000), "int32")

    x, y = np.uint32([0, 1, 2, 300, 50000, 2**31 - 1, 9, 77]), np.arange(8, dtype=np.uint32)
    got = converted(graph_of(formula, "uint32"), {"x": x, "y": y})[1]
    assert_close(got["z"], formula(Numpy(), x, y))


def test_a_package_hashes_exactly_and_with_no_note():
    summary, got = converted(graph_of(EXACT["hash"]), {"x": X, "y": Y})
    assert_close(got["z"], (X * 1000003 + 7) % 1000)
    assert not summary.notes


def test_a_hash_in_a_loop():
    def formula(m, x, y):
        def step(i, h):
            return i + 1, (h * 1000003 + x[i]) % 65521

        return g.while_loop(lambda i, h: i < 8, step, [np.int64(0), np.int64(0)])[1]

    want = 0
    for number in X.tolist():
        want = (want * 1000003 + number) % 65521
    assert converted(graph_of(formula), {"x": X, "y": Y})[1]["z"] == want


@pytest.mark.parametrize(
    "formula",
    [
        lambda m, x, y: (x + 1) % 16,
        lambda m, x, y: g.arange(8) < x * 512,
        lambda m, x, y: g.cast(g.cumsum(x), "float32"),
        lambda m, x, y: g.take(np.arange(9.0), x * 1000003 + y),
        lambda m, x, y: g.minimum(x, 2**63 - 1),
        lambda m, x, y: g.min(g.where(x > 0, g.arange(8), 2**31 - 1)) + np.int64(1),
    ],
)
def test_ordinary_arithmetic_is_left_alone(formula):
    fitted, bounds = fit_wide_integers(net := graph_of(formula))
    assert fitted is net and not (bounds and bounds.safe)


@pytest.mark.parametrize(
    ("formula", "dtype", "fine", "too_large"),
    [
        (lambda m, x, y: x * 1000, "int64", (2_147_483, 0), (2_147_484, 0)),
        (lambda m, x, y: (x + y) // 2, "int64", (1_700_000_000, 5), (1_700_000_000, 1_700_000_000)),
        (lambda m, x, y: x * y, "int64", (10**9, -2), (50000, -50000)),
        (lambda m, x, y: x**y, "int64", (1000, 3), (2, 31)),
        (lambda m, x, y: m.left_shift(x, y), "uint64", (1, 30), (3, 30)),
        (lambda m, x, y: x * y - y, "uint64", (0, 3), (2**16, 2**16)),
        (lambda m, x, y: m.cast(x * 1000, "int64"), "float32", (2e6, 0), (3e6, 0)),
    ],
)
def test_a_call_that_would_overflow_is_refused(formula, dtype, fine, too_large, tmp_path):
    mil_lower.convert(graph_of(formula, dtype, 1), tmp_path / "m.mlpackage", precision="fp32")
    loaded, (x, y) = mil_lower.load(tmp_path / "m.mlpackage"), np.array(fine, dtype)[:, None]
    assert_close(loaded.predict({"x": x, "y": y})["z"], formula(Numpy(), x, y))
    with pytest.raises(mil_lower.InvalidError, match=r"with input 'x' in .* may reach .* int32"):
        loaded.predict(dict(zip("xy", np.array(too_large, dtype)[:, None], strict=True)))


def test_generated_inputs_that_would_overflow_are_left_out():
    net = graph_of(lambda m, x, y: g.cast(x * 1e6, "int64"), "float32")
    feeds = {"x": np.arange(8.0), "y": np.zeros(8)}
    assert converted(net, feeds, precision="auto")[1]["z"].tolist() == [n * 10**6 for n in range(8)]


def test_an_app_is_told_the_safe_range(tmp_path):
    summary = mil_lower.convert(graph_of(lambda m, x, y: x * 1000), tmp_path / "m.mlpackage", precision="fp32")
    assert "input 'x' is safe in -2,147,483..2,147,483" in str(summary.notes)
    described = read_package(tmp_path / "m.mlpackage").spec.description.input
    assert [feature.shortDescription for feature in described] == ["Values beyond -2147483..2147483 may overflow.", ""]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda m, x, y: x * 1000003 + 7, "multiplies an integer by 1,000,003, so 2,148 gives"),
        (lambda m, x, y: x * 1000003 % y, "multiplies an integer by 1,000,003"),
        (lambda m, x, y: g.left_shift(x, 32) + y, "may reach 4,294,967,296"),
        (lambda m, x, y: g.cast(g.sigmoid(g.cast(x, "float32")) * 1e10, "int64"), "may reach 10,000,000,000"),
        (lambda m, x, y: g.while_loop(lambda h, i: i < 8, lambda h, i: [h * 31 + x, i + 1], [y, 0])[0], "may reach"),
    ],
)
def test_what_overflows_for_small_inputs_is_refused(formula, message):
    with pytest.raises(mil_lower.UnsupportedError, match=message):
        fit_wide_integers(graph_of(formula))


def test_a_state_that_is_multiplied_out_of_int32_is_refused():
    net = g.Graph()
    seed = net.state("seed", "int64", (1,)) * 1103515245 + 12345
    net.update("seed", seed)
    net.output("y", seed % 10)
    with pytest.raises(mil_lower.UnsupportedError, match="by 1,103,515,245"):
        fit_wide_integers(net)


@pytest.mark.parametrize(("length", "is_stored"), [(5000, True), (10**8, False)])
def test_a_table_of_hashes_is_stored_or_else_exact(length, is_stored):
    net = g.Graph()
    hashes = g.cast(g.arange(length), "int64") * 1000003 % 1000
    net.output("y", hashes + net.input("x", "int64", (1,)))
    nodes = fit_wide_integers(net)[0].nodes
    assert (len(nodes) == 1) == is_stored
    assert not any(node.op is g.multiply and is_wide(node.output) for node in nodes)
