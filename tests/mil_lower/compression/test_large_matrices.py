"""A matrix that is too large to hold is read some rows at a time, by every step of a conversion."""

import numpy as np
import pytest

import mil_lower
from mil_lower.converters.checkpoint.tensors import Entry
from tests.converters.checkpoint import tiny
from tests.support import snr_db

OPTIONS = {"context": 16}


@pytest.mark.parametrize("weights", ["int4", "palette6"])
def test_the_package_is_the_same_and_the_embedding_is_never_whole(weights, tmp_path, monkeypatch):
    model = tiny.write(tmp_path / "model")

    def convert(name):
        summary = mil_lower.convert(model, tmp_path / name, weights=weights, **OPTIONS)
        package = mil_lower.load(summary.package, runtime="simulator")
        return summary, tiny.package_logits(package, tiny.IDS[:16], [16], chunk=16)

    def load(entry, whole=Entry.load):
        assert entry.shape != (70, 32)
        return whole(entry)

    (held, want) = convert("held.mlpackage")
    monkeypatch.setattr(Entry, "load", load)
    sizes = {"graph.rows.MOST_HELD": 2048, "graph.rows._BLOCK": 800, "compression.selection._LARGEST_FILTER_BANK": 0}
    sizes |= {"simulator.preparation._STREAMED": 0, "simulator.ops.linear._BLOCK": 512}
    for name, size in sizes.items():
        monkeypatch.setattr(f"mil_lower.{name}", size)
    streamed, got = convert("streamed.mlpackage")
    assert snr_db(got, want) > 50
    assert streamed.verification.outputs["logits"].snr_db == pytest.approx(
        held.verification.outputs["logits"].snr_db, abs=2
    )
    if weights:
        np.testing.assert_allclose(streamed.compression.outputs[0].kl, held.compression.outputs[0].kl, rtol=0.01)


def test_a_cache_in_a_file_gives_the_same_verdict_and_is_never_copied(tmp_path, monkeypatch):
    monkeypatch.setattr("mil_lower.samples.token_probes.BUDGET", 0)
    model = tiny.write(tmp_path / "model", max_position_embeddings=320)
    held = mil_lower.convert(model, tmp_path / "m.mlpackage", context=320).verification
    monkeypatch.setattr("mil_lower.workflow.paging._LARGE", 0)
    monkeypatch.setattr("mil_lower.simulator.ownership._copy", None)
    paged = mil_lower.verify(model, tmp_path / "m.mlpackage")
    assert paged.passed and paged.outputs == held.outputs and "repeated rows" in str(paged)
