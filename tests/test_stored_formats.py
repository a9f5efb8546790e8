"""What a release stored must open in every later one. Never regenerate a fixture: add one for a new format."""

from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import mil_lower
from mil_lower import graph as g
from mil_lower.cli.group import cli
from tests.converters.checkpoint import tiny
from tests.support import assert_close, complex_noise

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"


def check(run, rows):
    z = complex_noise(rows, 8)
    for calls, keep in enumerate((5, 0), 1):
        got = run({"a.z": z, "keep": keep})
        assert_close(got["spectrum"], (np.fft.fft(z.conj()) @ np.arange(96).reshape(8, 12))[:, :keep])
        assert_close(got["energy"], calls * (np.abs(z) ** 2).sum(0), 1e-3)  # A package's state is fp16.
        np.testing.assert_array_equal(got["any"], np.array(keep > 0), strict=True)


@pytest.mark.parametrize("name", ["graph.onnx", "graph.onnxtxt"])
def test_a_graph_file_of_format_1(name):
    graph, state = mil_lower.load_graph(FORMAT_1 / name), {}
    check(lambda feeds: graph.evaluate(feeds, state), rows=4)
    with pytest.raises(mil_lower.InvalidError, match=r"rows=1\.\.4"):
        graph.evaluate({"a.z": complex_noise(5, 8), "keep": 1})


def test_a_package_of_format_1():
    check(mil_lower.load(FORMAT_1 / "model.mlpackage", runtime="simulator").predict, rows=2)


def test_its_recorded_options_still_verify_it():
    inputs = {"a.z": complex_noise(2, 8), "keep": 5}
    result = mil_lower.verify(FORMAT_1 / "graph.onnx", FORMAT_1 / "model.mlpackage", inputs=inputs)
    # Its running total is plain fp16, which does not last.
    assert {name for name, found in result.outputs.items() if found.passed} >= {"spectrum", "any"}
    assert "a long run" in result.outputs["energy"].case


@pytest.mark.parametrize("length", [1, 66])
def test_a_decoder_with_only_prefill_and_decode_generates(length):
    ids = tiny.IDS[:length]
    arguments = ["--ids", ",".join(map(str, ids)), "--max-tokens", "3", "--runtime", "simulator"]
    printed = CliRunner().invoke(cli, ["generate", str(FORMAT_1 / "decoder.mlpackage"), *arguments]).stdout
    new = [int(token) for token in printed.split(",")]
    assert new == tiny.reference(tiny.weights(), ids + new[:2])[length - 1 :].argmax(-1).tolist()


def test_that_decoder_still_verifies(tmp_path):
    assert mil_lower.verify(tiny.write(tmp_path), FORMAT_1 / "decoder.mlpackage", runtime="simulator").passed


def test_a_module_whose_integer_and_bool_buffers_were_recorded_as_floats_still_verifies():
    net = g.Graph()  # As the module is read.
    x, started = net.input("x", "float32", (2,)), net.state("buffers_started", "bool", (1,))
    count = g.where(started.reshape(()), net.state("count", "int64", ()), 4999) + 1
    seen = net.state("seen", "bool", (2,)) | (x > 0)
    net.output("output", x * g.cast(count, "float32") * g.cast(seen, "float32"))
    for name, value in {"count": count, "seen": seen, "buffers_started": np.array([True])}.items():
        net.update(name, value)
    assert mil_lower.verify(net, FORMAT_1 / "buffers.mlpackage", inputs={"x": [1, -2]}, runtime="simulator").passed
