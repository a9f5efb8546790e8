"""Generating and chatting through `mil_lower.pipeline`."""

import itertools
import json
from pathlib import Path

import pytest
from click.testing import CliRunner

import mil_lower
from mil_lower.answering.task import text_of
from mil_lower.cli.group import cli
from mil_lower.runtime.model import Model
from mil_lower.samples import recordings
from tests.converters.checkpoint import tiny
from tests.converters.hub.seq2seq.checkpoints import text_model, whisper
from tests.converters.hub.tiny import library
from tests.mil_lower.generation.vocabularies import ASSISTANT, END, USER, continuation, words, write_tokenizer

CHAT = [{"role": "user", "content": "w3"}]


def spelled(ids):
    return "".join(f" w{token}" for token in ids if token < 66)


@pytest.fixture
def pipe(package):
    return mil_lower.pipeline(package, runtime="simulator")


def test_a_text_is_continued(pipe):
    new = spelled(continuation([4, 9, 7], 5))
    assert pipe("w4 w9 w7", max_new_tokens=5) == [{"generated_text": f"w4 w9 w7{new}"}]
    assert pipe(["w4 w9 w7"] * 2, max_length=8, return_full_text=False) == [[{"generated_text": new}]] * 2
    assert "".join(pipe.stream("w4 w9 w7", max_new_tokens=5)) == new


def test_a_chat_gets_one_more_message_or_the_rest_of_its_last(pipe):
    reply = spelled(continuation([USER, 3, END, ASSISTANT], 3, END)).lstrip()
    assert pipe(CHAT, max_new_tokens=3) == [{"generated_text": [*CHAT, {"role": "assistant", "content": reply}]}]
    begun, rest = [*CHAT, {"role": "assistant", "content": "w8"}], continuation([USER, 3, END, ASSISTANT, 8], 3, END)
    assert pipe(begun, max_new_tokens=3)[0]["generated_text"][-1]["content"] == f"w8{spelled(rest)}"


def test_a_stream_computes_only_what_is_asked_for(pipe, monkeypatch):
    calls, predict = [], Model.predict
    monkeypatch.setattr(Model, "predict", lambda *a, **k: calls.append(k["function"]) or predict(*a, **k))
    assert len(list(itertools.islice(pipe.stream("w4 w9 w7", suppress_tokens=[66, 67, 68, 69]), 2))) == 2
    assert calls == ["fill", "decode", "decode"]


def test_options_of_a_call(pipe):
    first, second, *_ = continuation([4, 9, 7], 3)
    assert pipe("w4 w9 w7", eos_token_id=second, return_full_text=False)[0]["generated_text"] == spelled(
        [first, second]
    )
    drawn = [pipe("w4", do_sample=True, seed=seed, max_new_tokens=9) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2]


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("w1", {"num_beams": 4}, "only one sequence"),
        ("w1", {"max_tokens": 4}, "no option 'max_tokens'"),
        ("w1", {"max_new_tokens": "four"}, "max_new_tokens"),
        ("w1", {"temperature": -1}, "temperature"),
        ("w1 w2 w3", {"max_length": 3}, "the first 3 tokens fill"),
        (CHAT, {"max_length": 2}, "the first 4 tokens fill"),
        ("w1", {"language": "fr"}, "for translators"),
        ("", {}, "no tokens"),
        ("w1" + " w1" * 80, {}, "context is 70"),
        (5, {}, "must be a text"),
        ([{"text": "w1"}], {}, "a role and a content"),
    ],
)
def test_a_bad_call(pipe, prompt, options, message):
    with pytest.raises(mil_lower.InvalidError, match=message):
        pipe(prompt, **options)


def test_run_prints_the_answer(package):
    done = CliRunner().invoke(cli, ["run", str(package), "--text", "w4 w9", "--max-tokens", "3", "--json"])
    assert json.loads(done.stdout)["answer"] == [{"generated_text": f"w4 w9{spelled(continuation([4, 9], 3))}"}]


def test_run_takes_a_limit_of_no_tokens(package):
    done = CliRunner().invoke(cli, ["run", str(package), "--text", "w4 w9", "--max-tokens", "0", "--json"])
    assert json.loads(done.stdout)["answer"] == [{"generated_text": "w4 w9"}]


def test_run_reads_all_of_a_long_file(tmp_path):
    (file := tmp_path / "long.txt").write_text(text := "w4 " * 2**19 + "w9")
    assert list(map(len, text_of([], str(file), most=1))) == [len(text)]


def test_run_saves_no_empty_file(package, tmp_path):
    out = tmp_path / "out.npz"
    done = CliRunner().invoke(cli, ["run", str(package), "--text", "w4", "--max-tokens", "1", "-o", str(out)])
    assert (done.exit_code, out.exists()) == (2, False) and "no arrays to save" in done.output


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"language": 5}, "no language '5'"),
        ({"generate_kwargs": "fr"}, "not a mapping"),
        ({"generate_kwargs": {"max_length": 3}}, "max_length does not apply"),
        ({"stop_strings": ["w12"]}, "stop_strings does not apply"),
    ],
)
def test_a_bad_call_for_a_transcript(options, message):
    pipe = mil_lower.pipeline(Path(__file__).parents[2] / "fixtures/format-1/whisper.mlpackage", runtime="simulator")
    with pytest.raises(mil_lower.InvalidError, match=message):
        pipe(recordings.speech(4000), **options)


@pytest.mark.torch
def test_calls_and_streamers_are_those_of_transformers(tmp_path):
    folder = write_tokenizer(tiny.write(tmp_path), tokenizer_class="PreTrainedTokenizerFast", eos_token="</s>")
    ours = mil_lower.pipeline(mil_lower.convert(folder, tmp_path / "m.mlpackage", context=32).package)
    theirs = library().pipeline("text-generation", str(folder))
    options = {"do_sample": False, "max_new_tokens": 6, "repetition_penalty": 1.4, "eos_token_id": END}
    assert ours(CHAT, **options) == theirs(CHAT, **options)
    streamers = [library().TextIteratorStreamer(theirs.tokenizer, skip_prompt=True) for _ in range(2)]
    for call, streamer in zip((ours, theirs), streamers, strict=True):
        call("w4 w9", streamer=streamer, **options)
    assert list(streamers[0]) == list(streamers[1]) != []


@pytest.mark.torch
def test_an_encoder_decoder_answers(tmp_path):
    folder = text_model(tmp_path, "T5ForConditionalGeneration")
    pipe = mil_lower.pipeline(mil_lower.convert(folder, tmp_path / "m.mlpackage", context=8, precision="fp32").package)
    model = library().AutoModelForSeq2SeqLM.from_pretrained(folder)

    def want(*prompt):
        ids = model.generate(library("torch").tensor([prompt]), max_new_tokens=5)[0].tolist()
        return words().decode([n for n in ids if n < 40])

    assert pipe("w5 w9", max_new_tokens=5) == [{"generated_text": want(5, 9)}]
    # Two streams that take turns share one encoder.
    streams = [pipe.stream(text, max_new_tokens=5) for text in ("w5 w9", "w21 w7 w30")]
    texts = ["".join(pieces) for pieces in zip(*itertools.zip_longest(*streams, fillvalue=""), strict=True)]
    assert texts == [want(5, 9), want(21, 7, 30)] and texts[0] != texts[1]


@pytest.mark.torch
def test_whisper_translates_and_times_its_segments(tmp_path):
    folder, audio = whisper(tmp_path), 0.5 * recordings.speech(12000)
    pipe = mil_lower.pipeline(mil_lower.convert(folder, tmp_path / "m.mlpackage", precision="fp32").package)
    features = library().AutoFeatureExtractor.from_pretrained(folder)(audio, return_tensors="pt").input_features
    model, options = library().WhisperForConditionalGeneration.from_pretrained(folder), {"language": "fr"}
    for task in ("transcribe", "translate"):
        ids = model.generate(features, task=task, force_unique_generate_call=True, **options)[0].tolist()
        found = pipe(audio, generate_kwargs=options | {"task": task}, max_new_tokens=20)
        assert found["text"].split() == [f"w{token}" for token in ids if token < 40]
    times = [time for chunk in pipe(audio, return_timestamps=True)["chunks"] for time in chunk["timestamp"]]
    assert times == sorted(times) != [] and times[-1] <= 0.75
