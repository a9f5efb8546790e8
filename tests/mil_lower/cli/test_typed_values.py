import math

import click
import numpy as np
import onnx
import pytest

import mil_lower
from mil_lower.cli.values import parse_numbers
from mil_lower.graph.binding import parse_dim, parse_shape
from mil_lower.graph.feeds import describe_range
from tests.mil_lower.cli.test_run_and_inspect import command, in_an_empty_folder  # noqa: F401
from tests.support import f32, parse


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ("1,024", "1024"),
        ("16,000", "16000"),
        ("2,000,000", "2000000"),
        ("1..1,500", "1..1500"),
        ("1,000..16,384", "1000..16384"),
        ("512,1,024,2,048", "512,1024,2048"),
        ("1,024, 512", "1024,512"),
        ("64,128", "64,128"),
        ("1,128", "1,128"),
    ],
)
def test_dims(text, want):
    size = parse_dim("t", text)
    assert (str(size) if isinstance(size, int) else describe_range(size)) == want


@pytest.mark.parametrize("text", ["1,048,576", "1,100,000", "1,024,1,536", "1,02", "1024,000"])
def test_ambiguous_dims(text):
    with pytest.raises(mil_lower.InvalidError, match="ambiguous"):
        parse_dim("t", text)


@pytest.mark.parametrize(
    ("text", "want"),
    [("1x16,384", (1, 16384)), ("1,16,000", (1, 16000)), ("[1, t, 1,024]", (1, "t", 1024)), ("1,224", (1, 224))],
)
def test_shapes(text, want):
    assert parse_shape("x", text) == want


@pytest.mark.parametrize(
    ("text", "want"),
    [
        *[(".5", 0.5), ("5.", 5.0), ("+1", 1), ("−2", -2), ("1E-3", 0.001), ("1/4", 0.25), ("-inf", -math.inf)],
        *[("True", True), ("16,000", 16000), ("16_000", 16000), (str(2**63 - 1), 2**63 - 1)],
        *[(".5,1", [0.5, 1]), ("(1,)", [1]), ("[[1, .5], (False, 2)]", [[1, 0.5], [False, 2]]), ("[]", [])],
    ],
)
def test_fixed_values(text, want):
    assert repr(parse_numbers(text)) == repr(want)


@pytest.mark.parametrize("text", ["", "half", "1 000", "1/0", "[1", "1,,2", "0,05", "null", "[" * 5000])
def test_what_is_no_value(text):
    with pytest.raises(click.BadParameter):
        parse_numbers(text)


def test_flags_in_any_case_and_a_list_that_may_be_one_size():
    onnx.save(parse("(float[t] x) => (float[t] y) {y = Relu(x)}"), "m.onnx")
    flags = ["--precision", "FP16", "--io", "Float16", "--sample-rate", "44,100", "--dim", "t=8,192"]
    result = command("convert", "m.onnx", *flags)
    assert "Float16" in result.stdout and "For one size, write 8192" in result.stderr
    assert "Note" not in command("inspect", "m.onnx", "--dim", "t=64,128").stderr
    assert mil_lower.convert("m.onnx", "n.mlpackage", dims={"t": 2}, precision="FP32").precision == "fp32"


@pytest.mark.slow
def test_run_takes_the_samples_that_convert_took():
    body = "m = Mul(x, k)\ny = Add(m, past)\nnow = Neg(y)"
    onnx.save(parse(f"(float[2] x, float k, float[2] past) => (float[2] y, float[2] now) {{{body}}}"), "m.onnx")
    np.savez("in.npz", x=f32(10, 20), k=np.float32(0.1), past=f32(3, 4))
    command("convert", "m.onnx", "--fix", "k=.1", "--state", "past=now", "--inputs", "in.npz", "--precision", "fp32")
    assert "y: float32[2] = [4., 6.]" in command("run", "m.mlpackage", "--inputs", "in.npz").stdout
    np.savez("in.npz", x=f32(10, 20), k=np.float32(0.2))
    assert "fixed it at 0.1" in command("run", "m.mlpackage", "--inputs", "in.npz", status=2).stderr
