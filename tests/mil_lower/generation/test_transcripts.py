"""Silence, thresholds and fallback, with a decoder that follows a script. And subtitles."""

import zlib
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

import mil_lower
from mil_lower.cli.group import cli
from mil_lower.cli.subtitles import cues_of, save_subtitles
from mil_lower.graph.types import FLOAT32, Type
from mil_lower.samples.recordings import speech
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.data import Workflow
from mil_lower.workflow.doubts import Thresholds, compression_ratio, is_still
from mil_lower.workflow.interpreter import Interpreter, likeliest
from mil_lower.workflow.stages import Call, Generate, Reader, Timestamps, Windows
from mil_lower.workflow.windows import Transcription

RATE, END, START, ENGLISH, WELSH, NO_SPEECH, OFF = 16000, 20, 21, 22, 23, 24, 25
NOISE = np.random.default_rng(0).standard_normal(3 * RATE).astype(np.float32)
SPEECH, MARKS = speech(3 * RATE, start=0), Timestamps(OFF, RATE)
WHISPER = Path(__file__).parents[2] / "fixtures/format-1/whisper.mlpackage"


def transcription(script, attempts=(likeliest,), thresholds=None, marks=MARKS):
    """`script` gives the logits that are not 0, from the window and the tokens so far."""
    readers = [Reader("prefill", 1), Reader("decode", 1)]
    stage = Generate(readers, 40, 30, [END], start=[START], languages={"en": ENGLISH, "cy": WELSH} if marks else {})
    workflow, held = Workflow([Windows([Call("encode"), stage], marks)], {"audio": Audio(RATE)}), {"ids": []}

    def engine(function, inputs):
        if function == "encode":
            held["audio"] = inputs["audio"][0]
            return {}
        held["ids"][inputs["position"].item() :] = inputs["input_ids"][0]
        logits = script(held["audio"], held["ids"])
        return {"logits": np.float32([[[logits.get(token, 0) for token in range(30)]]])}

    types = {"encode": {"audio": Type(FLOAT32, (1, 3 * RATE))}, "prefill": {}, "decode": {}}
    return Transcription(Interpreter(workflow, types, engine), None, attempts, stage.rules, thresholds)


def saying(tokens, sureness=20, opening=None):
    def script(audio, ids):
        written = len([token for token in ids if not START <= token <= OFF])
        return (opening or {ENGLISH: 20}) if len(ids) == 1 else {[*tokens, END][written]: sureness}

    return script


def words(work, audio):
    return [segment.ids for segment in work.segments([audio])]


@pytest.mark.parametrize("audio", [NOISE * 0, NOISE * 1e-3, NOISE[:900] * 1e-5, NOISE * 0 + 0.1])
def test_silence_and_faint_noise_have_no_words_whatever_the_model_says(audio):
    assert words(transcription(saying([1])), audio) == []
    assert words(transcription(saying([1]), thresholds=Thresholds(no_speech_threshold=None)), audio) == [[1]]


@pytest.mark.parametrize("audio", [SPEECH * 1e-3, SPEECH * 0.01 + NOISE * 1e-3, SPEECH[12000:15000], NOISE / 10])
def test_quiet_or_noisy_speech_and_loud_noise_are_left_to_the_model(audio):
    assert not is_still(audio, RATE)


def test_a_window_in_which_the_model_doubts_speech_is_skipped_if_steady_or_unlikely():
    doubt = {NO_SPEECH: 20, ENGLISH: 18}
    assert words(transcription(saying([1], opening=doubt)), NOISE / 10) == []
    assert words(transcription(saying([1], 2, doubt)), SPEECH) == []
    assert words(transcription(saying([1], opening=doubt)), SPEECH) == [[1]]


def test_a_moment_of_faint_noise_after_the_last_window_has_no_words():
    def script(audio, ids):
        opening = None if audio[RATE:].any() else {NO_SPEECH: 20, ENGLISH: 18}
        return saying([OFF + 1, 1, OFF + 4], opening=opening)(audio, ids)

    assert words(transcription(script), np.r_[SPEECH, NOISE[:3200] * 1e-3]) == [[1]]
    assert words(transcription(script), np.r_[SPEECH, SPEECH[12000:15200]]) == [[1], [1]]


def test_words_that_start_at_the_end_of_a_skipped_window_are_heard_in_the_next():
    heard = []

    def script(audio, ids):
        if (count := np.count_nonzero(audio)) < RATE:
            return saying([OFF + 1, 2, 3, 4, OFF + 4], 1.5, {NO_SPEECH: 20, ENGLISH: 18})(audio, ids)
        heard.append(count)
        return saying([OFF + 1, 1, OFF + 4])(audio, ids)

    said = SPEECH[8000:40000] + 1e-6
    assert words(transcription(script), np.r_[np.zeros(40000), said]) == [[1]]
    assert set(heard) == {len(said)}


def test_max_new_tokens_is_for_each_window_and_a_cut_is_reported(caplog):
    """The call has the form that Whisper's model cards show. This random model never ends a window by itself."""
    transcribe = mil_lower.pipeline(WHISPER, runtime="simulator")
    audio = speech(3 * transcribe.interpreter.input_type("audio").shape[1])
    options = {"max_new_tokens": 3, "num_beams": 1, "temperature": 0, "no_speech_threshold": None}
    chunks = transcribe(audio, generate_kwargs=options | {"return_timestamps": True})["chunks"]
    assert len(chunks) == 3 and "a window filled its 3 max_new_tokens" in caplog.text
    assert transcribe(audio, return_timestamps=True, max_tokens=3, **options)["chunks"] == chunks[:1]


def test_the_language_is_that_of_the_first_words():
    def script(audio, ids):
        is_noise = abs(audio[: RATE // 100]).mean() > 0.05
        return saying([OFF + 1, 1, OFF + 4], opening={NO_SPEECH: 20, WELSH: 18} if is_noise else None)(audio, ids)

    work = transcription(script)
    found = list(work.segments([NOISE / 10, SPEECH]))
    assert work.language == "en" and [(one.start, one.end, one.ids) for one in found] == [(3, 6, [1])]


def test_a_segment_in_a_pause_is_dropped():
    work = transcription(saying([OFF + 1, 1, OFF + 2, OFF + 2, 2, OFF + 4]))
    assert [one.ids for one in work.segments([SPEECH[8000:24000], np.zeros(2 * RATE)], timestamps=True)] == [[1]]


def test_a_loop_is_decoded_again_and_kept_if_nothing_is_better():
    def stopping(scores, ids):
        return END if len(ids) == 5 else likeliest(scores, ids)

    def script(audio, ids):
        return saying([1, 2] * 12)(audio, ids) | ({END: 19} if len(ids) == 5 else {})

    assert words(transcription(script, [likeliest, stopping, None]), SPEECH) == [[1, 2]]
    assert words(transcription(script, [likeliest, lambda scores, ids: END]), SPEECH) == [[1, 2] * 12]


def test_without_timestamps_windows_end_in_pauses():
    audio = np.tile(NOISE / 10, 2)
    audio[40000:43200] = audio[80000:83200] = 0
    ends = [
        one.end * RATE for one in transcription(lambda audio, ids: {END: 1}, marks=None).segments(np.split(audio, 96))
    ]
    assert 40000 < ends[0] < 43200 and 80000 < ends[1] < 83200 and ends[2:] == [len(audio)]


@pytest.mark.parametrize("repeats", [0, 1, 2, 5, 20])
def test_the_compression_ratio_is_near_zlibs(repeats):
    tokens = np.random.default_rng(0).integers(50000, size=40).tolist()
    data = np.array(tokens := tokens + tokens[-8:] * repeats, "<u2").tobytes()
    assert compression_ratio(tokens) == pytest.approx(len(data) / len(zlib.compress(data)), rel=0.1)


def test_words_become_subtitles(tmp_path):
    timed = [("Is", 0, 0.2), ("a<b?", 0.2, 0.5), ("Yes", 0.6, 1), ("later", 3661, 3661.0006)]
    cues = cues_of([{"text": text, "timestamp": times} for text, *times in timed], are_words=True)
    for name in ("a.srt", "a.vtt"):
        save_subtitles(tmp_path / name, cues)
    assert (tmp_path / "a.srt").read_text() == (
        "1\n00:00:00,000 --> 00:00:00,500\nIs a<b?\n\n2\n00:00:00,600 --> 00:00:01,000\nYes\n\n"
        "3\n01:01:01,000 --> 01:01:01,001\nlater\n\n"
    )
    assert (tmp_path / "a.vtt").read_text().startswith("WEBVTT\n\n00:00:00.000 --> 00:00:00.500\nIs a&lt;b?\n\n")


def test_run_and_generate_write_the_same_subtitles(tmp_path):
    soundfile.write(clip := tmp_path / "a.wav", speech(12000), RATE)
    for command, flag in (("run", "--inputs"), ("generate", "--audio")):
        flags = [flag, clip, "-o", tmp_path / f"{command}.srt", "--task", "translate", "--max-tokens", 6]
        done = CliRunner().invoke(cli, list(map(str, [command, WHISPER, "--runtime", "simulator", *flags])))
        assert done.exit_code == 0, done.output
    assert " --> 00:00:00," in (text := (tmp_path / "run.srt").read_text())
    assert (tmp_path / "generate.srt").read_text() == text
