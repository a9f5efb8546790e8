"""What a release stored must open in every later one. Never regenerate a fixture: add one for a new format."""

import dataclasses
import json
import shutil
import typing
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

import mil_lower
from mil_lower import graph as g
from mil_lower.cli.group import cli
from mil_lower.compression.record import Compression
from mil_lower.package.manifest import FORMAT, Manifest
from mil_lower.package.stored_json import to_data
from mil_lower.samples import recordings, tensor_probes
from tests.converters.checkpoint import tiny
from tests.converters.hub.seq2seq.checkpoints import END
from tests.converters.hub.seq2seq.test_whisper import heard
from tests.mil_lower.memories.test_windows import IDS, MISTRAL, WANT, WINDOW
from tests.support import assert_close, complex_noise, parse

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")


@pytest.fixture(autouse=True)
def shorter_long_runs(monkeypatch):
    monkeypatch.setattr(tensor_probes, "_MOST_CALLS", 64)


def generated(package, ids, *flags):
    arguments = ["generate", str(package), "--ids", ",".join(map(str, ids)), "--runtime", "simulator", *flags]
    return [int(token) for token in CliRunner().invoke(cli, arguments).stdout.split(",")]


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


def test_its_recorded_options_still_verify_it(monkeypatch):
    monkeypatch.setattr(tensor_probes, "_MOST_CALLS", 256)
    inputs = {"a.z": complex_noise(2, 8), "keep": 5}
    result = mil_lower.verify(FORMAT_1 / "graph.onnx", FORMAT_1 / "model.mlpackage", inputs=inputs)
    # Its running total is plain fp16, which does not last.
    assert {name for name, found in result.outputs.items() if found.passed} >= {"spectrum", "any"}
    assert "a long run" in result.outputs["energy"].case


@pytest.mark.parametrize("length", [1, 66])
def test_a_decoder_with_only_prefill_and_decode_generates(length):
    ids = tiny.IDS[:length]
    new = generated(FORMAT_1 / "decoder.mlpackage", ids, "--max-tokens", "3")
    assert new == tiny.reference(tiny.weights(), ids + new[:2])[length - 1 :].argmax(-1).tolist()


def test_that_decoder_still_verifies_whatever_its_generation_settings_hold(tmp_path):
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 0}')
    assert mil_lower.verify(tiny.write(tmp_path), FORMAT_1 / "decoder.mlpackage", runtime="simulator").passed


@pytest.mark.parametrize("is_valid", [True, False])
def test_a_decoder_with_no_record_of_rules_follows_the_settings_that_it_holds(is_valid, tmp_path):
    second, best = np.argsort(tiny.reference(tiny.weights(), [5])[-1])[-2:].tolist()
    package = shutil.copytree(FORMAT_1 / "decoder.mlpackage", tmp_path / "decoder.mlpackage")
    (folder := package / "Data/mil-lower/tokenizer").mkdir(parents=True)
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [best] if is_valid else "all"}))
    assert generated(package, [5], "--max-tokens", "1") == [second if is_valid else best]


@pytest.mark.parametrize(("last", "agrees"), [("Reshape(s, rows)", True), ("Softmax<axis=0>(s)", False)])
def test_a_package_of_a_squeeze_that_is_now_refused_gets_a_verdict(last, agrees, tmp_path):
    def model(operands):
        text = f"(float[t,1,3] x) => (float[] y) {{s = Squeeze({operands})  y = {last}}}"
        return parse(text, middle=np.array([1]), rows=np.array([-1, 3]))

    mil_lower.convert(model("x, middle"), tmp_path / "m.mlpackage", dims={"t": "1..4"}, precision="fp32")
    assert mil_lower.verify(model("x"), tmp_path / "m.mlpackage", runtime="simulator").passed == agrees


def test_a_module_whose_integer_and_bool_buffers_were_recorded_as_floats_still_verifies():
    net = g.Graph()  # As the module is read.
    x, started = net.input("x", "float32", (2,)), net.state("buffers_started", "bool", (1,))
    count = g.where(started.reshape(()), net.state("count", "int64", ()), 4999) + 1
    seen = net.state("seen", "bool", (2,)) | (x > 0)
    net.output("output", x * g.cast(count, "float32") * g.cast(seen, "float32"))
    for name, value in {"count": count, "seen": seen, "buffers_started": np.array([True])}.items():
        net.update(name, value)
    assert mil_lower.verify(net, FORMAT_1 / "buffers.mlpackage", inputs={"x": [1, -2]}, runtime="simulator").passed


def test_a_package_of_format_2_keeps_its_state_exactly_and_checks_its_integers():
    model = mil_lower.load(FORMAT_2 / "model.mlpackage", runtime="simulator")
    model.predict({"x": [1e6, 1], "n": [0, 0]})
    got = model.predict({"x": [1, 2**-20], "n": [-3, 46340]})
    assert (got["sum"].tolist(), got["area"].tolist()) == ([1000001, 1 + 2**-20], [9, 46340**2])
    with pytest.raises(mil_lower.InvalidError, match="int32"):
        model.predict({"x": [0, 0], "n": [0, 46341]})


def test_it_verifies_to_the_goal_that_it_records():
    net = g.Graph()
    x, n = net.input("x", "float32", (2,)), net.input("n", "int64", (2,))
    net.update("total", total := net.state("total", "float32", (2,)) + x)
    net.output("sum", total)
    net.output("area", n * n)
    result = mil_lower.verify(net, FORMAT_2 / "model.mlpackage", runtime="simulator")
    assert (result.passed, result.min_snr) == (True, 50)


def test_a_decoder_of_format_2_follows_its_rules_and_verifies(tmp_path):
    ids = [5, 6, 7]
    for _ in range(4):  # Its max_new_tokens. It also has a repetition_penalty, and suppresses a token.
        scores = tiny.reference(tiny.weights(), ids)[-1]
        scores[ids] = np.minimum(scores[ids] / 1.5, scores[ids] * 1.5)
        scores[47] = -np.inf
        ids.append(int(scores.argmax()))
    assert generated(FORMAT_2 / "decoder.mlpackage", ids[:3]) == ids[3:]
    assert mil_lower.verify(tiny.write(tmp_path), FORMAT_2 / "decoder.mlpackage", runtime="simulator").passed


def test_a_folder_of_parts_with_rings_generates_and_verifies(tmp_path):
    (token,) = generated(FORMAT_2 / "parts", IDS[:200], "--max-tokens", "1")
    assert token == WANT[199].argmax()
    assert mil_lower.verify(tiny.write(tmp_path, sliding_window=WINDOW, **MISTRAL), FORMAT_2 / "parts").passed


def test_a_stream_of_format_2_filters_a_clip_and_verifies():
    taps = np.float32([[[1, -2, 3, 0.5, -1]]])
    model = parse("(float[1,1,t] x) => (float[1,1,t] y) {y = Conv<pads=[2,2]>(x, taps)}", taps=taps)
    clip, package = recordings.speech(999), FORMAT_2 / "stream.mlpackage"
    got = mil_lower.pipeline(package, runtime="simulator")(clip)["y"]
    rounding = 2**-10 * np.abs(taps).sum() * np.abs(clip).max()  # Of fp16, in the samples and in their sum.
    np.testing.assert_allclose(got.ravel(), np.correlate(clip, taps.ravel(), "same"), atol=rounding)
    assert mil_lower.verify(model, package, runtime="simulator").passed


def fields_of(kind, path=""):
    """A line for each field that can be stored, with the default that stands for it where it is left out."""
    parts = typing.get_args(kind)
    for part in parts:
        is_tagged = sum(map(dataclasses.is_dataclass, parts)) > 1
        yield from [path + f"({part.__name__})"] if is_tagged else []
        yield from fields_of(part, path + (f"({part.__name__})" if is_tagged else ""))
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        yield f"{path}.{field.name}" + ("" if default is dataclasses.MISSING else f" = {json.dumps(to_data(default))}")
        yield from fields_of(typing.get_type_hints(kind)[field.name], f"{path}.{field.name}")


def test_a_new_name_or_default_in_the_metadata_needs_a_new_format():
    stored = (FORMAT_1.with_name(f"format-{FORMAT}") / "fields.txt").read_text().splitlines()
    assert sorted([*fields_of(Manifest), *fields_of(Compression, ".compression")]) == stored


def test_each_of_several_models_of_format_1_keeps_its_own_options(tmp_path):
    colours, level = g.Graph(), g.Graph()
    colours.output("scores", g.mean(colours.input("photo", "float32", (1, 3, 8, 8)), axis=(2, 3)))
    level.output("level", g.mean(level.input("sound", "float32", (1, "t")) ** 2, axis=1))
    package = FORMAT_1 / "two.mlpackage"
    assert mil_lower.verify({"colours": colours, "level": level}, package, runtime="simulator").passed
    soundfile.write(tmp_path / "a.wav", np.resize([0.5, -0.5], 1600), 16000)  # Too high a tone for its 8,000 Hz.
    arguments = ["run", str(package), "--function", "level", "--inputs", str(tmp_path / "a.wav"), "--json"]
    assert json.loads(CliRunner().invoke(cli, arguments).stdout)["outputs"]["level"]["value"][0] < 0.01


@pytest.mark.torch
@pytest.mark.parametrize("name", ["bart", "whisper", "bert"])
def test_a_checkpoint_of_format_1_still_verifies(name):
    result = mil_lower.verify(FORMAT_1 / name, FORMAT_1 / f"{name}.mlpackage", runtime="simulator")
    assert result.passed, result


@pytest.mark.torch
@pytest.mark.parametrize("name", ["bert", "whisper", "parakeet", "vits", "sam", "llava"])
def test_a_checkpoint_of_format_2_still_verifies_and_has_its_task(name):
    checkpoint = FORMAT_1 / name if (FORMAT_1 / name).exists() else FORMAT_2 / name
    result = mil_lower.verify(checkpoint, package := FORMAT_2 / f"{name}.mlpackage", runtime="simulator")
    assert result.passed, result
    assert callable(mil_lower.pipeline(package, runtime="simulator"))


@pytest.mark.torch
def test_encoder_decoders_of_format_1_answer_as_transformers_does():
    import torch
    import transformers

    ids = transformers.AutoModelForSeq2SeqLM.from_pretrained(FORMAT_1 / "bart").generate(
        torch.tensor([[5, 9, 33]]), max_new_tokens=7, num_beams=1
    )
    assert generated(FORMAT_1 / "bart.mlpackage", [5, 9, 33], "--max-tokens", "7") == ids[0, 1:].tolist()
    audio = 0.5 * recordings.speech(12000)
    words = [f"w{token}" for token in heard(FORMAT_1 / "whisper", audio) if token < END]
    found = mil_lower.pipeline(FORMAT_1 / "whisper.mlpackage", runtime="simulator")(audio, max_new_tokens=20)
    assert found["text"].split() == words != []
