import json
import shutil

import numpy as np
import pytest

import mil_lower
from tests.converters.hub.seq2seq.checkpoints import FRENCH, TEXT_MODELS, save, text_model
from tests.converters.hub.tiny import edit, library
from tests.mil_lower.generation.vocabularies import generate, generated

pytestmark = pytest.mark.torch

SOURCE, PROMPT = [5, 9, 33, 2, 17], "w5 w9 w33 w2 w17"
RULES = {"no_repeat_ngram_size": 2, "min_length": 9, "forced_eos_token_id": 40, "repetition_penalty": 1.3}


def load(folder):
    return library().AutoModelForSeq2SeqLM.from_pretrained(folder).requires_grad_(False)


def their_answer(folder, **options):
    return load(folder).generate(library("torch").tensor([SOURCE]), num_beams=1, **options)[0, 1:].tolist()


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    """The checkpoint, and the summary of a conversion with the defaults."""
    folder = text_model(tmp_path_factory.mktemp("bart"), "BartForConditionalGeneration", num_beams=4, **RULES)
    return folder, mil_lower.convert(folder, tmp_path_factory.mktemp("out") / "m.mlpackage", dims={"sequence": 8})


def test_a_passed_cache_that_one_chunk_fills(tmp_path):
    folder, package = text_model(tmp_path, "T5ForConditionalGeneration", **RULES), tmp_path / "m.mlpackage"
    mil_lower.convert(folder, package, context=20, cache="io", precision="fp32")
    assert generated(package, "--prompt", PROMPT, "--max-tokens", 19)["ids"] == their_answer(folder, max_new_tokens=19)


@pytest.mark.parametrize(("class_name", "cache"), list(zip(TEXT_MODELS, ("state", "io", "state"), strict=True)))
def test_logits_and_text_are_those_of_transformers(tmp_path, class_name, cache):
    folder, package, torch = text_model(tmp_path, class_name, **RULES), tmp_path / "m.mlpackage", library("torch")
    mil_lower.convert(folder, package, context=36, dims={"sequence": 20}, cache=cache, precision="fp32")
    found = generated(package, "--prompt", PROMPT, "--max-tokens", 20)
    assert found["ids"] == their_answer(folder, max_new_tokens=20)
    if cache == "io":
        result = mil_lower.verify(folder, package, runtime="simulator")
        assert (result.passed, result.reference) == (True, "transformers")
        return
    # The second source is shorter, and its answer is decoded over what the first left in the state.
    model, answer = mil_lower.load(package, runtime="simulator"), [41, *range(35)]
    theirs = load(folder)
    for source in (list(range(theirs.config.vocab_size))[-20:], SOURCE):
        padded = np.pad(source, (0, 20 - len(source)))
        model.predict({"input_ids": [padded], "attention_mask": [np.arange(20) < len(source)]}, function="encode")
        got = [model.predict({"input_ids": [answer[:32]], "position": [0]}, function="prefill")["logits"]]
        for at in range(32, 36):
            got.append(model.predict({"input_ids": [[answer[at]]], "position": [at]}, function="decode")["logits"])
        want = theirs(torch.tensor([source]), decoder_input_ids=torch.tensor([answer])).logits.numpy()
        assert np.linalg.norm(np.concatenate(got, 1) - want) < 3e-3 * np.linalg.norm(want)  # The caches are fp16.


def test_a_copied_package_needs_nothing_else(bart, tmp_path):
    folder, summary = bart
    copy = shutil.copytree(summary.package, tmp_path / "copy.mlpackage")
    want = their_answer(folder, max_new_tokens=12)
    assert generate(copy, "--prompt", PROMPT, "--max-tokens", 12).stdout.split() == [f"w{n}" for n in want if n < 40]
    assert not [file for file in copy.rglob("*.*") if file.is_file() and folder.name.encode() in file.read_bytes()]
    assert summary.measurement.passed and "num_beams=4" in str(summary)


def test_verify_and_its_kit(bart, tmp_path):
    folder, summary = bart
    sample = {"input_ids": [[*SOURCE, 41]], "attention_mask": [[1] * 5 + [0]], "decoder_input_ids": [[41, 3, 4]]}
    result = mil_lower.verify(folder, summary.package, inputs=sample, runtime="simulator", kit=tmp_path)
    cases = json.loads((tmp_path / "kit.json").read_text())["cases"]
    assert result.passed and result.reference == "transformers"
    calls = [(case["function"], case["continues"]) for case in cases]
    assert calls[:6] == [("encode", False), ("prefill", True), *[("decode", True)] * 3, ("encode", False)]


def test_verify_follows_a_fault_into_the_encoder(bart, tmp_path):
    model, name = load(bart[0]), "model.encoder.layers.0.fc1"
    model.get_submodule(name).weight.mul_(-1.3)
    model.save_pretrained(shutil.copytree(bart[0], tmp_path / "other"))
    result = mil_lower.verify(tmp_path / "other", bart[1].package, runtime="simulator")
    assert not result.passed and result.first_bad_node.node.startswith(name)


def test_sampling_and_a_target_language(bart):
    folder, summary = bart
    first, again, other = (
        generated(summary.package, "--prompt", PROMPT, "--seed", n, "--max-tokens", 8) for n in "112"
    )
    assert first["ids"] == again["ids"] != other["ids"]
    narrowest = generated(
        summary.package, "--prompt", PROMPT, "--top-k", 1, "--max-tokens", 8, "--language", "fra_Latn"
    )
    assert narrowest["ids"] == their_answer(folder, max_new_tokens=8, forced_bos_token_id=FRENCH)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "w1 " * 8 + "w2"], "has 9 tokens, but the package's encoder takes 8"),
        (["--prompt", ""], "has no tokens"),
        (["--ids", "1,43"], "43 is outside the vocabulary"),
        ([], "--prompt TEXT or as --ids"),
        (["--audio", "a.wav"], "--audio is for Whisper"),
        (["--chat"], "cannot chat"),
        (["--prompt", "w1", "--language", "fr"], "no token for the language 'fr'"),
    ],
)
def test_bad_input_to_generate(bart, arguments, message):
    result = generate(bart[1].package, *arguments)
    assert result.exit_code == 2 and message in result.stderr


def test_calls_stay_in_range(bart):
    model = mil_lower.load(bart[1].package, runtime="simulator")
    with pytest.raises(mil_lower.InvalidError, match="'prefill' takes positions up to 8, not 9"):
        model.predict({"input_ids": [[0] * 32], "position": [9]}, function="prefill")


@pytest.mark.parametrize(
    ("options", "generation", "message"),
    [
        ({"context": 41}, {}, "at most 40 positions"),
        ({"dims": {"sequence": "1..8"}}, {}, "one whole number"),
        ({"dims": {"batch": 2}}, {}, "--dim batch does not apply"),
        ({}, {"forced_bos_token_id": 43}, "names the token 43"),
        ({}, {"bad_words_ids": [3]}, "a list of lists of ids"),
    ],
)
def test_bad_input_to_convert(bart, tmp_path, options, generation, message):
    edit(shutil.copytree(bart[0], tmp_path / "c") / "generation_config.json", **generation)
    with pytest.raises(mil_lower.InvalidError, match=message):
        mil_lower.convert(tmp_path / "c", tmp_path / "m.mlpackage", **options)


def test_a_model_that_traces_wrongly_is_refused(tmp_path):
    """FSMT keeps positions and masks in a way of its own."""
    sizes = {name: size for name, size in TEXT_MODELS["BartForConditionalGeneration"].items() if "position" not in name}
    save(tmp_path, "FSMTForConditionalGeneration", [], {}, **sizes, src_vocab_size=50, tgt_vocab_size=50)
    with pytest.raises(mil_lower.UnsupportedError, match="its logits are off by"):
        mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=40)
