"""`convert` runs the package that it wrote, keeps it only if it passes, and says what `verify` says."""

import json
import tracemalloc

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

import mil_lower
from mil_lower.cli.group import cli
from tests.mil_lower.verification.models import X, layers
from tests.support import converted, noise, onnx_runtime, parse, snr_db

W = noise(128, 128) / 11


def dense(name="y", w=W, tail="Identity(q)", **stored):
    text = f"(float[24,128] x) => (float[24,128] {name}) {{p=MatMul(x,u) a=Tanh(p) q=MatMul(a,w) {name}={tail}}}"
    return parse(text, u=W, w=w, **stored)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_package_that_misses_its_goal_replaces_nothing(tmp_path):
    onnx.save(dense(), model := tmp_path / "m.onnx")
    mil_lower.convert(model, package := tmp_path / "m.mlpackage")
    before = contents(tmp_path)
    with pytest.raises(mil_lower.GoalError, match="FAIL") as raised:
        mil_lower.convert(model, package, force=True, weights="int4", min_snr=35)
    assert (raised.value.summary.package, raised.value.summary.verification.passed) == (str(package), False)
    words = ["convert", str(model), "-o", str(package), "--force", "--weights", "int4", "--min-snr", "35", "--json"]
    done = CliRunner().invoke(cli, words)
    assert (done.exit_code, json.loads(done.stdout)["verification"]["passed"]) == (1, False)
    assert "not written" in done.stderr
    assert contents(tmp_path) == before
    assert CliRunner().invoke(cli, [*words, "--keep-failed"]).exit_code == 0
    assert not mil_lower.verify(model, package).passed


@settings(max_examples=8)
@given(
    st.sampled_from(["auto", "fp16", "fp32"]),
    st.sampled_from([None, "int8", "palette4"]),
    st.sampled_from([None, 25, 35, 80]),
    st.booleans(),
)
def test_verify_repeats_what_convert_found(tmp_path_factory, precision, weights, min_snr, has_sample):
    inputs = {"x": noise(24, 128, seed=3)} if has_sample else None
    options = {"precision": precision, "weights": weights, "min_snr": min_snr, "inputs": inputs, "keep_failed": True}
    summary = mil_lower.convert(dense(), tmp_path_factory.mktemp("verdict") / "m.mlpackage", **options)
    assert (summary.verification is None) == (precision != "auto" and min_snr is None and not has_sample)
    if summary.verification is not None:
        assert mil_lower.verify(dense(), summary.package, inputs=inputs) == summary.verification
        assert mil_lower.verify(dense(), summary.package).passed or not summary.verification.passed


@pytest.mark.parametrize(
    ("name", "tail", "goal"),
    [
        ("y", "Identity(q)", "6 dB"),
        ("y", "Add(q,offset)", "6 dB"),
        ("y", "Where(shown,q,mask)", "6 dB"),
        ("logits", "Identity(q)", "6 dB"),
        ("y", "Softmax(q)", "6 dB"),
        ("embedding", "Identity(q)", "a mean cosine of 0.894"),
    ],
)
def test_four_bits_pass_by_default_and_negated_weights_do_not(tmp_path, name, tail, goal):
    stored = {"offset": 50 * noise(128), "shown": np.arange(128) < 100, "mask": np.float32(-1e4)}
    right, wrong = (dense(name, w, tail, **{k: v for k, v in stored.items() if k in tail}) for w in (W, -W))
    summary = mil_lower.convert(right, tmp_path / "m.mlpackage", weights="int4")
    assert summary.verification.goal == goal
    assert not mil_lower.verify(wrong, summary.package).passed


@pytest.mark.parametrize("goal", [69, 72, 80])
def test_a_missed_goal_leaves_the_best_package_that_was_tried(goal):
    text = "(float[4,64] x) => (float[4,64] y) {a=MatMul(x,w) b=Relu(a) c=MatMul(b,w) y=LayerNormalization(c,g)}"
    model, x = parse(text, w=100 * noise(64, 64), g=np.ones(64, np.float32)), {"x": noise(4, 64)}
    _, got = converted(model, x, precision="auto", inputs=x, io="fp16", min_snr=goal, keep_failed=True)
    assert snr_db(got["y"], onnx_runtime(model, x)["y"]) > 65


LINEAR_ATTENTION = """(float[1,t,16] x) => (float[1,t,16] y) <int64[1] one={1}> {
    p=MatMul(x,w) k=Softplus(p) kt=Transpose<perm=[0,2,1]>(k) kv=MatMul(kt,x) top=MatMul(k,kv)
    total=ReduceSum(k,one) column=Transpose<perm=[0,2,1]>(total) bottom=MatMul(k,column) y=Div(top,bottom)}"""


@pytest.mark.parametrize("sizes", ["2..4096", [32, 4096]])
@pytest.mark.parametrize("gain", [1, 30])
def test_a_short_sample_does_not_hide_the_upper_bound(sizes, gain):
    model, long = parse(LINEAR_ATTENTION, w=noise(16, 16)), {"x": gain * (noise(1, 4096, 16) + 1)}
    sample = {"x": gain * (noise(1, 32, 16) + 1)}
    summary, got = converted(model, long, precision="auto", inputs=sample, dims={"t": sizes})
    assert 4096 in summary.verification.coverage.sizes["t"]
    assert snr_db(got["y"], onnx_runtime(model, long)["y"]) > 35


def test_a_mask_of_infinities_does_not_hide_the_upper_bound():
    text = "(float[t,8] x, bool[t,1] mask) => (float[t,8] y) {y=Where(mask,x,never)}"
    summary = converted(parse(text, never=np.float32(-np.inf)), precision="auto", dims={"t": "2..4096"})[0]
    assert 4096 in summary.verification.coverage.sizes["t"]


def test_a_bound_is_tried_within_a_functions_domain():
    summary = converted(
        parse("(float[1,t,9] x) => (float[1,t,9] y) {y=Log(x)}"), precision="auto", dims={"t": "1..900"}
    )[0]
    assert {1, 900} <= set(summary.verification.coverage.sizes["t"])


def test_an_input_that_is_both_longer_and_louder():
    text = "(float[1,t,9] x) => (float[1,1,9] y) <int64[1] one={1}> {a=Abs(x) s=ReduceSum(a,one) y=Sqrt(s)}"
    long = {"x": np.full((1, 4096, 9), 17, np.float32)}
    got = converted(parse(text), long, precision="auto", inputs={"x": 6 * noise(1, 16, 9)}, dims={"t": "2..4096"})[1]
    assert got["y"] == pytest.approx(np.sqrt(17 * 4096), rel=0.01)


def test_a_small_input_a_few_times_larger_than_the_sample():
    model = parse("(float[4,48] x, float[1] k) => (float[4,48] y) {s=Mul(k,k) t=Tanh(s) p=Mul(s,t) y=Div(x,p)}")
    got = converted(model, X | {"k": [300]}, precision="auto", inputs=X | {"k": [100]})[1]
    assert snr_db(got["y"], X["x"] / 300**2) > 35


def test_a_little_random_noise_leaves_the_rest_to_compare(tmp_path):
    text = "(float[24,128] x) => (float[24,128] y) {h=MatMul(x,w) r=RandomNormalLike<scale=0.05>(h) y=Add(h,r)}"
    package = mil_lower.convert(parse(text, w=W), tmp_path / "m.mlpackage").package
    assert not mil_lower.verify(parse(text, w=1.5 * W), package).passed


def test_one_compressed_score_that_is_turned_round(tmp_path):
    text = "(float[1,128] x) => (float[1,1] y) {p=MatMul(x,u) s=MatMul(p,w) y=Sigmoid(s)}"
    package = mil_lower.convert(parse(text, u=W, w=W[:, :1] / 4), tmp_path / "m.mlpackage", weights="int4").package
    assert not mil_lower.verify(parse(text, u=W, w=-W[:, :1] / 4), package).passed


def test_a_sample_that_leaves_only_rounding_noise():
    text = "(float[1,4,70] x) => (float[1,4,70] y) {s=Add(x,bias) y=InstanceNormalization(s,gain,zero)}"
    model = parse(text, bias=noise(1, 4, 1), gain=np.ones(4, np.float32), zero=np.zeros(4, np.float32))
    assert converted(model, precision="auto", inputs={"x": np.zeros((1, 4, 70))})[0].verification.passed


def test_an_output_that_is_only_rounding_noise():
    text = """(float[4,48] x) => (float[4,48] y, float[4,1] rest) <int64[1] one={1}> {
        m=ReduceMean(x,one) y=Sub(x,m) rest=ReduceMean(y,one)}"""
    assert converted(parse(text), precision="auto")[0].verification.outputs["y"].snr_db > 60


def test_places_that_are_squeezed_keep_their_axis():
    model = parse("(float[6] x) => (int64[] y) <float t={0.9}> {k=Greater(x,t) n=NonZero(k) y=Squeeze(n)}")
    sample = {"x": np.float32([0, 0, 2, 0, 0, 0])}
    assert converted(model, sample, precision="auto", inputs=sample)[1]["y"].tolist() == [2]


def test_each_dim_reaches_its_bound_when_all_at_once_are_too_much():
    model = parse("(float[batch,t,9] x) => (float[batch,t,9] y) {y=Tanh(x)}")
    summary = converted(model, precision="auto", dims={"batch": "1..8192", "t": "1..8192"})[0]
    assert summary.verification.coverage.sizes == {"batch": [1, 2, 8192], "t": [1, 49, 8192]}


def test_an_input_a_few_times_louder_than_the_sample():
    model = parse("(float[4,48] x) => (float[4,48] y) {s=Mul(x,x) q=Mul(s,s) y=Log(q)}")
    sample = {"x": 4 + np.abs(noise(4, 48))}
    louder = {"x": 3 * sample["x"]}
    assert snr_db(converted(model, louder, precision="auto", inputs=sample)[1]["y"], 4 * np.log(louder["x"])) > 35


@pytest.mark.slow
def test_a_state_that_drifts_behind_a_learned_gate_is_mended(tmp_path):
    """Nothing in the graph says that the gate is nearly shut."""
    model = parse(
        """(float[1,8] x, float[1,8] h) => (float[1,8] y, float[1,8] n) {
        a=Add(x,bias) gate=Sigmoid(a) d=Sub(x,h) step=Mul(gate,d) n=Add(h,step) y=Identity(n)}""",
        bias=np.full(8, -8, np.float32),
    )
    package = mil_lower.convert(model, tmp_path / "m.mlpackage", state={"h": "n"}).package
    loaded, want = mil_lower.load(package, runtime="simulator"), np.zeros((1, 8))
    for x in np.abs(noise(2000, 1, 8)):
        got = loaded.predict({"x": x})["y"]
        want += (x - want) / (1 + np.exp(8 - x))
    assert snr_db(got, want) > 35


def test_an_input_on_which_the_source_is_chaotic_proves_nothing():
    """The logistic map settles for a rate under 3, and is chaotic near 4, where louder inputs take it."""
    body = " ".join(f"c{n}=Sub(one,z{n}) m{n}=Mul(c{n},z{n}) z{n + 1}=Mul(m{n},rate)" for n in range(80))
    text = f"(float[64] x) => (float[64] y) {{a=Abs(x) b=Add(a,low) rate=Min(b,high) z0=Sigmoid(x) {body} y=Neg(z80)}}"
    model = parse(text, one=np.float32(1), low=np.float32(2), high=np.float32(3.99))
    sample = {"x": noise(64) / 10}
    summary, got = converted(model, sample, precision="auto", inputs=sample)
    assert "the source magnifies its own rounding" in str(summary)
    assert snr_db(got["y"], onnx_runtime(model, sample)["y"]) > 35


def test_stray_files_in_a_folder_of_samples_are_counted(tmp_path):
    np.save(tmp_path / "a.npy", X["x"])
    for stray in ("Thumbs.db", "IMG_1.AAE", "plot.png", ".DS_Store"):
        (tmp_path / stray).write_bytes(b"stray")
    summary = converted(layers(), inputs=tmp_path)[0]
    assert "Skipped 3 files that are not samples, such as IMG_1.AAE." in str(summary)
    (tmp_path / "a.npy").unlink()
    (tmp_path / "plot.png").unlink()
    with pytest.raises(mil_lower.InvalidError, match=r"only files such as IMG_1\.AAE"):
        converted(layers(), inputs=tmp_path)


def test_samples_are_not_all_held_at_once(tmp_path):
    model, sample, peaks = parse("(float[128,1024] x) => (float[128,1024] y) {y=Tanh(x)}"), noise(128, 1024), []
    for numbers in (range(32), range(32, 96)):
        for number in numbers:
            np.save(tmp_path / f"{number}.npy", sample + number / 96)
        tracemalloc.start()
        converted(model, precision="auto", inputs=tmp_path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 8 * sample.nbytes
