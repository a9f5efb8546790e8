"""Several language models in one package, of which the caller picks one."""

import json

import pytest

import mil_lower
from tests.converters.checkpoint import tiny
from tests.mil_lower.generation.vocabularies import generate, generated, words, write_tokenizer
from tests.support import snr_db

pytestmark = pytest.mark.usefixtures("without_transformers")

PROMPT = [4, 9, 17]


def other_weights():
    return {name: -array if "v_proj" in name else array for name, array in tiny.weights().items()}


def greedy(weights, count):
    ids = list(PROMPT)
    for _ in range(count):
        ids.append(int(tiny.reference(weights, ids)[-1].argmax()))
    return ids[len(PROMPT) :]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    other = write_tokenizer(tiny.write(folder / "other", other_weights()))
    (other / "generation_config.json").write_text(json.dumps({"top_k": 7}))
    return {"plain": tiny.write(folder / "plain"), "other": other}


@pytest.fixture(scope="module")
def package(models):
    return mil_lower.convert(models, models["plain"].with_name("m.mlpackage"), context=16, precision="fp32").package


def test_each_model_keeps_a_cache_of_its_own(package):
    model, weights = mil_lower.load(package, runtime="simulator"), {"plain": tiny.weights(), "other": other_weights()}
    for position, token in enumerate(PROMPT):
        for name in weights:
            got = model.predict({"input_ids": [[token]], "position": [position]}, function=f"{name}_decode")["logits"]
            assert snr_db(got[0, 0], tiny.reference(weights[name], PROMPT)[position]) > 50
    state, inputs = model.make_state(), {"input_ids": [[4]], "position": [0]}
    model.predict(inputs, state, function="plain_decode")
    with pytest.raises(mil_lower.InvalidError, match="the cache of 'plain'"):
        model.predict(inputs, state, function="other_decode")


def test_the_model_that_is_loaded_is_called_as_if_it_were_alone(package):
    got = tiny.package_logits(mil_lower.load(package, runtime="simulator", function="other"), tiny.IDS[:8], [5], 16)
    assert snr_db(got, tiny.reference(other_weights(), tiny.IDS[:8])) > 50


def test_generate_and_pipeline_pick_a_model_with_its_tokenizer_and_settings(package):
    arguments = package, "--ids", ",".join(map(str, PROMPT)), "--max-tokens", 4
    assert generated(*arguments)["ids"] == greedy(tiny.weights(), 4) != greedy(other_weights(), 4)
    assert generated(*arguments, "--function", "other")["ids"] == greedy(other_weights(), 4)
    assert generated(*arguments, "--function", "other", "--seed", 1)["sampling"]["top_k"] == 7
    assert "its models are plain, other" in generate(*arguments, "--function", "third").output
    pipe = mil_lower.pipeline(package, "simulator", function="other")
    text = pipe("w4 w9 w17", max_new_tokens=4, return_full_text=False)[0]["generated_text"]
    assert text.strip() == words().decode(greedy(other_weights(), 4)) != ""


def test_verify_tells_the_models_apart_and_the_kit_calls_each(models, package, tmp_path):
    assert mil_lower.verify(models, package, kit=tmp_path / "kit").passed
    cases = json.loads((tmp_path / "kit/kit.json").read_text())["cases"]
    starts = {case["function"].partition("_")[0]: case for case in reversed(cases)}
    assert set(starts) == set(models) and not any(case["continues"] for case in starts.values())
    assert not mil_lower.verify({"plain": models["other"]}, package).passed


def test_names_that_collide_are_refused(models, tmp_path):
    with pytest.raises(mil_lower.InvalidError, match="a function called 'a_decode'"):
        mil_lower.convert({"a": models["plain"], "a_decode": models["other"]}, tmp_path / "m.mlpackage", context=16)
