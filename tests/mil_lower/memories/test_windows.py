"""Layers with a sliding window keep only a ring of their newest rows."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mil_lower
from mil_lower.package.reading import read_package
from mil_lower.placement.plan import plan_program
from mil_lower.runtime.model import interpreter_for
from mil_lower.samples import token_probes
from tests.converters.checkpoint import tiny
from tests.converters.hub.tiny import library
from tests.support import snr_db

CONTEXT, WINDOW = 400, 20
IDS = np.random.default_rng(4).integers(70, size=CONTEXT).tolist()
MISTRAL = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "max_position_embeddings": 512}
WANT = tiny.reference(tiny.weights(), IDS, WINDOW)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("mistral"), sliding_window=WINDOW, **MISTRAL)


@pytest.fixture(scope="module")
def model(folder):
    return mil_lower.load(mil_lower.convert(folder, folder / "m.mlpackage", context=CONTEXT, precision="fp32").package)


def test_the_state_holds_the_window_a_chunk_and_two_margins(model):
    assert model.make_state().read_state("key_value_cache").shape == (4, 2, 96 + 2 * 64, 32)


@settings(max_examples=8)
@given(st.lists(st.integers(1, 64), min_size=6, max_size=6))
def test_chunks_may_wrap_around_anywhere(model, runs):
    count = sum(runs) + 2
    got = tiny.package_logits(model, IDS[:count], runs)
    assert min(map(snr_db, got, WANT)) > 38  # As with the whole context in test_packages.py.


def test_going_back_too_far_is_refused_by_hand_and_read_again_by_the_interpreter(model):
    state = model.make_state()

    def prefill(at):
        return model.predict({"input_ids": [IDS[at : at + 64]], "position": [at]}, state, function="prefill")["logits"]

    for at in (0, 64, 128, 192, 256 - 77):
        assert snr_db(prefill(at)[0], WANT[at : at + 64]) > 50
    with pytest.raises(mil_lower.InvalidError, match="go back to position 179 at most"):
        prefill(178)
    interpreter = interpreter_for(model)
    for length in (300, 290, 150, 151, 60):
        assert snr_db(interpreter.scores(IDS[:length]), WANT[length - 1]) > 45


def test_a_saved_cache_lets_a_call_go_back_further(model):
    state = model.make_state()
    for at in (0, 64, 128, 192):
        model.predict({"input_ids": [IDS[at : at + 64]], "position": [at]}, state, function="fill")
        if at == 0:
            saved = state.read_state("key_value_cache")
    state.write_state("key_value_cache", saved)
    logits = model.predict({"input_ids": [IDS[64:128]], "position": [64]}, state, function="prefill")["logits"]
    assert snr_db(logits[0], WANT[64:128]) > 50


@pytest.mark.parametrize("layers", [{}, {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1}])
def test_a_check_that_skips_to_the_end_of_the_context_fills_the_rings_too(layers, tmp_path, monkeypatch):
    monkeypatch.setattr(token_probes, "BUDGET", 0)
    biases = {
        f"model.layers.{layer}.self_attn.{part}_proj.bias": np.zeros(size, np.float32)
        for layer in range(2 if layers else 0)
        for part, size in {"q": 32, "k": 16, "v": 16}.items()
    }
    settings = MISTRAL | {"sliding_window": WINDOW, "architectures": None, "max_position_embeddings": 600} | layers
    folder = tiny.write(tmp_path, tiny.weights() | biases, **settings)
    summary = mil_lower.convert(folder, tmp_path / "m.mlpackage", context=600, precision="fp32", min_snr=50)
    assert summary.verification.passed
    assert summary.states[0].type.endswith("[3, 2, 672, 32]" if layers else "[4, 2, 224, 32]")


@pytest.mark.torch
@pytest.mark.parametrize("kind", ["Gemma3Text", "Gemma2", "Starcoder2"])
def test_a_traced_models_windows_are_found_in_its_masks(kind, tmp_path):
    torch, sizes = library("torch"), {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 4}
    sizes |= {"vocab_size": 70, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = getattr(library(), f"{kind}Config")(**sizes, sliding_window=WINDOW, initializer_range=0.1)
    torch.manual_seed(0)
    net = library().AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    net.save_pretrained(tmp_path)
    summary = mil_lower.convert(tmp_path, tmp_path / "m.mlpackage", context=CONTEXT, precision="fp16")
    model = mil_lower.load(summary.package)
    assert math.prod(model.make_state().read_state("key_value_cache").shape[::2]) <= 0.75 * 8 * 480
    got = tiny.package_logits(model, IDS[:230], [64, 30, 64, 64])
    assert snr_db(got, net(torch.tensor([IDS[:230]])).logits[0].detach().numpy()) > 40
    assert {plan.fewest_segments for plan in plan_program(read_package(summary.package).program)} == {1}
