import importlib
import pkgutil
import tracemalloc

import numpy as np
import onnx
import pytest

import mil_lower
from mil_lower import graph as g
from mil_lower.converters.onnx_import import rules
from mil_lower.converters.onnx_import.rules.table import RULES
from tests.support import PRODUCT, assert_close, assert_matches_onnx_runtime, converted, f32, noise, parse


@pytest.mark.parametrize("opset", [9, 11, 13, 21])
def test_softmax_follows_its_opset(opset):
    model = parse("(float[2,3,4] x) => (float[2,3,4] y) {y = Softmax<axis=1>(x)}", opset)
    assert_matches_onnx_runtime(model, {"x": noise(2, 3, 4)})


def test_an_attribute_that_became_an_input():
    old = parse(
        "(float[2,5] x) => (float[1,2,2] y) {s = Slice<starts=[1], ends=[3], axes=[1]>(x) y = Unsqueeze<axes=[0]>(s)}",
        9,
    )
    assert_matches_onnx_runtime(old, {"x": noise(2, 5)})


def test_local_functions_nest_and_pass_attributes():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20, "mine": 1]>
        g (float[4] x) => (float[4] y, float[4] z) { y = mine.Twice<slope=0.5>(x) z = mine.Leak(x) }
        <domain: "mine", opset_import: ["": 20, "mine": 1]>
        Twice <slope> (a) => (c) { b = mine.Leak<k=@slope>(a) c = mine.Leak<k=@slope>(b) }
        <domain: "mine", opset_import: ["": 20]>
        Leak <k: float = 0.1> (a) => (b) { b = LeakyRelu<alpha=@k>(a) }
    """)
    _, got = converted(model, {"x": f32(-8, -4, 0, 4)})
    assert_close(got["y"], f32(-2, -1, 0, 4))
    assert_close(got["z"], f32(-0.8, -0.4, 0, 4))


@pytest.mark.parametrize("external", [False, True])
def test_weights_stay_in_the_file_until_they_are_needed(external, tmp_path):
    weight, x = noise(1000, 2000), noise(1, 1000)
    model = parse("(float[1,1000] x) => (float[1,2000] y) {y = MatMul(x, w)}", w=weight)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external, location="m.data")
    mil_lower.load_graph(tmp_path / "m.onnx")  # So that no import is counted.
    tracemalloc.start()
    mil_lower.load_graph(tmp_path / "m.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 20
    assert_close(converted(tmp_path / "m.onnx", {"x": x})[1]["y"], x @ weight, terms=PRODUCT)


def test_nodes_out_of_order_and_dead_unsupported_ones():
    model = parse("(float[2] x) => (float[2] y) {y = Neg(t) dead = Mystery(x) t = Relu(x)}")
    assert converted(model, {"x": f32(-1, 2)})[1]["y"].tolist() == [0, -2]


def test_every_unsupported_op_is_listed_at_once():
    model = parse(
        "(float[2] x) => (float[2] y) {a = Foo(x) b = Relu(a) c = Bar(b) d = Foo(c) e = Relu<odd=1>(x) y = Add(d, e)}"
    )
    with pytest.raises(mil_lower.UnsupportedError) as caught:
        converted(model)
    for part in ("Foo 'a' and 1 more", "Bar 'c'", "Relu 'e': attribute 'odd'"):
        assert part in str(caught.value)


def test_an_error_names_the_node():
    with pytest.raises(mil_lower.InvalidError, match=r"MatMul 'y'.*inner dims 3 and 2"):
        converted(parse("(float[2,3] x) => (float[2,3] y) {y = MatMul(x, x)}"))


FLEXIBLE = "(float[b,t] x, float[b,t] m, float k) => (float[b,t] y) {p = Mul(x, m) y = Mul(p, k)}"


@pytest.mark.parametrize(
    "options",
    [
        {"shapes": {"x": (2, 3)}},
        {"shapes": {"x": "2x3"}, "dims": {"b": 2}},
        {"dims": {"b": 2, "t": "1..8"}},
        {"dims": {"b": [1, 2], "t": "3,5"}},
        {"shapes": {"x": "2, n"}, "dims": {"n": "2..4"}},
    ],
)
def test_shapes_and_dims(options):
    x = noise(2, 3)
    assert_close(converted(parse(FLEXIBLE), {"x": x, "m": x}, fix={"k": 3}, **options)[1]["y"], 3 * x * x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dims": {"b": 1}}, r"dim 't' of x\[1\], m\[1\] needs a value: pass --dim t=N"),
        ({"shapes": {"x": (2, 3), "m": (2, 4)}}, "dim 't' is 3 elsewhere"),
        ({"shapes": {"x": (2,)}}, r"cannot be \[2\]"),
        ({"dims": {"b": 1, "t": "0..4"}}, "rule A3"),
        ({"dims": {"b": "1,2", "t": "1..4"}}, "rule A4"),
        ({"dims": {"b": "1,2", "t": "1,4"}, "target": "iOS17"}, "needs iOS18"),
    ],
)
def test_dims_that_cannot_work(options, message):
    with pytest.raises(mil_lower.Error, match=message):
        converted(parse(FLEXIBLE), **options)


def test_lists_that_would_repeat_a_shape_are_refused_with_flags_that_work():
    model = parse("(float[q,2] a, float[2,k] b) => (float[q,k] y) {y = MatMul(a, b)}")
    advice = r"pass --dim k=5, or --dim q=1..4 --dim k=3..5, or .* --dim a:q=1 --dim b:q=4"
    with pytest.raises(mil_lower.UnsupportedError, match=rf"input 'a' .* \(rule A32\): {advice}"):
        converted(model, dims={"q": "1,4", "k": "3,5"})
    converted(model, dims={"q": "1,4", "k": "5"})
    converted({"a": model, "b": model}, dims={"a:q": 1, "b:q": 4, "k": "3,5"})


def test_a_users_own_importer(monkeypatch):
    monkeypatch.setattr(RULES, "ops", dict(RULES.ops))

    @mil_lower.register_importer("Snake", domain="com.microsoft")
    def snake(x, *, alpha=1.0):
        return x + g.sin(alpha * x) ** 2 / alpha

    x = noise(5)
    _, got = converted(parse("(float[5] x) => (float[5] y) {y = com.microsoft.Snake<alpha=2.0>(x)}"), {"x": x})
    assert_close(got["y"], x + np.sin(2 * x) ** 2 / 2)


def test_a_users_importer_replaces_ours_from_its_opset_on(monkeypatch):
    monkeypatch.setattr(RULES, "ops", dict(RULES.ops))
    mil_lower.register_importer("Softmax", since=12)(lambda x: -x)
    text, x = "(float[1, 2] x) => (float[1, 2] y) {y = Softmax(x)}", np.full((1, 2), 3, np.float32)
    for opset, want in ((11, [0.5, 0.5]), (12, [-3.0, -3.0]), (20, [-3.0, -3.0])):
        assert_close(converted(parse(text, opset), {"x": x})[1]["y"][0], want)


def test_every_family_of_rules_is_in_the_table():
    for module in pkgutil.iter_modules(rules.__path__):
        assert set(importlib.import_module(f"{rules.__name__}.{module.name}").RULES.ops) <= set(RULES.ops)
