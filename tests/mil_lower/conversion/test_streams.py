"""`convert(stream=...)`, and what `verify`, `pipeline` and `run` make of such a package."""

import json
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
from click.testing import CliRunner

import mil_lower
import mil_lower.graph
import mil_lower.graph as g
from mil_lower.cli.group import cli
from mil_lower.graph.streaming import layouts
from mil_lower.samples.recordings import speech
from tests.support import parse

RNG = np.random.default_rng(0)
# It looks ahead, halves the rate and doubles it again.
FILTER = parse(
    """(float[1, 1, t] x) => (float[1, 1, u] y) {
        a = Conv<pads = [3, 3], strides = [2]>(x, down, bias)  b = Tanh(a)
        y = ConvTranspose<pads = [1, 1], strides = [2]>(b, up)
    }""",
    down=RNG.normal(size=(4, 1, 7)).astype("float32"),
    bias=RNG.normal(size=4).astype("float32"),
    up=RNG.normal(size=(4, 1, 4)).astype("float32"),
)
# It is written for streaming: each frame is added to half of the last one's result.
ECHO = parse("""(float[1, 100] x, float[1, 100] past) => (float[1, 100] y, float[1, 1] peak, float[1, 100] present)
    <float half = {0.5}, int64[1] one = {1}> {
    faded = Mul(past, half)  y = Add(x, faded)  present = Identity(y)  peak = ReduceMax(x, one)
}""")


@pytest.fixture(scope="module", autouse=True)
def short_runs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mil_lower.samples.stream_probes._MOST_CALLS", 36)
        yield


@pytest.fixture(scope="module")
def summary(tmp_path_factory):
    path = tmp_path_factory.mktemp("stream") / "m.mlpackage"
    return mil_lower.convert(FILTER, path, stream={"t": 160}, sample_rate=16000)


def whole(samples):
    return onnxruntime.InferenceSession(FILTER.SerializeToString()).run(None, {"x": samples.reshape(1, 1, -1)})[0]


def command(*arguments):
    done = CliRunner().invoke(cli, [*map(str, arguments), "--json"])
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


run = partial(command, "run")


def test_the_summary_gives_the_delay_and_one_memory(summary):
    # Sample 1 is made from frame 1, whose window ends at sample 5. That comes with sample 4, in a chunk of even size.
    assert summary.to_dict()["stream"] == {"chunk": 160, "steps": {"y": 160}, "delay": {"y": 3}, "padding": "padding"}
    assert [one.name for one in summary.inputs] == ["x", "padding", "stream_memory"]
    assert (summary.states, summary.target, summary.precision) == ([], "iOS16", "fp16")
    assert "3 late (0.1875 ms)" in str(summary) and "ONNX Runtime on whole clips" in str(summary)


def test_predict_keeps_the_memories(summary):
    model, samples = mil_lower.load(summary.package), speech(800)
    got = np.concatenate([model.predict({"x": part[None, None]})["y"] for part in np.split(samples, 5)], -1)
    assert not got[..., :3].any()
    np.testing.assert_allclose(got[..., 3:], whole(samples)[..., :-3], atol=0.01)


@pytest.mark.parametrize("length", [1, 159, 480, 777])
def test_pieces_of_any_size_give_the_whole_clips_result(summary, length):
    pipeline, samples = mil_lower.pipeline(summary.package), speech(length)
    np.testing.assert_allclose(pipeline(samples)["y"], whole(samples), atol=0.01)
    parts = [part["y"] for part in pipeline.stream(np.split(samples, [0, 1, 170, 171, 600]))]
    np.testing.assert_array_equal(np.concatenate(parts, -1), pipeline(samples)["y"])


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview])
def test_bytes_are_a_file(summary, kind, tmp_path):
    soundfile.write(tmp_path / "a.wav", samples := speech(400), 16000, "FLOAT")
    got = mil_lower.pipeline(summary.package, runtime="simulator")(kind((tmp_path / "a.wav").read_bytes()))["y"]
    np.testing.assert_allclose(got, whole(samples), atol=0.02)


def test_integers_are_pcm_only_for_a_model_that_is_known_to_hear(summary, tmp_path):
    counts = np.int16(speech(400) * 2**14)
    np.testing.assert_allclose(
        mil_lower.pipeline(summary.package)(counts)["y"], whole(np.float32(counts / 2**15)), atol=0.01
    )
    sensor = mil_lower.convert(FILTER, tmp_path / "m.mlpackage", stream={"t": 160}, precision="fp32")
    with pytest.raises(mil_lower.InvalidError, match="may be PCM audio or plain numbers"):
        mil_lower.pipeline(sensor.package)(counts)


def test_a_session_takes_a_buffer_that_is_filled_again(summary):
    pipeline, samples, buffer = mil_lower.pipeline(summary.package), speech(400), np.zeros((1, 1, 100), "float32")
    session, parts = pipeline.open(), []
    for piece in np.split(samples, 4):
        buffer[...] = piece
        parts.append(session.push(buffer)["y"])
    assert [part.shape[-1] for part in parts] == [0, 157, 0, 160]
    np.testing.assert_allclose(np.concatenate([*parts, session.flush()["y"]], -1), whole(samples), atol=0.01)
    with pytest.raises(mil_lower.Error, match="has been flushed"):
        session.push(buffer)


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        (np.zeros((2, 3, 9)), r"expected \[1, 1, any\]"),
        (np.zeros(0), "has no steps"),
        (np.array([np.nan]), "NaN"),
        ({"z": np.zeros(9)}, "no input 'z'"),
        ("missing.wav", "no such file"),
        ({"raw": np.zeros(0), "sampling_rate": 16000}, "not samples by channels"),
        ({"raw": np.zeros((2, 3, 9)), "sampling_rate": 8000}, "not samples by channels"),
    ],
)
def test_bad_clips(summary, clip, message):
    with pytest.raises(mil_lower.Error, match=message):
        mil_lower.pipeline(summary.package)(clip)


def test_run_reads_and_writes_whole_files(summary, tmp_path):
    soundfile.write(tmp_path / "in.wav", samples := speech(5000), 16000, "FLOAT")
    brief = run(summary.package, "--inputs", tmp_path / "in.wav", "-o", tmp_path / "out.wav")["outputs"]["y"]
    written, rate = soundfile.read(tmp_path / "out.wav")
    assert (rate, brief["shape"], brief["max"]) == (16000, [1, 1, 5000], written.max())
    np.testing.assert_allclose(written, whole(samples)[0, 0], atol=0.01)
    np.save(tmp_path / "in.npy", samples[None, None])
    run(summary.package, "--inputs", tmp_path / "in.npy", "-o", tmp_path / "out.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["y"][0, 0], written)
    soundfile.write(tmp_path / "slow.flac", np.stack([samples] * 2, 1), 8000)
    assert np.shape(run(summary.package, "--inputs", tmp_path / "slow.flac")["answer"]["y"]) == (1, 1, 10000)


def test_run_keeps_an_input_that_is_named_from_the_home_folder(summary, tmp_path, monkeypatch):
    """zsh expands the tilde of -o, but not one after an equals sign."""
    monkeypatch.setenv("HOME", str(tmp_path))
    soundfile.write(file := tmp_path / "in.wav", speech(300), 16000)
    done = CliRunner().invoke(cli, ["run", str(summary.package), "--inputs", "x=~/in.wav", "-o", str(file)])
    assert done.exit_code == 2 and "holds the inputs" in done.output


def test_two_recordings_in_and_two_out(tmp_path, caplog):
    model = parse("(float[1, t] a, float[1, t] b) => (float[1, t] mid, float[1, t] side) {mid=Add(a,b) side=Sub(a,b)}")
    package = mil_lower.convert(model, tmp_path / "m.mlpackage", stream={"t": 64}, precision="fp32").package
    a, b = speech(600).reshape(2, 300)
    soundfile.write(tmp_path / "a.wav", np.stack([2 * a, 0 * a], 1), 8000, "FLOAT")
    soundfile.write(tmp_path / "b.wav", b, 8000, "FLOAT")
    inputs = [word for name in "ab" for word in ("--inputs", f"{name}={tmp_path / name}.wav")]
    said = CliRunner().invoke(cli, ["run", str(package), *inputs, "-o", str(tmp_path / "out.wav")]).output
    assert "a.wav: its 2 channels were averaged" in caplog.text and "stays at 8000 Hz" in caplog.text
    assert "out-side.wav" in said
    np.testing.assert_allclose(soundfile.read(tmp_path / "out.wav")[0], a + b, atol=1e-6)
    np.testing.assert_allclose(soundfile.read(tmp_path / "out-side.wav")[0], a - b, atol=1e-6)
    with pytest.raises(mil_lower.Error, match="300 of 'a', 200 of 'b'"):
        mil_lower.pipeline(package)({"a": a, "b": b[:200]})


def test_a_model_that_keeps_its_own_state_is_run_on_every_frame(tmp_path):
    package = mil_lower.convert(ECHO, tmp_path / "m.mlpackage", state={"past": "present"}, precision="fp32").package
    soundfile.write(tmp_path / "in.wav", samples := speech(250), 16000, "FLOAT")
    a, b, c = np.pad(samples, (0, 50)).reshape(3, 100)
    answer = run(package, "--inputs", tmp_path / "in.wav")["answer"]
    np.testing.assert_allclose(answer["y"][0], [*a, *(b + a / 2), *(c + b / 2 + a / 4)[:50]], atol=1e-6)
    np.testing.assert_allclose(answer["peak"], [[[frame.max()]] for frame in (a, b, c)])


def test_the_memory_can_be_a_state(tmp_path):
    onnx.save(FILTER, tmp_path / "m.onnx")
    flags = ["--stream", "t=8", "--cache", "state", "--precision", "fp32", "-o", tmp_path / "m.mlpackage"]
    made = command("convert", tmp_path / "m.onnx", *flags)
    assert [one["name"] for one in made["states"]] == ["stream_memory"]
    np.testing.assert_allclose(mil_lower.pipeline(made["package"])(speech(99))["y"], whole(speech(99)), atol=1e-5)


def test_a_stream_that_forgets_its_start_or_its_end_fails_against_the_whole_clip(tmp_path, monkeypatch):
    """The fault is in the pass, so the streamed graph has it too."""
    masked = layouts.Call.masked
    for side in ("start", "end"):

        def faulty(call, x, start, end, fill=0, side=side):
            return masked(call, x, **{"start": start, "end": end, side: False}, fill=fill)

        monkeypatch.setattr(layouts.Call, "masked", faulty)
        made = mil_lower.convert(FILTER, tmp_path / f"{side}.mlpackage", stream={"t": 8}, precision="fp16")
        assert not mil_lower.verify(FILTER, made.package).passed


def test_verify_takes_a_recording(summary, tmp_path):
    soundfile.write(tmp_path / "in.wav", speech(9000), 16000)
    found = mil_lower.verify(FILTER, summary.package, inputs=tmp_path / "in.wav", kit=tmp_path / "kit")
    assert found.passed and "Of sample 1, the first 5,760 of 9,000 steps were used." in found.notes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": {"t": 7}}, "Conv 'a'.* multiple of 2, such as --stream t=6 or --stream t=8"),
        ({"stream": {"time": 8}}, "no dim 'time'.*--shape"),
        ({"stream": {"t": 0}}, "expected a size"),
        ({"stream": {"t": "ten"}}, "expected a size"),
        ({"stream": 160}, "must map"),
        ({"stream": {"t": 8, "u": 8}}, "only one dim"),
        ({"stream": {"t": 8}, "dims": {"t": 64}}, "give a range"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(mil_lower.Error, match=message):
        mil_lower.convert(FILTER, tmp_path / "m.mlpackage", **options)


def test_a_running_sum_keeps_what_is_far_below_its_last_digit(tmp_path):
    """As after hours of audio, each chunk adds less than half of what fp32 can tell apart in the total."""
    graph = mil_lower.graph.Graph()
    graph.output("y", mil_lower.graph.cumsum(graph.input("x", "float32", (1, "t")), 1))
    x = np.concatenate([np.full(8, 2.0**14), np.full(1600, 2.0**-11)]).astype("float32")
    made = mil_lower.convert(graph, tmp_path / "m.mlpackage", stream={"t": 8})
    assert "speech, ending within a chunk, 13 steps" in made.verification.cases
    assert mil_lower.pipeline(made.package)(x)["y"][0, -1] == pytest.approx(x.sum(dtype=float), abs=2**-6)


@pytest.mark.slow
def test_a_running_sum_is_right_after_an_hour(tmp_path):
    graph = g.Graph()
    graph.output("y", g.cumsum(abs(graph.input("x", "float32", (1, "t"))), 1))
    mil_lower.convert(graph, tmp_path / "m.mlpackage", stream={"t": 16000})
    session, second = mil_lower.pipeline(tmp_path / "m.mlpackage").open(), speech(16000)
    for _ in range(3600):
        last = session.push({"x": second[None]})["y"]
    total = np.abs(second).cumsum(dtype=float)
    np.testing.assert_allclose(last[0], 3599 * total[-1] + total, rtol=1e-5)
