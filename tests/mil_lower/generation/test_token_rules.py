"""A checkpoint's rules for the next token, and Whisper's timestamps."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import mil_lower
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.generation import generation_notes, generation_settings, read_rules
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.generation.sampling import Sampling
from mil_lower.generation.text import StopStrings, Tokenizer
from mil_lower.workflow.rules import Limits
from mil_lower.workflow.stages import Timestamps
from mil_lower.workflow.timestamps import whole_segments, with_timestamp_rules
from tests.converters.checkpoint import tiny
from tests.mil_lower.generation.rule_cases import END, STOP_STRINGS, STOP_TEXT, VOCABULARY, letters, random_settings
from tests.mil_lower.generation.vocabularies import continuation, generated, words, write_tokenizer

ZERO = 10  # The first timestamp. Words come before END.
SPEECH = Timestamps(off=ZERO - 1, samples=10, latest_start=3)


@pytest.mark.parametrize(
    ("tokens", "times", "step"),
    [
        ([10, 1, 2, 13, 14, 3, 17], [(0, 30), (40, 70)], 100),
        ([10, 1, 2, 13, 14, 3, 17, 18], [(0, 30), (40, 70)], 70),
        ([11, 1, 13, 14, 3, 4], [(10, 30)], 30),
        ([12, 1, 2], [(20, 100)], 100),
        ([10, 1, 25], [(0, 100)], 100),
        ([], [], 100),
    ],
)
def test_a_window_is_cut_at_its_last_whole_segment(tokens, times, step):
    spans, found = whole_segments(tokens, SPEECH, 100)
    assert ([span[:2] for span in spans], found) == (times, step)


@pytest.mark.torch
def test_timestamp_rules_are_those_of_transformers():
    import torch
    from transformers import WhisperTimeStampLogitsProcessor

    settings = SimpleNamespace(no_timestamps_token_id=ZERO - 1, eos_token_id=END, max_initial_timestamp_index=3)
    theirs, rng = WhisperTimeStampLogitsProcessor(settings, begin_index=1), np.random.default_rng(0)
    for _ in range(30):
        new = []
        while len(new) < 10 and END not in new:
            logits = rng.normal(0, 3, 20).astype(np.float32)
            want = theirs(torch.tensor([[7, *new]]), torch.tensor(logits[None]))[0].numpy()
            np.testing.assert_array_equal(with_timestamp_rules(logits, new, SPEECH, END), want)
            new.append(int(want.argmax()))


@pytest.mark.torch
@pytest.mark.parametrize("has_encoder", [False, True])
def test_scores_and_probabilities_are_those_of_transformers(has_encoder):
    import torch
    import transformers as tf

    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    if has_encoder:
        model = tf.T5ForConditionalGeneration(tf.T5Config(**sizes, d_kv=4, d_ff=8, num_decoder_layers=1)).eval()
    else:
        model = tf.LlamaForCausalLM(tf.LlamaConfig(**sizes, intermediate_size=8, initializer_range=0.5)).eval()
    options = {"output_scores": True, "output_logits": True, "return_dict_in_generate": True}
    options |= {"decoder_start_token_id": 7, "eos_token_id": END, "pad_token_id": 7}
    rng = np.random.default_rng(0)
    for _ in range(150):
        settings, source = random_settings(rng), rng.integers(END, size=rng.choice([1, 6])).tolist()
        found = model.generate(torch.tensor([source]), **options, **settings)
        rules, start = read_rules(Settings(settings, ""), [END], VOCABULARY), 1 if has_encoder else len(source)
        limits = Limits.of(rules, [END], start, 99, rules.most_new_tokens(start), source)
        ids = found.sequences[0].tolist()
        assert ids[-1] == END or len(ids) == limits.most_tokens
        for count, (logits, want) in enumerate(zip(found.logits, found.scores, strict=True), start):
            got, want = limits.apply(logits[0].numpy(), ids[:count]), want[0]
            if settings["do_sample"]:
                got, want = Sampling.of(settings).probabilities(got), want.softmax(-1)
            np.testing.assert_allclose(got, want.numpy(), rtol=1e-4, atol=1e-5, err_msg=str(settings))


@pytest.mark.torch
def test_stop_strings_are_those_of_transformers():
    import torch
    import transformers as tf

    ours = Tokenizer({"tokenizer.json": letters().to_str().encode()})
    ids = ours.encode(STOP_TEXT)
    for string in STOP_STRINGS:
        theirs = tf.StopStringCriteria(tf.PreTrainedTokenizerFast(tokenizer_object=letters()), string)
        want = [bool(theirs(torch.tensor([ids[:end]]), None)) for end in range(2, len(ids) + 1)]
        assert list(map(StopStrings([string], ours, ids[:1]), ids[1:])) == want
        assert any(want)


@pytest.mark.torch
@pytest.mark.parametrize("has_file", [False, True])
def test_the_config_counts_only_without_a_generation_config(tmp_path, has_file):
    import torch
    import transformers

    old = {"no_repeat_ngram_size": 1, "repetition_penalty": 1.3, "max_length": 9, "forced_eos_token_id": 3}
    tiny.write(tmp_path, **old, eos_token_id=None)
    if has_file:
        (tmp_path / "generation_config.json").write_text(json.dumps({"max_new_tokens": 12}))
    package = mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=32, precision="fp32").package
    want = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).generate(torch.tensor([[4, 9]]))[0, 2:]
    assert generated(package, "--ids", "4,9")["ids"] == want.tolist()


def test_a_decoder_follows_its_rules(tmp_path):
    likeliest, second = np.argsort(-tiny.reference(tiny.weights(), [4, 9])[-1])[:2].tolist()
    third = continuation([4, 9, second], 1)[0]
    text = words().decode([second, third], skip_special_tokens=False)
    settings = {"begin_suppress_tokens": [likeliest], "stop_strings": text[-5:], "num_beams": 3}
    (write_tokenizer(tiny.write(tmp_path)) / "generation_config.json").write_text(json.dumps(settings))
    summary = mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=8, precision="fp32")
    assert "num_beams=3" in str(summary)
    for prompt in (["--ids", "4,9"], ["--prompt", "w4 w9"]):
        found = generated(summary.package, *prompt)
        assert (found["ids"], found["stopped"]) == ([second, third], "stop_string")


def test_what_cannot_be_applied_is_named(tmp_path):
    settings = {"num_beams": 1, "guidance_scale": 2.0, "watermarking_config": {"bias": 2}, "token_healing": False}
    (note,) = generation_notes(generation_settings(Files(tiny.write(tmp_path, text_config=settings))))
    assert "checkpoint's guidance_scale=2.0, watermarking_config, so" in note


@pytest.mark.parametrize(
    "settings",
    [
        {"suppress_tokens": 3},
        {"bad_words_ids": [[VOCABULARY]]},
        {"sequence_bias": {"(1,)": 2.0}},
        {"sequence_bias": [[[], 2.0]]},
        {"forced_eos_token_id": "</s>"},
        {"repetition_penalty": 0},
        {"exponential_decay_length_penalty": [3]},
        {"stop_strings": [3]},
    ],
)
def test_a_bad_rule_is_refused(settings):
    with pytest.raises(mil_lower.InvalidError, match=f"'{next(iter(settings))}' in the file|the file names the token"):
        read_rules(Settings(settings, "the file"), [END], VOCABULARY)
