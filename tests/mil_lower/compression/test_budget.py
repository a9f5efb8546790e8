"""--max-size, and what the summary and the report say of the loss."""

import re

import numpy as np
import pytest

import mil_lower
from mil_lower.compression.budget import parse_size
from mil_lower.graph.errors import InvalidError
from tests.support import converted, noise, onnx_runtime, parse, snr_db

FEEDS = {"x": noise(8, 128)}


def model():
    """Three layers of one size side by side, of which one gives nearly all of the result."""
    text = """(float[8,128] x) => (float[8,256] y) {
        [quiet] a = MatMul(x, w1) [loud] b = MatMul(x, w2) [silent] c = MatMul(x, w3) y = Sum(a, b, c)}"""
    return parse(text, w1=noise(128, 256) / 300, w2=noise(128, 256, seed=1), w3=noise(128, 256, seed=2) / 1000)


@pytest.mark.parametrize(("given", "size"), [("95MB", 95e6), (" 1.5 gb", 1.5e9), ("2KiB", 2048), ("7", 7), (1e3, 1000)])
def test_sizes(given, size):
    assert parse_size(given) == size


def test_the_bits_go_where_they_count(tmp_path):
    summary = mil_lower.convert(model(), package := tmp_path / "m.mlpackage", max_size="80kB")
    assert sum(file.stat().st_size for file in package.rglob("*") if file.is_file()) <= 80_000
    formats = {layer.name: layer.format for layer in summary.compression.layers}
    assert formats == {"quiet": "palette4", "loud": "int8", "silent": "palette4"}
    assert summary.target == "iOS16"
    assert snr_db(mil_lower.load(package).predict(FEEDS)["y"], onnx_runtime(model(), FEEDS)["y"]) > 40
    assert mil_lower.verify(model(), package, report=tmp_path / "r.html")
    assert re.findall(r"<title>(\w+: \w+), [\d.]+ kB, SNR", (tmp_path / "r.html").read_text()) == [
        f"{name}: {stored}" for name, stored in formats.items()
    ]


@pytest.mark.parametrize("options", [{"precision": "auto"}, {"precision": "fp32", "uncompressed": ["loud"]}])
def test_an_impossible_budget_names_one_that_can_be_met(options):
    with pytest.raises(InvalidError, match=r"does not fit in 10\.0 kB") as refusal:
        converted(model(), max_size=10_000, **options)
    least = re.search(r"least size is ([\d.]+)kB", str(refusal.value))[1]
    (summary,) = converted(model(), max_size=f"{least}kB", **options)
    assert 0.95 * float(least) <= summary.size / 1000 <= float(least)


def test_an_ample_budget_compresses_nothing():
    (summary,) = converted(model(), max_size="1MB")
    assert {layer.format for layer in summary.compression.layers} == {"float"}


def test_a_ruined_model_fails():
    """The result is the small difference of two large products, so it drowns in their errors."""
    text = "(float[8,128] x) => (float[8,64] y) {a = MatMul(x, w1) b = MatMul(x, w2) y = Sub(a, b)}"
    net = parse(text, w1=noise(128, 64), w2=noise(128, 64) + noise(128, 64, seed=1) / 20)
    for scheme, is_ruined in [("palette4", True), ("int8", False)]:
        summary, got = converted(net, FEEDS, weights=scheme, precision="auto", keep_failed=True)
        assert (snr_db(got["y"], onnx_runtime(net, FEEDS)["y"]) < 6) == is_ruined
        assert summary.verification.passed != is_ruined


@pytest.mark.parametrize("name", ["logits", "sentence_embedding"])
def test_the_loss_is_in_the_outputs_own_terms(name, tmp_path):
    net = parse(f"(float[50,128] x) => (float[50,40] {name}) {{{name} = MatMul(x, w)}}", w=noise(128, 40))
    for number in range(2):
        np.savez(tmp_path / f"{number}.npz", **(feeds := {"x": noise(50, 128, seed=number)}))
    summary, got = converted(net, feeds, weights="int4", inputs=tmp_path)
    (loss,), ours, theirs = summary.compression.outputs, got[name], onnx_runtime(net, feeds)[name]
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    want = (np.mean(ours.argmax(1) == theirs.argmax(1)), None) if name == "logits" else (None, cosines.mean())
    assert (loss.top1, loss.cosine) == pytest.approx(want)
