import numpy as np
import pytest

import mil_lower
from mil_lower.generation.sampling import Sampler, Sampling
from tests.mil_lower.generation.vocabularies import continuation, generate, generated

LOGITS = np.log([0.1, 0.4, 0.3, 0.2]).astype(np.float32)


@pytest.mark.parametrize(
    ("settings", "odds"),
    [
        ({}, [1, 4, 3, 2]),
        ({"temperature": 0.5}, [1, 16, 9, 4]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4, 3, 0]),
        ({"top_k": 9}, [1, 4, 3, 2]),
        ({"top_p": 0.75}, [0, 4, 3, 2]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4, 3, 0]),
        ({"min_p": 0.6}, [0, 4, 3, 0]),
        ({"epsilon_cutoff": 0.25}, [0, 4, 3, 0]),
        ({"epsilon_cutoff": 0.9}, [0, 1, 0, 0]),
        ({"typical_p": 0.25}, [0, 0, 1, 0]),
    ],
)
def test_probabilities(settings, odds):
    np.testing.assert_allclose(Sampling(**settings).probabilities(LOGITS), odds / np.sum(odds), atol=1e-6)


def test_draws_follow_the_probabilities():
    draw = Sampler(Sampling(top_k=3, seed=7))
    counts = np.bincount([draw(LOGITS, []) for _ in range(2000)])
    assert counts[0] == 0
    np.testing.assert_allclose(counts / 2000, np.array([0, 4, 3, 2]) / 9, atol=0.03)


def test_the_random_numbers_are_splitmix64s():
    """Its first outputs for the seed 0 start with these bytes."""
    draw = Sampler(Sampling(top_k=0, seed=0))
    assert [draw(np.zeros(256), []) for _ in range(3)] == [0xE2, 0x6E, 0x06]


def test_a_seed_repeats_a_run_and_flags_override_the_checkpoint(package):
    def run(*flags):
        return generated(package, "--ids", "4,9", "--max-tokens", 8, *flags)

    unseeded = run("--temperature", 2)
    assert (unseeded["sampling"]["temperature"], unseeded["sampling"]["top_k"]) == (2, 20)
    assert run("--temperature", 2, "--seed", unseeded["sampling"]["seed"]) == unseeded
    assert run("--seed", 1)["ids"] != run("--seed", 2)["ids"]
    assert run("--top-k", 1)["ids"] == run("--temperature", 0)["ids"] == continuation([4, 9], 8)


@pytest.mark.parametrize(
    ("flag", "value"),
    [("--temperature", "nan"), ("--temperature", -1), ("--top-p", 90), ("--top-k", -1), ("--seed", -1)],
)
def test_bad_settings(package, flag, value):
    result = generate(package, "--ids", 1, flag, value)
    assert (result.exit_code, flag in result.stderr) == (2, True)


def test_a_bad_setting_of_the_checkpoints_can_be_overridden():
    with pytest.raises(mil_lower.InvalidError, match="top_p in the package's generation settings is 'high'"):
        Sampling.of({"top_p": "high"})
    assert Sampling.of({"top_p": "high", "top_k": None}, seed=3, top_p=0.5) == Sampling(top_p=0.5, seed=3)
