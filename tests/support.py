"""What many tests share: small ONNX models from text, ONNX Runtime as a reference, and convert-run-compare."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import mil_lower

TOLERANCE = {"fp32": 2e-5, "fp16": 1e-2}  # Relative to the largest expected magnitude.


def f32(*values):
    return np.array(values, np.float32)


def i32(*values):
    return np.array(values, np.int32)


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def complex_noise(*shape, seed=0):
    return np.asarray(noise(*shape, seed=seed) + 1j * noise(*shape, seed=seed + 1000), np.complex64)


def parse(text, opset=20, **initializers):
    """A model from the text of its graph: "(float[2] x) => (float[2] y) {y = Relu(x)}"."""
    head = f'<ir_version: 10, opset_import: ["": {opset}, "mil_lower": 1, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{head} g {text}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(a), n) for n, a in initializers.items())
    return model


def onnx_runtime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(
        model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model), options
    )
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feeds), strict=True))


def converted(model, *feeds, precision="fp32", **options):
    """Convert once, reopen from disk and simulate. Returns the summary, then the outputs for each set of feeds."""
    with tempfile.TemporaryDirectory() as folder:
        summary = mil_lower.convert(model, Path(folder) / "m.mlpackage", precision=precision, **options)
        loaded = mil_lower.load(summary.package, runtime="simulator")
        return summary, *[loaded.predict(given) for given in feeds]


def assert_close(got, want, tolerance=TOLERANCE["fp32"]):
    got, want = np.asarray(got), np.asarray(want)
    assert got.shape == want.shape
    if want.dtype.kind in "biu":
        np.testing.assert_array_equal(got, want)
    else:
        scale = np.abs(want[np.isfinite(want)]).max(initial=0)
        np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * float(scale))


def assert_matches_onnx_runtime(model, *feeds, precision="fp32", **options):
    summary, *results = converted(model, *feeds, precision=precision, **options)
    for given, got in zip(feeds, results, strict=True):
        for name, want in onnx_runtime(model, given).items():
            assert got[name].dtype == want.dtype
            assert_close(got[name], want, TOLERANCE[precision])
    return summary


def snr_db(got, want):
    want = np.asarray(want, np.complex128)
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.sum(np.abs(want) ** 2) / np.sum(np.abs(got - want) ** 2))
