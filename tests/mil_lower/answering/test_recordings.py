"""Recordings in each form, their windows, and a classifier that is no checkpoint."""

import io
import json
from enum import Enum

import numpy as np
import onnx
import pytest
import soundfile
from click.testing import CliRunner

import mil_lower
from mil_lower.answering.listening import pieces_of, samples_of
from mil_lower.answering.spelling import letters_of, text_of_letters, words_of
from mil_lower.cli.group import cli
from mil_lower.workflow.audio import Audio, Letters
from mil_lower.workflow.overlaps import overlapping
from mil_lower.workflow.stages import Frames

SAMPLES = np.float32([0.5, -0.25, 0, -1])


def wav(samples, rate=8000):
    soundfile.write(file := io.BytesIO(), samples, rate, format="WAV")
    return file.getvalue()


@pytest.mark.parametrize(
    "given",
    [
        SAMPLES.astype(np.float64),
        np.int16([16384, -8192, 0, -32768]),
        np.uint8([192, 96, 128, 0]),
        SAMPLES[None],
        np.stack([SAMPLES * 2, SAMPLES * 0]),
        np.stack([SAMPLES * 2, SAMPLES * 0], 1),
        {"raw": SAMPLES, "sampling_rate": 8000},
        {"array": SAMPLES.tolist(), "sampling_rate": np.int64(8000), "path": None},
        pytest.param(wav(SAMPLES), id="bytes"),
    ],
)
def test_forms(given):
    assert samples_of(given, 8000).tolist() == SAMPLES.tolist()


@pytest.mark.torch
def test_a_tensor():
    import torch

    assert samples_of(torch.tensor(SAMPLES, requires_grad=True).bfloat16(), 8000).tolist() == SAMPLES.tolist()


def test_another_rate():
    tone = {rate: np.sin(np.arange(rate) * (2 * np.pi * 100 / rate)) for rate in (8000, 44100)}
    got = samples_of({"raw": tone[44100], "sampling_rate": 44100}, 8000)
    np.testing.assert_allclose(got[100:-100], tone[8000][100:-100], atol=1e-4)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("https://example.invalid/talk.wav", "fetches nothing"),
        ("missing.wav", "no such file"),
        (b"not audio", "it is not WAV"),
        (None, "not NoneType"),
        (np.zeros(0), "no samples"),
        (np.float32([0, np.nan]), "NaN"),
        (np.int64([1, 2]), "full scale of int64"),
        (np.zeros((3, 100)), "not one channel or two"),
        ({"raw": SAMPLES}, "'sampling_rate'"),
        ({"raw": SAMPLES, "sampling_rate": 0}, "sampling_rate is 0"),
        ({"raw": SAMPLES, "sampling_rate": 8000, "stride": (1, 1)}, "stride_length_s"),
    ],
)
def test_bad_audio(given, message):
    with pytest.raises(mil_lower.InvalidError, match=message):
        samples_of(given, 8000)


def test_floats_at_the_scale_of_integers_get_a_warning(caplog):
    samples_of(np.float32([0.5, -1.5]), 8000), samples_of(np.int16([5, -9000]), 8000)
    assert not caplog.text
    samples_of(np.float32([5, -9000]), 8000)
    assert "reaches 9000, but floats are read as -1..1" in caplog.text


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_a_microphones_raw_bytes_are_not_taken_for_8_bit_samples(kind):
    with pytest.raises(mil_lower.InvalidError, match="bytes do not say how"):
        list(pieces_of(iter([kind(np.arange(9, dtype=np.int16).tobytes())]), 8000))


@pytest.mark.parametrize(("left", "right"), [(0, 0), (2, 2), (0, 3), (4, 1)])
@pytest.mark.parametrize("span", [1, 5, 9])
def test_windows_give_each_frame_once(span, left, right):
    def starts(window):
        return np.pad(window, (0, 32 - len(window)), constant_values=-1)[: 32 - span + 1 : 4]

    for total in range(span, 120):
        for pieces in (1, 7, total):
            stream = overlapping(starts, Audio(8000), Frames(span, 4), 8, left, right)
            got = np.concatenate(list(stream.of(np.array_split(np.arange(total), pieces))))
            assert got.tolist() == list(range(0, total - span + 1, 4))


def test_a_blank_parts_a_double_letter():
    meaning = Letters(["", " ", "A", "L"], lower=True)
    letters = letters_of([1, 2, 2, 3, 0, 3, 3, 1, 0, 1, 2, 0], meaning)
    assert text_of_letters(letters, meaning) == "all  a"
    assert words_of(letters, meaning) == [("ALL", 1, 7), ("A", 10, 11)]


def mean_and_peak(folder, shape, **options):
    text = f"""<ir_version: 8, opset_import: ["": 17]> g (float{shape} audio) => (float[1,2] logits) {{
        row = Flatten(audio) mean = ReduceMean<axes=[1]>(row) peak = ReduceMax<axes=[1]>(row)
        logits = Concat<axis=1>(mean, peak) }}"""
    model = onnx.parser.parse_model(text)
    return mil_lower.convert(model, folder / "m.mlpackage", precision="fp32", sample_rate=8000, **options).package


@pytest.mark.parametrize("shape", [[1, 400], [1, 400, 1]])
def test_an_onnx_classifier_takes_the_mean_of_whole_windows(tmp_path, shape):
    classify = mil_lower.pipeline(mean_and_peak(tmp_path, shape, labels=["mean", "peak"]), "simulator")
    ramp = np.arange(1000) / 1000  # The windows start at 0, 300 and 600.
    want = [{"label": "peak", "score": pytest.approx(0.699)}, {"label": "mean", "score": pytest.approx(0.4995)}]
    assert classify(ramp, function_to_apply="none") == want
    assert classify(ramp, function_to_apply=Enum("ClassificationFunction", {"NONE": "none"}).NONE) == want
    assert classify([ramp], top_k=1) == [[{"label": "peak", "score": pytest.approx(1 / (1 + np.exp(-0.1995)))}]]


@pytest.mark.parametrize("labels", [["mean", "peak"], None])
def test_run_answers_if_there_are_labels(tmp_path, labels):
    (talk := tmp_path / "talk.wav").write_bytes(wav(np.resize(SAMPLES, 400)))
    package = mean_and_peak(tmp_path, [1, 400], labels=labels)
    found = json.loads(CliRunner().invoke(cli, ["run", str(package), "--inputs", str(talk), "--json"]).stdout)
    assert found["outputs"]["logits"]["value"] == [[-0.1875, 0.5]]
    assert [one["label"] for one in found.get("answer", [])] == (labels or [])[::-1]
