"""A classifier gives a padded text the logits that transformers gives the text alone."""

import pytest

import mil_lower
from mil_lower.converters.reading import read_source
from mil_lower.converters.source import Request
from mil_lower.samples.indices import index_limits
from scripts.small_decoders import VOCABULARY, small_model
from tests.converters.hub.tiny import converted, library
from tests.support import snr_db

pytestmark = pytest.mark.torch

TEXTS = [[5, 2, 17, 40], [9, 30, 31, 8, 2]]


@pytest.mark.parametrize(
    ("model_type", "settings", "sequence"),
    [
        ("llama", {"pad_token_id": None}, 8),
        ("qwen3", {"pad_token_id": 2, "eos_token_id": 2}, 8),
        ("gpt2", {"pad_token_id": None}, "6..16"),
        ("opt", {"pad_token_id": 1}, 8),
        ("bloom", {"pad_token_id": None}, 8),
        ("ctrl", {"pad_token_id": None}, 8),
    ],
)
def test_either_side_and_any_id(model_type, settings, sequence, tmp_path):
    model = small_model(model_type, "AutoModelForSequenceClassification", **settings)
    model.save_pretrained(tmp_path)
    summary, predict = converted(tmp_path, dims={"sequence": sequence, "batch": 2})
    want = library("torch").cat([model(library("torch").tensor([text])).logits for text in TEXTS]).numpy()
    for filler in (0, 2, 77):
        ids = [TEXTS[0] + [filler] * 4, [filler] * 3 + TEXTS[1]]
        got = predict({"input_ids": ids, "attention_mask": [[1] * 4 + [0] * 4, [0] * 3 + [1] * 5]})["logits"]
        assert snr_db(got, want) > 80
    assert mil_lower.verify(tmp_path, summary.package).passed


def test_probes_still_find_the_vocabulary(tmp_path):
    small_model("gpt2", "AutoModelForSequenceClassification", pad_token_id=None).save_pretrained(tmp_path)
    assert index_limits(read_source(tmp_path, Request()).functions["main"], {}) == {"input_ids": VOCABULARY}


@pytest.mark.parametrize("pad", [0, None])
def test_a_package_that_reads_the_padding_passes_if_the_model_has_a_pad_id(pad, tmp_path, monkeypatch):
    small_model("llama", "AutoModelForSequenceClassification", pad_token_id=pad).save_pretrained(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr("mil_lower.converters.hub.families.text.hide_padding", lambda *_: None)
        summary, _ = converted(tmp_path, dims={"sequence": 8})
    assert mil_lower.verify(tmp_path, summary.package).passed == (pad is not None)
