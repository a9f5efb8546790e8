import json

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import mil_lower
from mil_lower import InvalidError
from mil_lower import graph as g
from mil_lower.apple import ct, mb
from mil_lower.cli.group import cli
from mil_lower.comparison.arrays import compare
from mil_lower.comparison.judging import Case, Judge
from mil_lower.lowering.rules import elementwise
from mil_lower.lowering.target import Lowering
from tests.converters.checkpoint import tiny
from tests.mil_lower.verification.models import X, layers, saved
from tests.support import f32, noise, onnx_runtime, parse, snr_db

LOOKUP = """(int64[1,t] ids, int64[1,t] mask) => (float[1,t,4] y, int64[1,t] z) <int64[1] ax={2}> {
    e=Gather(table,ids) f=Cast<to=1>(mask) u=Unsqueeze(f,ax) y=Mul(e,u) z=Add(ids,mask)}"""
RECURRENT = (
    "(float[1,8] x, float[1,8] h) => (float[1,8] y, float[1,8] n) {[carry] c=MatMul(h,w) a=Add(c,x) n=Tanh(a) y=Neg(n)}"
)


def blamed(result):
    assert not result.passed
    return result.first_bad_node.node, result.first_bad_node.cause


def test_figures_are_those_of_the_package_against_onnx_runtime(tmp_path):
    package = saved(layers(), tmp_path)
    result = mil_lower.verify(layers(), package, inputs={"x": X["x"].astype(np.float64)})
    got, want = mil_lower.load(package).predict(X)["y"], onnx_runtime(layers(), X)["y"]
    assert (result.passed, result.reference, result.first_bad_node) == (True, "ONNX Runtime", None)
    assert result.outputs["y"].snr_db == pytest.approx(snr_db(got, want))
    assert result.outputs["y"].max_error == pytest.approx(np.abs(got - want).max())


@pytest.mark.parametrize(
    ("got", "want", "passed"),
    [
        (f32(1, np.nan, np.inf), f32(1, np.nan, np.inf), True),
        (f32(1, 2), f32(1, np.nan), False),
        (f32(1, -np.inf), f32(1, np.inf), False),
        (f32(0, 1e-9), f32(0, 0), False),
        (f32(5, -3e38), f32(1, -3e38), False),
        (np.array([10**6, 1]), np.array([10**6, 2]), False),
        (f32([1, 2]), f32(1, 2), False),
    ],
)
def test_what_counts_as_agreement(got, want, passed):
    assert compare("y", "", got, want, 35).passed == passed


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize(("weight", "node"), [("w1", "first"), ("w2", "second"), ("b", "shift"), ("w3", "last")])
def test_a_changed_weight(tmp_path, precision, weight, node):
    array = next(onnx.numpy_helper.to_array(t) for t in layers().graph.initializer if t.name == weight).copy()
    array.flat[5] += 3
    package = saved(layers(**{weight: array}), tmp_path, precision=precision)
    assert blamed(mil_lower.verify(layers(), package)) == (node, "weights")


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_wrong_lowering_rule(tmp_path, monkeypatch, precision):
    monkeypatch.setitem(elementwise.RULES.lowerings, g.ops.tanh, [Lowering(lambda x: mb.softsign(x=x), None, 16)])
    package = saved(layers(), tmp_path, precision=precision)
    assert blamed(mil_lower.verify(layers(), package)) == ("squash", "computation")


@pytest.mark.parametrize("name", ["m.onnx", "m.onnxtxt"])
def test_tracing_a_model_in_files(tmp_path, name):
    onnx.save(layers(400), tmp_path / name, save_as_external_data=name == "m.onnx")
    result = mil_lower.verify(tmp_path / name, saved(tmp_path / name, tmp_path, precision="fp16"), inputs=X)
    assert (result.reference, *blamed(result)) == ("ONNX Runtime", "gate", "overflow")


def test_a_package_that_cannot_run_on_an_empty_selection_fails(tmp_path, monkeypatch):
    model = parse("""(float[8] x) => (float[n] y) <float zero = {0}> {
        chosen = Greater(x, zero)  kept = Compress(x, chosen)  y = Tanh(kept)
    }""")
    assert mil_lower.convert(model, tmp_path / "right.mlpackage").verification.passed
    monkeypatch.setattr("mil_lower.legalize.empty._row_by_row", lambda node: None)
    with pytest.raises(mil_lower.GoalError, match="tensors cannot be empty"):
        mil_lower.convert(model, tmp_path / "wrong.mlpackage")


def test_an_overflow(tmp_path):
    result = mil_lower.verify(layers(400), saved(layers(400), tmp_path, precision="fp16"), inputs=X)
    assert blamed(result) == ("gate", "overflow")
    assert result.outputs["y"].nans > 0


@pytest.mark.parametrize(
    ("body", "x", "cause"),
    [
        ("{a=Relu(x) [here] p=Mul(a,x) y=Softsign(p)}", noise(64) * 1e-4, "underflow"),
        ("{a=Relu(x) b=Abs(z) [here] d=Sub(a,b) y=Tanh(d)}", noise(64) / 10 + 100, "cancellation"),
    ],
)
def test_other_faults_of_fp16(tmp_path, body, x, cause):
    model = parse("(float[64] x, float[64] z) => (float[64] y)" + body)
    inputs = {"x": x, "z": x[::-1]}
    assert blamed(mil_lower.verify(model, saved(model, tmp_path), inputs=inputs)) == ("here", cause)


def test_generated_inputs_are_valid_and_reach_both_bounds(tmp_path):
    model = parse(LOOKUP, table=noise(7, 4))
    result = mil_lower.verify(model, saved(model, tmp_path, dims={"t": "1..40"}), kit=tmp_path / "kit")
    assert result.passed
    assert (result.coverage.inputs, result.coverage.sizes) == ("generated", {"t": [1, 21, 40]})
    assert "t=1,21,40 of 1..40" in str(result)
    assert result.outputs["z"].snr_db is None
    ids, mask = np.load(tmp_path / "kit/cases/002-inputs.npz").values()
    assert (set(ids.flat), set(mask.flat)) == (set(range(7)), {0, 1})
    assert np.load(tmp_path / "kit/cases/002-expected.npz")["arr_1"].tolist() == (ids + mask).tolist()


def test_generated_inputs_keep_to_a_functions_domain(tmp_path):
    model = parse("(float[50] x) => (float[50] y) {y=Log(x)}")
    assert mil_lower.verify(model, saved(model, tmp_path), kit=tmp_path / "kit").passed
    assert np.load(tmp_path / "kit/cases/001-inputs.npz")["arr_0"].min() > 0


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"id": [[1]], "mask": [[1]]}, r"missing \['ids'\] and unknown \['id'\]"),
        ({"ids": [1], "mask": [[1]]}, r"has shape \[1\], expected int64\[1, t\]"),
        ({"ids": [[7]], "mask": [[1]]}, r"holds 7.*expected 0\.\.6"),
        ({"ids": [[0.5]], "mask": [[1]]}, "does not fit in int64"),
    ],
)
def test_bad_inputs(tmp_path, inputs, message):
    model = parse(LOOKUP, table=noise(7, 4))
    with pytest.raises(InvalidError, match=message):
        mil_lower.verify(model, saved(model, tmp_path, dims={"t": "1..40"}), inputs=inputs)


@pytest.mark.parametrize(
    "other",
    ["(float[4,9] x) => (float[4,9] y) {y=Relu(x)}", "(float[4,48] x) => (float[4,48] y) {[own] y=Relu(x)}"],
)
def test_another_models_package(tmp_path, other):
    with pytest.raises(InvalidError, match="was not converted from this model"):
        mil_lower.verify(parse(other), saved(layers(), tmp_path))


W, SHOWN = noise(8, 8), np.arange(8) < 6
HIDING = {
    "a mask": ("h=MatMul(x,w) y=Where(m,h,b)", {"m": SHOWN, "b": np.float32(-1e4)}),
    "boxes": ("b=Mul(x,k) c=MatMul(x,w) p=Sigmoid(c) y=Concat<axis=1>(b,p)", {"k": np.float32(640)}),
    "an offset": ("h=MatMul(x,w) y=Add(h,b)", {"b": np.float32(1000)}),
    "an offset for each channel": ("h=MatMul(x,w) y=Add(h,b)", {"b": 1000 * noise(8)}),
}


@pytest.mark.parametrize("kind", HIDING)
def test_negated_weights_show_beside(tmp_path, kind):
    body, stored = HIDING[kind]
    right, wrong = (parse(f"(float[50,8] x) => (float[] y) {{{body}}}", w=w, **stored) for w in (W, -W))
    package = saved(right, tmp_path, precision="auto")
    assert mil_lower.verify(right, package).passed
    result = mil_lower.verify(wrong, package)
    assert not result.passed
    assert result.outputs["y"].snr_db > 35


def test_another_best_class_fails_although_the_snr_is_good():
    want = noise(2, 4000)
    want[:, :2] = 8, 7.5
    got = want.copy()
    got[1, :2] = 7.5, 8
    plain, scores = (Judge("y", kind=kind)(Case("", got, want)) for kind in ("values", "classes"))
    assert plain.passed
    assert scores.problem == "another class is best in 1 of 2 rows"


@pytest.mark.parametrize(("threshold", "unstirred"), [(30, []), (1e4, ["y"])])
def test_an_output_that_stays_zero_is_stirred_or_judged_by_what_leads_to_it(tmp_path, threshold, unstirred):
    text = "(float[4,8] x) => (float[] y) {h=MatMul(x,w) s=Sub(h,t) y=Relu(s)}"
    right, wrong = (parse(text, w=w, t=np.float32(threshold)) for w in (W, -W))
    package = saved(right, tmp_path)
    result = mil_lower.verify(right, package)
    assert (result.passed, result.unstirred) == (True, unstirred)
    assert not mil_lower.verify(wrong, package).passed


def test_a_damaged_package(tmp_path):
    package = saved(layers(), tmp_path)
    next(tmp_path.rglob("weight.bin")).write_bytes(b"short")
    with pytest.raises(InvalidError, match="damaged"):
        mil_lower.verify(layers(), package)


def test_fixed_inputs(tmp_path):
    model = parse("(float[3] x, float k) => (float[3] y) {y=Mul(x,k)}")
    package = saved(model, tmp_path, fix={"k": 2.5})
    assert mil_lower.verify(model, package, inputs={"x": noise(3), "k": 2.5}).passed
    with pytest.raises(InvalidError, match=r"fixed it at 2\.5"):
        mil_lower.verify(model, package, inputs={"x": noise(3), "k": 3})


def test_a_fault_that_shows_only_once_state_is_carried(tmp_path, shorter_runs):
    model = parse(RECURRENT, w=noise(8, 8) / 3)
    assert mil_lower.verify(model, saved(model, tmp_path, state={"h": "n"})).passed
    result = mil_lower.verify(model, saved(parse(RECURRENT, w=noise(8, 8)), tmp_path, state={"h": "n"}))
    assert blamed(result) == ("carry", "weights")


def test_a_decoder(tmp_path):
    tensors, name = tiny.weights(), "model.layers.1.mlp.up_proj"
    folders = [tmp_path / "same", tmp_path / "changed"]
    for folder, sign in zip(folders, (1, -1), strict=True):
        folder.mkdir()
        tiny.write(folder, tensors | {f"{name}.weight": sign * tensors[f"{name}.weight"]})
    package = saved(folders[0], tmp_path, context=16)
    assert mil_lower.verify(folders[0], package, kit=tmp_path / "kit", report=tmp_path / "r.html").passed
    result = mil_lower.verify(folders[1], package, inputs={"input_ids": [[1, 2, 3, 4, 5]]})
    assert result.cases[:4] == [
        f"sample 1, {call}" for call in ("prefill at 0", "decode at 2", "decode at 3", "decode at 4")
    ]
    assert {"frequent tokens, fill at 0", "frequent tokens, decode at 15"} <= set(result.cases)
    assert blamed(result) == (name, "weights")


def test_an_image_classifier(tmp_path):
    model = parse("(float[1,3,4,4] x) => (float[1,3] y) {p=GlobalAveragePool(x) y=Flatten(p)}")
    package = saved(model, tmp_path, images={"x": {"mean": 0.5, "std": 0.25}}, labels=["a", "b", "c"])
    assert mil_lower.verify(model, package, kit=tmp_path / "kit").outputs["y"].snr_db > 40


def test_plain_rounding_is_not_taken_for_a_fault(tmp_path):
    assert blamed(mil_lower.verify(layers(), saved(layers(), tmp_path), min_snr=75))[1] == "rounding"


def test_random_outputs_are_compared_only_without_noise(tmp_path):
    model = parse("(float[64] x, float k) => (float[64] y) {r=RandomNormalLike(x) s=Mul(r,k) y=Add(x,s)}")
    package = saved(model, tmp_path)
    noisy, quiet = (mil_lower.verify(model, package, inputs={"x": noise(64), "k": k}) for k in (1, 0))
    assert noisy.passed
    assert "no values were compared" in str(noisy)
    assert quiet.outputs["y"].snr_db > 60


def test_the_evaluator_stands_in_for_onnx_runtime(tmp_path):
    model = parse("(complex64[8] z) => (complex64[8] y) {y=mil_lower.Conjugate(z)}")
    result = mil_lower.verify(model, saved(model, tmp_path))
    assert (result.passed, result.reference) == (True, "the graph evaluator")
    assert "ONNX Runtime cannot load" in result.notes[0]


def test_a_package_that_coremltools_made(tmp_path):
    program = mb.program(input_specs=[mb.TensorSpec((2, 3))])(lambda data: mb.tanh(x=data, name="out"))
    ct.convert(program, convert_to="mlprogram", skip_model_load=True).save(str(tmp_path / "ct.mlpackage"))
    for op, passed in (("Tanh", True), ("Erf", False)):
        model = parse(f"(float[n,3] x) => (float[n,3] y) {{y={op}(x)}}")
        assert mil_lower.verify(model, tmp_path / "ct.mlpackage", report=tmp_path / "r.html").passed == passed


def test_exit_status_and_json(tmp_path):
    model, package, inputs = (str(tmp_path / name) for name in ("m.onnx", "m.mlpackage", "in.npz"))
    onnx.save(layers(400), model)
    np.savez(inputs, **X)

    def run(*arguments):
        done = CliRunner().invoke(cli, [*arguments, "--json"])
        return done.exit_code, json.loads(done.stdout)

    assert run("convert", model, "-o", package, "--inputs", inputs, "--precision", "fp16")[0] == 1
    assert run("convert", model, "-o", package, "--inputs", inputs, "--precision", "fp16", "--keep-failed")[0] == 0
    status, printed = run("verify", model, package)
    assert (status, printed["first_bad_node"]["node"]) == (1, "gate")
    assert run("convert", model, "-o", package, "--inputs", inputs, "--force")[0] == 0
    assert run("verify", model, package, "--inputs", inputs)[0] == 0
    assert run("verify", model, package, "--min-snr", "nan")[0] == 2
    assert run("verify", model, package, "--report", model)[0] == 2


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_probes_divide_no_integer_by_zero(tmp_path, op):
    model = parse(f"(int32[20] a, int32[20] b) => (int32[20] y) {{s=Mul(a,a) y={op}(s,b)}}")
    result = mil_lower.verify(model, saved(model, tmp_path))
    assert (result.passed, result.notes) == (True, [])
