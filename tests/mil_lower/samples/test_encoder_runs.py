from dataclasses import asdict

import numpy as np
import pytest

from mil_lower import InvalidError
from mil_lower.converters.encoder_decoder import EncoderDecoder
from mil_lower.converters.source import Source
from mil_lower.converters.token_rules import TokenRules
from mil_lower.samples.encoder_runs import generated_runs, given_run

TOKENS = {"start_token": 2, "end_tokens": [2], "pad_token": 1, "rules": TokenRules()}
FACTS = EncoderDecoder("m2m_100", 30, 50, source_length=6, context=40, chunk=32, cache_shape=[2, 1, 40, 32], **TOKENS)
MODEL = Source({}, open_reference=None)


def test_generated_answers_have_no_padding_and_keep_to_their_vocabulary():
    runs = [steps for _, steps, _ in generated_runs(MODEL, FACTS)]
    answers = np.concatenate([step.inputs["input_ids"][0] for steps in runs for step in steps[1:]])
    assert 1 not in answers and answers.max() < 30 <= max(steps[0].inputs["input_ids"].max() for steps in runs)


def test_a_sample_that_is_padded_in_front():
    encode, *_ = given_run({"input_ids": [[1, 7, 49]], "attention_mask": [[0, 1, 1]]}, "", MODEL, FACTS)
    assert [row.tolist() for (row,) in encode.inputs.values()] == [[7, 49, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"audio": [0.5]}, "has input_ids, and may have"),
        ({"input_ids": [[3], [4]]}, "one row of integers"),
        ({"input_ids": [3] * 7}, "the package's encoder takes 6"),
        ({"input_ids": [3], "attention_mask": [1, 1]}, "2 entries"),
        ({"input_ids": [3], "decoder_input_ids": [30]}, "30 is outside the vocabulary"),
    ],
)
def test_bad_samples(sample, message):
    with pytest.raises(InvalidError, match=message):
        given_run(sample, "", MODEL, FACTS)


@pytest.mark.parametrize("damage", [{"context": 0}, {"start_token": 30}, {"cache": "disk"}, {"cache_shape": [2]}])
def test_a_damaged_record(damage):
    assert EncoderDecoder.from_json(asdict(FACTS)) == FACTS
    with pytest.raises(ValueError):
        EncoderDecoder.from_json(asdict(FACTS) | damage)
