"""Which layouts are flagged, the compute units that follow, and the memory that a phone needs."""

import pytest

import mil_lower
from mil_lower import graph as g
from mil_lower import summary as summary_module
from mil_lower.package.reading import read_package
from mil_lower.placement import cautions, costs
from mil_lower.placement.footprint import footprint
from mil_lower.placement.loading import default_compute_units
from mil_lower.summary import summarize
from tests.converters.checkpoint import tiny
from tests.mil_lower.device import stand_in
from tests.test_stored_formats import FORMAT_1


def with_states(*widths):
    net = g.Graph()
    x = net.input("x", "float16", (1,))
    for number, width in enumerate(widths):
        held = net.state(f"s{number}", "float16", (2, width))
        net.update(f"s{number}", g.tanh(held) * x)
        net.output(f"y{number}", held * 2)
    return net


@pytest.mark.parametrize(
    ("functions", "widths", "rules"),
    [
        (1, [32], []),
        (2, [64], []),
        (1, [32, 32], []),
        (1, [33], ["C8"]),
        (1, [32, 64], ["N28"]),
        (2, [32, 32], ["C11"]),
    ],
)
def test_layouts_that_are_reported_to_fail_keep_off_the_neural_engine(functions, widths, rules, tmp_path):
    models = {f"f{number}": with_states(*widths) for number in range(functions)}
    summary = mil_lower.convert(models, tmp_path / "m.mlpackage", precision="fp16")
    assert [found.rule for found in cautions.find_cautions(read_package(summary.package).program)] == rules
    assert summary.compute_units == ("CPU_AND_GPU" if rules else "ALL")
    assert ("none would run there" in summary.neural_engine) == bool(rules)


def test_the_releases_decoders_keep_their_units():
    assert default_compute_units(read_package(FORMAT_1 / "decoder.mlpackage")) == "CPU_AND_GPU"


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    folder = tiny.write(tmp_path_factory.mktemp("llama"))
    return mil_lower.convert(folder, folder / "m.mlpackage", context=65, precision="fp16").package


@pytest.fixture
def large(monkeypatch):
    """As if every product took long on the CPU."""
    cost = costs.CostModel.cost
    monkeypatch.setattr(costs.CostModel, "cost", lambda self, op: cost(self, op)._replace(cpu=1e9))


def test_a_language_model_goes_to_the_neural_engine_and_falls_back(decoder, large, monkeypatch):
    summary = summarize(read_package(decoder))
    assert (summary.compute_units, "100% would run there" in summary.neural_engine) == ("CPU_AND_NE", True)
    stand_in.install(monkeypatch, "load:raise:CPU_AND_NE")
    with pytest.warns(UserWarning, match="planted fault in load\nIt is loaded for CPU_AND_GPU"):
        model = mil_lower.load(decoder, runtime="coreml")
    assert model.compute_units == "CPU_AND_GPU"
    assert model.predict({"input_ids": [[1]], "position": [0]}, function="decode")["logits"].shape == (1, 1, 70)
    with pytest.raises(mil_lower.UnsupportedError, match="for CPU_AND_NE"):
        mil_lower.load(decoder, runtime="coreml", compute_units="CPU_AND_NE")


def test_a_package_that_is_too_large_is_not_said_to_run_there(decoder, large, monkeypatch):
    monkeypatch.setattr(cautions, "_MOST_BYTES_ON_IOS", 1000)
    text = str(summarize(read_package(decoder)))
    assert ("would run there" in text, "too large to run there" in text, "--part-size" in text) == (False, True, True)


@pytest.mark.parametrize(("room", "advice"), [(130_000, None), (100_000, "--weights int8"), (60_000, "fewer bits")])
def test_the_memory_on_a_phone(decoder, room, advice, monkeypatch):
    monkeypatch.setattr(summary_module, "PHONE_BYTES", room)
    summary = summarize(read_package(decoder))
    layer, cache = 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32), 2 * 4 * 2 * 128 * 32
    # The package, and for `fill` one layer and the next one's keys and values. The rest is small tables.
    assert summary.phone_bytes == pytest.approx(2 * layer + 2 * 70 * 32 + layer + 4 * 16 * 32 + cache, rel=0.08)
    assert [advice in note for note in summary.notes if "Warning" in note] == ([True] if advice else [])


def test_two_functions_that_decode_hold_the_head_twice_and_fp32_shrinks_fourfold(tmp_path, monkeypatch):
    monkeypatch.setattr(summary_module, "PHONE_BYTES", 250_000)
    folder = tiny.write(tmp_path, max_position_embeddings=257)
    summary = mil_lower.convert(folder, folder / "m.mlpackage", context=257, precision="fp32")
    memory = footprint(read_package(summary.package))
    assert memory.copies >= 4 * (2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 48 * 32) + 70 * 32)
    assert "--weights int8" in str(summary)
