"""Replacing tensors, calls side by side, and the frugal mode."""

import tracemalloc

import numpy as np
import pytest

from mil_lower.apple import mb, types
from mil_lower.graph.errors import InvalidError
from mil_lower.simulator import Call, Simulator, UndefinedError, weights
from mil_lower.simulator.constants import Constants
from tests.mil_lower.simulator.programs import f16, f32, i32, save, spec

RANDOM = np.random.default_rng(0)


def test_an_observer_replaces_a_tensor(tmp_path):
    def build(x):
        return mb.add(x=mb.abs(x=x, name="size"), y=np.float16(0), name="y")

    simulator = Simulator(save(tmp_path / "m.mlpackage", build, [spec(f16(0, 0))]))
    outputs = simulator.predict({"x": f16(-1, 2)}, observe=lambda name, _: f32(2049, 7) if name == "size" else None)
    assert outputs["y"].tolist() == [2048, 7]
    with pytest.raises(InvalidError, match=r"'size' is declared as \(2,\)"):
        simulator.predict({"x": f16(-1, 2)}, observe=lambda name, _: f32(1))


def test_an_undefined_result_stops_only_its_own_call(tmp_path):
    def build(i):
        return mb.abs(x=mb.gather(x=f32(-5, -6), indices=i, name="picked"), name="y")

    simulator = Simulator(save(tmp_path / "m.mlpackage", build, [spec(i32(0))]))
    first, second, third = simulator.run_programs([Call({"i": i32(index)}) for index in (1, 2, 0)])
    assert (first["y"].tolist(), third["y"].tolist()) == ([6], [5])
    assert isinstance(second, UndefinedError) and second.variable == "picked"


def test_calls_side_by_side_have_their_own_states(tmp_path):
    def build(x, total):
        return mb.coreml_update_state(state=total, value=mb.add(x=mb.read_state(input=total), y=x), name="y")

    specs = [spec(f16(0)), mb.StateTensorSpec((1,), types.fp16)]
    simulator = Simulator(save(tmp_path / "m.mlpackage", build, specs))
    calls = [Call({"x": f16(step)}, simulator.make_state()) for step in (1, 10)]
    simulator.run_programs(calls)
    assert [outputs["y"].item() for outputs in simulator.run_programs(calls)] == [2, 20]
    with pytest.raises(InvalidError, match="a state of their own"):
        simulator.run_programs([calls[0], calls[0]])


@pytest.fixture
def layers(tmp_path, monkeypatch):
    """Eight layers that each reverse their input. The frugal mode has no room for any of them."""
    monkeypatch.setattr(weights, "FRUGAL_BYTES", 0)

    def build(x):
        for index in range(8):
            x = mb.linear(x=x, weight=np.eye(256, dtype=np.float16)[::-1] * (1 + index % 2), name=f"y{index}")
        return x

    return save(tmp_path / "m.mlpackage", build, [spec(np.zeros((1, 256), np.float16))])


def test_the_frugal_mode_holds_one_weight_at_a_time(layers):
    x = RANDOM.integers(-9, 9, (1, 256))
    tracemalloc.start()
    y = Simulator(layers, keep_weights=False).predict({"x": x})["y7"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(y, 16 * x)
    assert peak < 4 * 256 * 256 * 4


def test_calls_side_by_side_decode_each_weight_once(layers, monkeypatch):
    decoded, decode = [], Constants.decode
    monkeypatch.setattr(Constants, "decode", lambda self, literal: decoded.append(literal) or decode(self, literal))
    Simulator(layers, keep_weights=False).run_programs([Call({"x": np.ones((1, 256))})] * 3)
    assert sum(literal.type.shape == (256, 256) for literal in decoded) == 8
