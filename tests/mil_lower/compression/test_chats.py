"""A chat model is calibrated, measured and judged in its template too (rule N31)."""

import json

import numpy as np
import pytest
import tokenizers
from scipy.special import rel_entr, softmax

import mil_lower
from mil_lower.samples.chats import chats
from mil_lower.samples.recordings import passages, read
from tests.converters.checkpoint import tiny
from tests.support import noise

OPTIONS = {"context": 32, "precision": "fp32"}
LETTERS = {letter: number for number, letter in enumerate("?abcdefghijklmnopqrstuvwxyz ")} | {"\a": 50}
TEMPLATE = "{% for message in messages %}\a{{ message.role }} {{ message.content }}{% endfor %}"


def write(folder, template=TEMPLATE, tensors=None):
    """Its tokens are the letters, and one that only the template writes."""
    tiny.write(folder, tensors)
    tokenizers.Tokenizer(tokenizers.models.BPE(LETTERS, [], unk_token="?")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    return folder


def test_the_stated_loss_on_chats_is_the_packages(tmp_path):
    summary = mil_lower.convert(write(tmp_path / "model"), tmp_path / "m.mlpackage", weights="palette6", **OPTIONS)
    texts = [f"\auser {question}\aassistant {answer}" for question, answer, *_ in chats("measured")]
    rows = [[LETTERS.get(letter, 0) for letter in text[:32]] for text in texts]
    package = mil_lower.load(summary.package, runtime="simulator")
    got = np.concatenate([tiny.package_logits(package, row, [32], chunk=32) for row in rows])
    want = np.concatenate([tiny.reference(tiny.weights(), row) for row in rows])
    (loss,) = summary.compression.chats
    assert loss.kl == pytest.approx(rel_entr(softmax(want, 1), softmax(got, 1)).sum(1).mean(), rel=0.02)
    assert summary.compression.calibrated_on == "256 tokens of chats and 256 tokens that the model sampled"
    assert "on 128 tokens of built-in chats" in str(summary)


def test_a_package_that_is_wrong_only_on_chats_fails(tmp_path):
    """Text leads to the same answers, but the template's token has another embedding."""
    tensors = tiny.weights()
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].copy()
    right = write(tmp_path / "right", tensors=tensors)
    tensors["model.embed_tokens.weight"][50] *= -1
    mil_lower.convert(write(tmp_path / "wrong", tensors=tensors), tmp_path / "m.mlpackage", weights="int8", **OPTIONS)
    found = mil_lower.verify(right, tmp_path / "m.mlpackage")
    assert not found.passed and "a chat" in found.outputs["logits"].case
    (right / "tokenizer_config.json").write_text("{}")
    assert mil_lower.verify(right, tmp_path / "m.mlpackage").passed


def test_a_template_that_fails_leaves_plain_text(tmp_path):
    model = write(tmp_path / "model", "{{ raise_exception('no') }}")
    summary = mil_lower.convert(model, tmp_path / "m.mlpackage", weights="palette6", **OPTIONS)
    assert not summary.compression.chats and "chat" not in summary.compression.calibrated_on


def test_a_large_model_samples_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("mil_lower.samples.sizes._LARGE", 0)
    summary = mil_lower.convert(write(tmp_path / "model"), tmp_path / "m.mlpackage", weights="palette6", **OPTIONS)
    assert summary.compression.calibrated_on == "128 tokens of chats and 128 tokens of built-in text"


def test_nothing_is_both_calibrated_and_measured_on():
    def phrases(purpose, text):
        words = " ".join([text, *(message for chat in chats(purpose) for message in chat)]).lower().split()
        return {tuple(words[at : at + 6]) for at in range(len(words) - 5)}

    assert not phrases("calibrated", read("calibration.txt")) & phrases("measured", passages() + read("text.txt"))
    assert all(len(chat) % 2 == 0 for purpose in ("calibrated", "measured") for chat in chats(purpose))


def test_a_large_model_is_still_run_on_every_function_and_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr("mil_lower.samples.sizes._LARGE", 0)
    monkeypatch.setattr("mil_lower.samples.token_probes.BUDGET", 0)
    model = tiny.write(write(tmp_path / "model"), max_position_embeddings=320)
    found = mil_lower.convert(model, tmp_path / "m.mlpackage", context=320).verification
    calls = {case.rpartition(", ")[2].partition(" at")[0] for case in found.cases}
    assert found.passed and calls == {"prefill", "decode", "fill", "fill_256", "decode_256"}
    assert {"a chat, decode at 64", "the end of the context, decode at 319"} <= set(found.cases)


@pytest.mark.parametrize(("share", "finer"), [(1, ["embed_tokens", "v_proj"]), (1 / 5, ["v_proj"]), (0.01, [])])
def test_the_frailest_layers_get_six_bits_if_that_adds_little(share, finer, tmp_path, monkeypatch):
    monkeypatch.setattr("mil_lower.compression.compressor._FINER_SHARE", share)
    monkeypatch.setattr("mil_lower.compression.selection.LEAST_SIZE", 1025)
    heads = {f"model.layers.0.self_attn.{name}_proj.weight": noise(64, 32, seed=n) for n, name in enumerate("qkv")}
    tensors = {name: array for name, array in tiny.weights().items() if "layers.1" not in name} | heads
    tensors["model.layers.0.self_attn.o_proj.weight"] = noise(32, 64)
    tensors["model.embed_tokens.weight"] = noise(200, 32)
    model = tiny.write(tmp_path / "m", tensors, num_hidden_layers=1, num_key_value_heads=4, head_dim=16, vocab_size=200)
    summary = mil_lower.convert(model, tmp_path / "m.mlpackage", weights="palette4", context=8, precision="fp32")
    assert [x.name.rpartition(".")[2] for x in summary.compression.layers if x.format == "palette6"] == finer
