"""ONNX's own node tests, converted, reopened from disk and simulated.

Left out are those whose inputs or outputs Core ML cannot carry, random ones, and the expanded forms of functions.
"""

import warnings

import numpy as np
import onnx
import pytest

import mil_lower
from mil_lower.graph.types import DTYPES
from tests.converters.known_misses import BEYOND_FP32, REFUSED
from tests.support import converted

# Inputs that the tests feed at run time, but that exporters write as constants.
SETTINGS = {
    *("axes", "axis", "starts", "ends", "steps", "pads", "split", "repeats", "shape", "depth", "K", "k", "roi"),
    *("scales", "sizes", "size", "dft_length", "frame_step", "frame_length", "window", "output_shape", "image_shape"),
    *("block_shape", "max_output_boxes_per_class", "iou_threshold", "score_threshold", "ratio", "training_mode"),
    *("constant_value", "W", "R", "P", "w"),
}
ONLY_SETTINGS = {"ConstantOfShape", "Range", "MelWeightMatrix"}
BIASED = {"Conv", "ConvTranspose", "RNN", "GRU", "LSTM"}
NOT_COMPARABLE = {"Bernoulli", "RandomUniformLike", "ImageDecoder", "BitCast"}


def arrays(values, data):
    found = [onnx.numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item for item in data]
    return {
        value.name: np.asarray(a) if isinstance(a, np.generic) else a for value, a in zip(values, found, strict=True)
    }


def is_carried(array):
    if not isinstance(array, np.ndarray) or array.dtype not in DTYPES or not array.size or array.ndim > 5:
        return False
    return array.dtype.kind not in "iu" or np.array_equal(array, array.astype(np.int32))


def settings_of(model):
    node = model.graph.node[0]
    version = next(entry.version for entry in model.opset_import if entry.domain == node.domain)
    formals = [formal.name for formal in onnx.defs.get_schema(node.op_type, version, node.domain).inputs]
    return {
        name
        for name, formal in zip(node.input, formals, strict=False)
        if node.op_type in ONLY_SETTINGS or formal in SETTINGS or (formal == "B" and node.op_type in BIASED)
    }


def collect():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tests = collect_testcases(None)
    for test in tests:
        graph, node = test.model.graph, test.model.graph.node[0]
        if "expanded" in test.name or "training" in test.name or node.op_type in NOT_COMPARABLE:
            continue
        if node.domain not in ("", "ai.onnx.preview"):
            continue
        given, want = arrays(graph.input, test.data_sets[0][0]), arrays(graph.output, test.data_sets[0][1])
        fixed = settings_of(test.model) & set(given)
        feeds = {name: array for name, array in given.items() if name not in fixed}
        if all(map(is_carried, [*feeds.values(), *want.values()])):
            graph.initializer.extend(onnx.numpy_helper.from_array(given[name], name) for name in sorted(fixed))
            marks = [pytest.mark.xfail(raises=AssertionError, reason="beyond fp32")] * (test.name in BEYOND_FP32)
            yield pytest.param(test, feeds, want, id=test.name, marks=marks)


TESTS = list(collect())


@pytest.mark.parametrize(("test", "feeds", "want"), TESTS)
def test_node(test, feeds, want):
    def run():
        return converted(test.model, feeds, shapes={name: array.shape for name, array in feeds.items()})[1]

    if test.name in REFUSED:
        with pytest.raises(mil_lower.UnsupportedError, match=REFUSED[test.name]):
            run()
        return
    got = run()
    half = any(array.dtype == np.float16 for array in [*feeds.values(), *want.values()])
    for name, expected in want.items():
        assert (got[name].dtype, got[name].shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(got[name], expected)
            continue
        # The tests' own absolute tolerance, 1e-7, is below fp32's rounding of their larger values.
        scale = max(1, *(float(np.abs(a[np.isfinite(a)]).max(initial=0)) for a in want.values()))
        rtol, atol = (5e-3, 2e-3) if half else (max(test.rtol, 1e-3), max(test.atol, min(2e-6 * scale, 1e-2)))
        np.testing.assert_allclose(got[name], expected, rtol, atol)


def test_the_known_misses_are_real_tests():
    assert {*REFUSED, *BEYOND_FP32} <= {param.id for param in TESTS}
