"""ONNX Runtime as the reference, with the weights left in their files."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from mil_lower.converters.onnx_import import mapped_weights
from mil_lower.converters.onnx_import.source import read_onnx
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Request
from mil_lower.graph.errors import InvalidError

RANDOM = np.random.default_rng(0)
TABLE, BIAS, SHIFT = (RANDOM.integers(-3, 4, shape).astype(np.float32) for shape in [(20000, 16), 1, 20000])
IDS = np.array([5, 1999])
WANT = TABLE[IDS] @ TABLE.T + BIAS + SHIFT
STEPS = [Step("probe", "main", {"ids": IDS})]


def save(path, outputs="float[2, 20000] y", **options):
    """A large table that is read twice, a bias too small to be mapped, and a large Constant node."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        tied (int64[2] ids) => ({outputs}) {{
            rows = Gather(table, ids)  head = Transpose(table)  scores = MatMul(rows, head)
            shift = Constant<value = float {{0}}>()  biased = Add(scores, bias)  y = Add(biased, shift)
        }}
    """)
    model.graph.initializer.extend([numpy_helper.from_array(TABLE, "table"), numpy_helper.from_array(BIAS, "bias")])
    model.graph.node[3].attribute[0].t.CopyFrom(numpy_helper.from_array(SHIFT))
    onnx.save(model, path, **options)
    return path


def reference_of(path):
    reference = read_onnx(path, Request()).open_reference()
    assert reference.name == "ONNX Runtime", reference.notes
    return reference


@pytest.mark.parametrize("external", [False, True])
def test_weights_are_read_where_they_lie(tmp_path, monkeypatch, external):
    monkeypatch.setattr(mapped_weights, "_RESIDENT_BYTES", 0)
    reference = reference_of(save(tmp_path / "m.onnx", save_as_external_data=external, convert_attribute=True))
    for outputs in reference.run(STEPS * 2):
        np.testing.assert_array_equal(outputs["y"], WANT)
    assert reference._model.ByteSize() < TABLE.nbytes / 100


def test_a_transposed_weight_that_has_another_reader_stays(tmp_path):
    (outputs,) = reference_of(save(tmp_path / "m.onnx", "float[2, 20000] y, float[16, 20000] head")).run(STEPS)
    np.testing.assert_array_equal(outputs["head"], TABLE.T)


def test_files_may_be_links_into_another_folder_as_in_a_hugging_face_cache(tmp_path):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    save(blobs / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0, convert_attribute=True)
    for name in ("m.onnx", "m.data"):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / f"blob-{name}"))
    np.testing.assert_array_equal(next(reference_of(snapshot / "m.onnx").run(STEPS))["y"], WANT)


def test_a_file_that_was_cut_short_meanwhile_is_refused(tmp_path):
    reference = reference_of(path := save(tmp_path / "m.onnx"))
    os.truncate(path, 100)
    with pytest.raises(InvalidError, match="has changed since it was read"):
        next(reference.run(STEPS))


def test_a_session_is_opened_once_for_each_set_of_names(tmp_path, monkeypatch):
    reference, opened, seen = reference_of(save(tmp_path / "m.onnx")), [], {}
    session = onnxruntime.InferenceSession
    monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *given: opened.append(1) or session(*given))
    for names in (["rows", "scores"], ["y"], ["scores", "rows"]):
        list(reference.run(STEPS, names, seen.__setitem__))
    assert len(opened) == 1
    np.testing.assert_array_equal(seen["scores"], TABLE[IDS] @ TABLE.T)


@pytest.mark.parametrize("shape", [(16,), (2, 3, 16)])
def test_a_weight_that_is_also_listed_as_an_input_and_read_in_a_branch(tmp_path, shape):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 20]>
        listed (float{list(shape)} x, bool c, float[20000, 16] table) => (float[] y, float z) {{
            head = Transpose<perm = [1, 0]>(table)  y = MatMul(x, head)
            z = If(c) <then_branch = a () => (float m) {{m = ReduceMax<keepdims = 0>(table)}},
                       else_branch = b () => (float n) {{n = ReduceMin<keepdims = 0>(table)}}>
        }}
    """)
    model.graph.initializer.append(numpy_helper.from_array(TABLE, "table"))
    onnx.save(model, tmp_path / "m.onnx")
    x = RANDOM.integers(-3, 4, shape).astype(np.float32)
    (outputs,) = reference_of(tmp_path / "m.onnx").run([Step("probe", "main", {"x": x, "c": np.array(True)})])
    np.testing.assert_array_equal(outputs["y"], x @ TABLE.T, strict=True)
    assert outputs["z"] == 3
