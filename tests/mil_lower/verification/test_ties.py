"""Decisions near a tie are no errors, in the simulator or in a kit. Other wrong decisions are."""

import numpy as np
import pytest

import mil_lower
from mil_lower import graph as g
from mil_lower.comparison.judging import Case, Judge
from mil_lower.device import validate_on_device as script
from mil_lower.lowering.rules import reductions
from tests.mil_lower.device import stand_in
from tests.support import noise, onnx_runtime, parse, snr_db

W = noise(32, 24) / 6
DECISIONS = {
    "a class for each pixel": "(int64[] y) {h=MatMul(x,w) y=ArgMax<axis=1,keepdims=0>(h)}",
    "a mask": "(bool[] y) <float t={0.3}> {h=MatMul(x,w) y=Greater(h,t)}",
    "the best rows": """(float[] y) <int64[1] k={300}, int64[1] ax={1}> {
        h=MatMul(x,w) s=ReduceMax<keepdims=0>(h,ax) v,i=TopK(s,k) y=Gather(h,i)}""",
    "signs": "(float[] y) {h=MatMul(x,w) y=Sign(h)}",
    "codes": "(int64[] y) {h=MatMul(x,w) r=Round(h) y=Cast<to=7>(r)}",
    "a codebook": "(float[] y) {h=MatMul(x,w) i=ArgMin<axis=1,keepdims=0>(h) y=Gather(w,i)}",
    "the rows over a threshold": """(float[] y) <float t={0}, int64[1] ax={1}> {
        h=MatMul(x,w) s=ReduceSum<keepdims=0>(h,ax) k=Greater(s,t) y=Compress<axis=0>(h,k)}""",
}


def deciding(kind, w=W):
    return parse(f"(float[6000,32] x) => {DECISIONS[kind]}", w=w)


def on_a_device(kit, monkeypatch):
    stand_in.install(monkeypatch)
    return script.check_unit(script.parse_arguments([str(kit), "--runs", "1"]), "CPU_ONLY", kit)["status"]


@pytest.mark.parametrize("kind", DECISIONS)
def test_near_ties_stay_in_fp16_and_a_wrong_model_still_fails(tmp_path, monkeypatch, kind):
    sample = {"x": noise(6000, 32)}
    summary = mil_lower.convert(deciding(kind), tmp_path / "m.mlpackage", inputs=sample)
    assert not sum(region.macs for region in summary.fp32_regions)
    assert "Near a tie" in str(summary)
    assert mil_lower.verify(deciding(kind), summary.package, kit=tmp_path / "right").passed
    assert not mil_lower.verify(deciding(kind, W + noise(32, 24, seed=1) / 30), summary.package).passed
    mil_lower.verify(deciding(kind, 2 * W + noise(32, 24, seed=2) / 5), summary.package, kit=tmp_path / "wrong")
    assert [on_a_device(tmp_path / kit, monkeypatch) for kit in ("right", "wrong")] == ["passed", "failed"]


@pytest.mark.parametrize(
    ("change", "passed"),
    [
        (lambda rows: rows[np.r_[:50, 99:49:-1]], True),
        (lambda rows: rows[::-1], False),
        (lambda rows: np.roll(rows, 1, 1), False),
        (lambda rows: rows * [1, 1, 1, 1, 0, 0], False),
    ],
)
def test_rows_that_near_ties_reorder_must_still_be_there(change, passed):
    want = noise(100, 6) * [300, 300, 300, 300, 0.2, 0.2]
    assert Judge("y")(Case("", change(want), want, noise=1e9)).passed == passed


def test_a_decision_that_is_lowered_wrongly_is_no_tie(tmp_path, monkeypatch):
    monkeypatch.setitem(reductions.RULES.lowerings, g.ops.reduce_max, reductions.RULES.lowerings[g.ops.reduce_min])
    with pytest.raises(mil_lower.GoalError, match="values differ"):
        mil_lower.convert(deciding("a class for each pixel"), tmp_path / "m.mlpackage")


def test_one_decision_that_no_probe_turns_is_judged_by_its_score(tmp_path):
    text = "(float[1,32] x) => (bool[] y) <float t={50}> {h=MatMul(x,w) s=ReduceMax(h) y=Greater(s,t)}"
    package = mil_lower.convert(parse(text, w=W), tmp_path / "m.mlpackage").package
    assert not mil_lower.verify(parse(text, w=2 * W), package).passed


def test_infinities_that_a_near_tie_moves(tmp_path):
    text = "(float[6000,32] x) => (float[] y) <float t={0.3}> {h=MatMul(x,w) k=Greater(h,t) y=Where(k,h,never)}"
    summary = mil_lower.convert(parse(text, w=W, never=np.float32(-np.inf)), tmp_path / "m.mlpackage")
    assert not sum(region.macs for region in summary.fp32_regions)


def test_rounding_that_fp16_cannot_resolve_goes_to_fp32(tmp_path):
    model = parse("(float[500,32] x) => (int64[] y) {h=MatMul(x,w) r=Floor(h) y=Cast<to=7>(r)}", w=W * 2000)
    package, x = mil_lower.convert(model, tmp_path / "m.mlpackage").package, {"x": noise(500, 32)}
    assert np.mean(mil_lower.load(package, runtime="simulator").predict(x)["y"] != onnx_runtime(model, x)["y"]) < 0.01


@pytest.mark.parametrize("precision", ["auto", "fp32"])
def test_a_phase_of_pi_or_minus_pi(tmp_path, precision):
    """The first frame is symmetric, so its bins are real but for rounding."""
    net, sample = g.Graph(), {"audio": noise(1, 2000) / 10}
    net.output("phase", g.angle(g.stft(net.input("audio", "float32", (1, 2000)), n_fft=200, hop=50, window="hann")))
    summary = mil_lower.convert(net, tmp_path / "m.mlpackage", inputs=sample, precision=precision)
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(sample["audio"][0], 100, "reflect"), 200)[::50]
    want = np.angle(np.fft.rfft(frames * np.hanning(201)[:-1]))
    got = mil_lower.load(summary.package, runtime="simulator").predict(sample)["phase"][0]
    assert snr_db(np.exp(1j * (got if got.shape == want.shape else got.T)), np.exp(1j * want)) > 35
    assert "Near a tie" in str(summary)


HIDDEN = {
    "behind a mask": ("h=MatMul(x,w) y=Where(m,h,b)", {"m": np.arange(24) < 20, "b": np.float32(-1e4)}, -W),
    "beside boxes": ("b=Mul(x,k) h=MatMul(x,w) p=Relu(h) y=Concat<axis=1>(b,p)", {"k": np.float32(640)}, 0 * W),
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_a_kit_sees_the_wrong_values_that_verify_sees(tmp_path, monkeypatch, kind):
    body, stored, wrong = HIDDEN[kind]
    right, broken = (parse(f"(float[50,32] x) => (float[] y) {{{body}}}", w=w, **stored) for w in (W, wrong))
    for model, status in ((right, "passed"), (broken, "failed")):
        package = mil_lower.convert(model, tmp_path / f"{status}.mlpackage").package
        mil_lower.verify(right, package, kit=tmp_path / status)
        assert on_a_device(tmp_path / status, monkeypatch) == status
