import numpy as np
import pytest

from scripts.benchmarks import models
from tests.support import converted, noise, onnx_runtime, snr_db

pytestmark = pytest.mark.download
IDS = np.array([[101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102, 0, 0, 0, 0]])


def sentence(length):
    ids = IDS[:, :length]
    return {"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": ids * 0}


def check(path, *feeds, least_db, **options):
    summary, *results = converted(path, *feeds, **options)
    for given, got in zip(feeds, results, strict=True):
        for name, want in onnx_runtime(path, given).items():
            assert snr_db(got[name], want) >= least_db
    return summary


@pytest.mark.parametrize(("precision", "least_db"), [("fp32", 80), ("fp16", 35)])
def test_minilm(precision, least_db):
    options = {"shapes": {"input_ids": (1, 16)}, "precision": precision}
    assert check(models.minilm(), sentence(16), least_db=least_db, **options).ops <= 200


def test_minilm_of_any_length():
    dims = {"batch_size": 1, "sequence_length": "1..16"}
    check(models.minilm(), sentence(1), sentence(7), sentence(16), least_db=80, dims=dims)


@pytest.mark.torch
def test_resnet50():
    assert check(models.resnet50(), {"image": noise(1, 3, 224, 224)}, least_db=80).ops <= 122


@pytest.mark.torch
def test_smollm2_export():
    summary = check(models.smollm2(), {"input_ids": np.arange(32)[None] * 977}, least_db=80)
    assert summary.size < 560e6  # The tied embedding is stored once.
