import numpy as np
import pytest
from click.testing import CliRunner

import mil_lower
from mil_lower import graph as g
from mil_lower.cli.group import cli
from mil_lower.conversion import mending
from mil_lower.graph import evaluation
from mil_lower.precision import search
from tests.mil_lower.verification.models import X, layers
from tests.support import converted, noise, onnx_runtime, parse, snr_db


def calibrated(model, inputs, **options):
    """The summary, the names of the nodes in fp32, and the SNR of y as measured here."""
    summary, got = converted(model, inputs, precision="auto", inputs=inputs, **options)
    names = {node.split("'")[1] for region in summary.fp32_regions for node in region.nodes}
    return summary, names, snr_db(got["y"], onnx_runtime(model, inputs)["y"])


def test_a_model_that_is_fine_stays_in_fp16():
    summary, names, snr = calibrated(layers(), X)
    assert (summary.verification.passed, names) == (True, set())
    assert snr > 35


def test_an_overflow_is_mended_by_scaling_alone():
    summary, names, snr = calibrated(layers(400), X)
    assert (summary.verification.passed, names) == (True, set())
    assert snr > 35


def stream(gain, depth=3):
    """Blocks as in T5, which add ever more to a residual sum that only norms read."""
    body = " ".join(
        f"n{n}=LayerNormalization(h{n},one) a{n}=MatMul(n{n},u{n}) r{n}=Relu(a{n}) b{n}=MatMul(r{n},v{n})"
        f" h{n + 1}=Add(h{n},b{n})"
        for n in range(depth)
    )
    stored = {
        f"{w}{n}": noise(48, 48, seed=2 * n + i) * (gain**0.5 / 7) for n in range(depth) for i, w in enumerate("uv")
    }
    text = f"(float[8,48] h0) => (float[8,48] y) {{{body} y=LayerNormalization(h{depth},one)}}"
    return parse(text, one=np.ones(48, np.float32), **stored)


@pytest.mark.parametrize("gain", [1e5, 3e6])
def test_a_stream_that_overflows_stays_in_fp16_with_no_samples(gain):
    inputs = {"h0": noise(8, 48, seed=9)}
    summary, got = converted(stream(gain), inputs, precision="auto")
    assert (summary.precision, summary.measurement.passed, summary.verification.passed) == ("fp16", True, True)
    assert snr_db(got["y"], onnx_runtime(stream(gain), inputs)["y"]) > 50
    assert not np.isfinite(converted(stream(gain), inputs, precision="fp16")[1]["y"]).all()


@pytest.mark.parametrize(("first", "second"), [(3e-6, 3e4), (1e4, 1e-4)])
def test_products_stay_within_the_neural_engines_sum(tmp_path, first, second):
    text = "(float[8,48] x) => (float[8,48] y) {h=MatMul(x,u) r=Relu(h) y=MatMul(r,v)}"
    model, inputs = parse(text, u=noise(48, 48) * first, v=noise(48, 48, seed=1) * second / 7), {"x": noise(8, 48)}
    assert mil_lower.convert(model, tmp_path / "m.mlpackage").precision == "fp16"
    got = mil_lower.load(tmp_path / "m.mlpackage", runtime="simulator", compute_units="CPU_AND_NE").predict(inputs)
    assert snr_db(got["y"], onnx_runtime(model, inputs)["y"]) > 45


@pytest.mark.parametrize("size", [0.02, 0.5, 4])
def test_silu_survives_the_neural_engines_tables(tmp_path, size):
    model, inputs = parse("(float[8,48] x) => (float[8,48] y) {s=Sigmoid(x) y=Mul(x,s)}"), {"x": noise(8, 48) * size}
    assert mil_lower.convert(model, tmp_path / "m.mlpackage").precision == "fp16"
    got = mil_lower.load(tmp_path / "m.mlpackage", runtime="simulator", compute_units="CPU_AND_NE").predict(inputs)
    assert snr_db(got["y"], onnx_runtime(model, inputs)["y"]) > 55


@pytest.mark.parametrize("size", [0, 1e-4, 1, 1000])
def test_an_l2_norm_with_an_epsilon_needs_no_fp32(size):
    net, x = g.Graph(), noise(4, 128) * size
    row = net.input("x", "float32", x.shape)
    net.output("y", row * g.rsqrt((row * row).sum(-1, True) + 1e-6))
    summary, got = converted(net, {"x": x}, precision="fp16")
    assert not summary.fp32_regions
    assert got["y"] == pytest.approx(x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6), rel=4e-3, abs=1e-4)


def test_attention_over_many_keys_keeps_its_small_products(tmp_path):
    net = g.Graph()
    q, k, v = (net.input(name, "float32", (1, 1, count, 8)) for name, count in zip("qkv", (2, 4096, 4096), strict=True))
    net.output("y", g.attention(q, k, v))
    inputs = {"q": np.zeros((1, 1, 2, 8), np.float32), "k": noise(1, 1, 4096, 8), "v": np.full((1, 1, 4096, 8), 0.02)}
    mil_lower.convert(net, tmp_path / "m.mlpackage")
    got = mil_lower.load(tmp_path / "m.mlpackage", runtime="simulator", compute_units="CPU_AND_NE").predict(inputs)
    assert got["y"] == pytest.approx(0.02, rel=0.03)  # Unscaled, each product is under half a step, and the sum is 0.


def test_an_extreme_probe_marks_a_limit_and_adds_no_fp32():
    model = parse("(float[1,16000] audio) => (float[1,16000] y) {y=Mul(audio,audio)}")
    summary = converted(model, precision="auto")[0]
    found = summary.measurement.coverage
    assert (summary.precision, summary.measurement.passed, found.kinds[0]) == ("fp16", True, "speech")
    assert (found.largest_input, found.failing_input) == pytest.approx((255, 32767))  # 255 squared is just within fp16.
    assert "it did not" in str(summary)


def test_samples_as_loud_as_int16_are_served():
    model = parse(
        "(float[4,48] x) => (float[4,48] y) {h=MatMul(x,w) y=LayerNormalization(h,s)}",
        w=noise(48, 48),
        s=1 + noise(48) / 9,
    )
    summary, _, snr = calibrated(model, {"x": np.clip(noise(4, 48) * 9000, -32767, 32767)})
    assert (summary.verification.coverage.inputs, sum(region.macs for region in summary.fp32_regions)) == ("yours", 0)
    assert snr > 50


def test_a_package_that_is_not_run_says_so():
    summary = converted(layers(), precision="fp16")[0]
    assert (summary.verification, summary.measurement.passed) == (None, None)
    assert "Not checked: --precision fp16" in str(summary)


def test_a_loop_that_never_ends_on_a_probe_does_not_hang(monkeypatch):
    monkeypatch.setattr(evaluation, "_MOST_STEPS", 500)
    net = g.Graph()
    x = net.input("x", "float32", (8,))
    net.output("y", g.while_loop(lambda v: g.abs(v).max() < 100, lambda v: [v * 2], [x])[0])
    assert "zeros" not in converted(net, precision="auto")[0].measurement.coverage.kinds


def test_cancellation_is_traced_to_the_rounding_before_it():
    model = parse(
        """(float[8,48] x) => (float[8,48] y) {
        [in] h=MatMul(x,w) [up] a=Add(h,big) [bend] r=Relu(a) [down] d=Sub(r,big) [out] y=MatMul(d,w)}""",
        w=noise(48, 48) / 7,
        big=np.float32(3000),
    )
    _, names, snr = calibrated(model, {"x": noise(8, 48)})
    assert names == {"up", "bend", "down"}
    assert snr > 35


def test_an_integer_output_becomes_exact():
    model = parse("(float[64,8] x) => (int64[64,1] y) {h=MatMul(x,w) y=ArgMax<axis=1>(h)}", w=1 + noise(8, 16) * 1e-4)
    assert calibrated(model, {"x": noise(64, 8)})[0].verification.passed


def test_error_that_is_spread_evenly_costs_one_region_and_one_more_build(monkeypatch):
    builds, build = [], mending.build
    monkeypatch.setattr(mending, "build", lambda *arguments: builds.append(arguments) or build(*arguments))
    body = " ".join(f"m{n}=MatMul(h{n},w) t{n}=Tanh(m{n}) h{n + 1}=Add(h{n},t{n})" for n in range(40))
    model = parse(f"(float[4,48] h0) => (float[4,48] y) {{{body} y=Neg(h40)}}", w=noise(48, 48) / 50)
    summary, _, snr = calibrated(model, {"h0": noise(4, 48)}, min_snr=57)  # Generated inputs ask for 3 dB more.
    assert snr >= 57
    assert (summary.precision, len(summary.fp32_regions), len(builds)) == ("mixed", 1, 2)


def test_an_overflow_inside_a_loop():
    net = g.Graph()
    x = net.input("x", "float32", (8,))
    net.output("y", g.while_loop(lambda n, v: n < 2, lambda n, v: [n + 1, g.abs(v) * v / 200], [0, x])[1])
    inputs = {"x": np.linspace(100, 400, 8, dtype=np.float32)}
    _, got = converted(net, inputs, precision="auto", inputs=inputs)
    assert snr_db(got["y"], inputs["x"].astype(float) ** 4 / 200**3) > 35


def test_a_goal_beyond_fp32_is_missed_by_the_best_package():
    summary, _, snr = calibrated(layers(), X, min_snr=200, keep_failed=True)
    assert not summary.verification.passed
    assert snr > 120


def test_the_loss_from_compression_is_not_chased():
    model = parse("(float[4,128] x) => (float[4,128] y) {[dense] h=MatMul(x,w) y=Tanh(h)}", w=noise(128, 128) / 11)
    summary, names, snr = calibrated(model, {"x": noise(4, 128)}, weights="palette4", min_snr=50, keep_failed=True)
    assert (summary.verification.passed, names) == (False, set())
    assert summary.verification.outputs["y"].snr_db == pytest.approx(snr)
    assert summary.verification.first_bad_node.cause == "compression"


def test_bad_inputs_leave_no_package(tmp_path):
    with pytest.raises(mil_lower.InvalidError, match=r"expected float32\[4, 48\]"):
        mil_lower.convert(layers(), tmp_path / "m.mlpackage", inputs={"x": noise(3)})
    assert not list(tmp_path.iterdir())


def test_run_warns_of_values_that_are_not_finite(tmp_path):
    package = mil_lower.convert(layers(400), tmp_path / "m.mlpackage", precision="fp16").package
    np.savez(tmp_path / "in.npz", **X)
    result = CliRunner().invoke(cli, ["run", package, "--inputs", str(tmp_path / "in.npz"), "--runtime", "simulator"])
    assert (result.exit_code, result.stderr.startswith("Warning: NaN or infinite values in y")) == (0, True)


def test_the_emulation_follows_the_target_that_was_asked_for(monkeypatch):
    seen, emulate = set(), search.emulate
    monkeypatch.setattr(search, "emulate", lambda *arguments: seen.add(arguments[3].ios) or emulate(*arguments))
    converted(layers(), precision="auto", target="iOS18")
    assert seen == {18}


def test_scores_on_a_large_offset_are_mended_where_they_are_rounded():
    """As GPT-2's are. The layers' error mostly shifts all scores alike, which is no reason to widen them."""
    body = " ".join(f"m{n}=MatMul(h{n},w) t{n}=Tanh(m{n}) h{n + 1}=Add(h{n},t{n})" for n in range(30))
    head = noise(48, 200, seed=1) / 7
    head[0] = 60
    text = f"(float[1,48] h0) => (float[1,200] y) {{{body} [head] s=MatMul(h30,head) y=Identity(s)}}"
    x = noise(1, 48) * 4
    x[0, 0] = 20
    summary, names, _ = calibrated(parse(text, w=noise(48, 48) / 50, head=head), {"h0": x}, min_snr=45)
    assert (summary.verification.passed, names) == (True, {"head"})
