"""Compressing a language model: its own text or the user's, KL divergence, and how verify judges it."""

import numpy as np
import pytest
import tokenizers
from scipy.special import log_softmax, rel_entr, softmax

import mil_lower
from mil_lower.compression.running.language import sample_text
from mil_lower.conversion.members import read_members
from mil_lower.conversion.options import Options
from mil_lower.graph.errors import InvalidError
from mil_lower.samples.recordings import passages
from tests.converters.checkpoint import tiny

OPTIONS = {"context": 32, "precision": "fp32"}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Its tokens are the letters."""
    folder = tiny.write(tmp_path_factory.mktemp("checkpoint"))
    letters = {letter: number for number, letter in enumerate("?abcdefghijklmnopqrstuvwxyz ")}
    tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?")).save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def summary(checkpoint, tmp_path_factory):
    return mil_lower.convert(checkpoint, tmp_path_factory.mktemp("out") / "m.mlpackage", weights="palette6", **OPTIONS)


def test_the_stated_loss_is_the_packages(checkpoint, summary):
    ids = tokenizers.Tokenizer.from_file(str(checkpoint / "tokenizer.json")).encode(passages()).ids
    rows, package = np.reshape(ids[: 32 * 33], (32, 33)), mil_lower.load(summary.package, runtime="simulator")
    got = np.concatenate([tiny.package_logits(package, row[:-1].tolist(), [32], chunk=32) for row in rows])
    want = np.concatenate([tiny.reference(tiny.weights(), row[:-1]) for row in rows])
    perplexities = [np.exp(-log_softmax(x, 1)[np.arange(1024), rows[:, 1:].ravel()].mean()) for x in (got, want)]
    (loss,) = summary.compression.outputs
    assert summary.compression.calibrated_on == "512 tokens that the model sampled"
    assert loss.kl == pytest.approx(rel_entr(softmax(want, 1), softmax(got, 1)).sum(1).mean(), rel=0.02)
    assert [loss.perplexity, loss.float_perplexity] == pytest.approx(perplexities, rel=0.01)
    assert loss.top1 == pytest.approx(np.mean(got.argmax(1) == want.argmax(1)), abs=0.01)


def test_verify_judges_by_kl_divergence(checkpoint, summary):
    found = mil_lower.verify(checkpoint, summary.package)
    assert found.passed and found.outputs["logits"].snr_db < 35
    assert "to a mean KL divergence of 0.15" in str(found)
    assert not mil_lower.verify(checkpoint, summary.package, max_kl=found.outputs["logits"].kl / 2)
    assert not mil_lower.verify(checkpoint, summary.package, min_snr=40)


@pytest.mark.parametrize("cache", ["state", "io"])
def test_sampled_tokens_follow_the_models_distribution(checkpoint, cache):
    (member,) = read_members(checkpoint, Options.of(context=32, cache=cache), None, None)
    rows = sample_text(member.record.workflow, member.graphs, [np.array(tiny.IDS[:3])] * 2000, 4, seed=0)
    assert (rows[:, :3] == tiny.IDS[:3]).all()
    odds = softmax(tiny.reference(tiny.weights(), tiny.IDS[:3])[-1])
    np.testing.assert_allclose(np.bincount(rows[:, 3], minlength=70) / 2000, odds, atol=0.03)


def test_a_text_file_and_the_same_bytes_each_time(checkpoint, tmp_path):
    (text := tmp_path / "notes.txt").write_text("the quick brown fox jumps over the lazy dog " * 4)
    files = []
    for name in "ab":
        found = mil_lower.convert(checkpoint, tmp_path / f"{name}.mlpackage", weights="int4", inputs=text, **OPTIONS)
        files.append((tmp_path / f"{name}.mlpackage/Data/com.apple.CoreML/weights/weight.bin").read_bytes())
    assert files[0] == files[1]
    assert found.compression.calibrated_on == "171 of your tokens and 341 tokens that the model sampled"


@pytest.mark.parametrize(("content", "message"), [(b" \n", "has no text"), (b"\xff\xfe\x00", "not text in UTF-8")])
def test_a_bad_text_file(checkpoint, content, message, tmp_path):
    (text := tmp_path / "notes.txt").write_bytes(content)
    with pytest.raises(InvalidError, match=f"notes.txt.*{message}"):
        mil_lower.convert(checkpoint, tmp_path / "m.mlpackage", weights="int4", inputs=text, **OPTIONS)
