"""Replacing tensors, calls side by side, and the frugal mode."""

import math
import resource
import tracemalloc

import numpy as np
import pytest
from coremltools.converters.mil.mil import get_new_symbol

from mil_lower.apple import ct, mb, types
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


def test_calls_of_different_lengths_share_a_product(tmp_path):
    weight, bias = RANDOM.integers(-9, 9, (5, 4)).astype(np.float32), f32(1, 2, 3, 4, 5)
    inputs = [ct.TensorType("x", (2, ct.RangeDim(1, 9), 4))]
    specs = [mb.TensorSpec((2, get_new_symbol(), 4))]
    package = save(
        tmp_path / "m.mlpackage", lambda x: mb.linear(x=x, weight=weight, bias=bias, name="y"), specs, inputs=inputs
    )
    given = [RANDOM.integers(-9, 9, (2, length, 4)) for length in (3, 1, 7)]
    for x, outputs in zip(given, Simulator(package).run_programs([Call({"x": x}) for x in given]), strict=True):
        np.testing.assert_array_equal(outputs["y"], x @ weight.T + bias)


CODES = RANDOM.integers(0, 8, (4096, 64)).astype(np.uint8)
SCALES = RANDOM.integers(1, 9, (4096, 64)).astype(np.float16)
LEVELS = RANDOM.integers(-9, 9, (4, 8)).astype(np.float16)
IOS17, IOS18 = ct.target.iOS17, ct.target.iOS18


def _packed(bits):
    return CODES.astype(types.nptype_from_builtin(types.string_to_builtin(f"uint{bits}")))


TABLES = {
    "plain": (IOS18, lambda: SCALES, SCALES),
    "blocks": (
        IOS18,
        lambda: mb.constexpr_blockwise_shift_scale(data=_packed(4), scale=SCALES[::2, ::32].copy()),
        CODES * SCALES[::2, ::32].repeat(2, 0).repeat(32, 1),
    ),
    "scaled-rows": (
        IOS17,
        lambda: mb.constexpr_affine_dequantize(
            quantized_data=CODES, zero_point=np.uint8(0), scale=SCALES[:, 0], axis=0
        ),
        CODES * SCALES[:, :1],
    ),
    "scaled-columns": (
        IOS17,
        lambda: mb.constexpr_affine_dequantize(quantized_data=CODES, zero_point=np.uint8(0), scale=SCALES[0], axis=1),
        CODES * SCALES[:1],
    ),
    "palettes": (
        IOS18,
        lambda: mb.constexpr_lut_to_dense(indices=_packed(3), lut=LEVELS.reshape(4, 1, 8, 1)),
        LEVELS[np.arange(4096)[:, None] // 1024, CODES],
    ),
    "packed-palette": (
        IOS17,
        lambda: mb.constexpr_lut_to_dense(
            indices=(CODES[:, ::2] | CODES[:, 1::2] << 4).ravel(), lut=LEVELS[:2].ravel(), shape=np.uint32([4096, 64])
        ),
        LEVELS[0, CODES],
    ),
}


@pytest.mark.parametrize(("target", "table", "want"), TABLES.values(), ids=TABLES)
def test_a_gather_decodes_only_its_rows(tmp_path, target, table, want):
    rows = i32([4095, 0, 1], [2048, 1023, 0])
    package = save(tmp_path / "m.mlpackage", lambda i: mb.gather(x=table(), indices=i, name="y"), [spec(rows)], target)
    simulator = Simulator(package, keep_weights=False)
    tracemalloc.start()
    y = simulator.predict({"i": rows})["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(y, want[rows])
    assert peak < CODES.size
    with pytest.raises(UndefinedError, match="index 4096 is out of range"):
        simulator.predict({"i": rows + 1})


def test_a_state_takes_memory_only_where_it_is_written(tmp_path):
    shape = (256, 1 << 18)  # 268 MB as it is held.

    def build(x, cache):
        written = mb.slice_update(x=mb.read_state(input=cache), update=x, begin=[0, 0], end=[256, 1])
        return mb.slice_by_size(
            x=mb.coreml_update_state(state=cache, value=written), begin=[9, 0], size=[1, 2], name="y"
        )

    x = np.ones((256, 1), np.float16)
    simulator = Simulator(save(tmp_path / "m.mlpackage", build, [spec(x), mb.StateTensorSpec(shape, types.fp16)]))
    state, before = simulator.make_state(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    array = id(state._buffer("cache").array)
    assert simulator.predict({"x": x}, state)["y"].tolist() == [[1, 0]]
    assert id(state._buffer("cache").array) == array
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 2000


def test_a_slow_function_of_a_large_fp16_tensor_is_still_right_to_the_last_bit(tmp_path):
    x = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    package = save(tmp_path / "m.mlpackage", lambda x: mb.erf(x=x, name="y"), [spec(x)])
    want = np.array([math.erf(number) for number in x.tolist()], np.float32).astype(np.float16)
    np.testing.assert_array_equal(Simulator(package).predict({"x": x})["y"], want)
