"""States that are kept exactly. A long stream is entered late, by writing the state that it would have reached."""

import math
from dataclasses import replace

import numpy as np
import pytest

import mil_lower
from mil_lower import graph as g
from mil_lower.conversion.building import build
from mil_lower.conversion.members import read_members
from mil_lower.conversion.options import Options
from mil_lower.conversion.pipeline import prepare
from mil_lower.graph import ops
from mil_lower.legalize.states import widen_states
from mil_lower.precision.feedback import accumulators, fed_back
from tests.support import f32, noise, onnx_runtime, parse, snr_db


def opened(model, folder, **options):
    summary = mil_lower.convert(model, folder / "m.mlpackage", **options)
    return summary, mil_lower.load(summary.package, runtime="simulator")


def started_from(model, values):
    state = model.make_state()
    for name, value in values.items():
        state.write_state(name, value)
    return state


def test_numbers_of_every_size_come_back_as_they_went_in(tmp_path):
    rng = np.random.default_rng(0)
    spread = np.ldexp(rng.uniform(-1, 1, 488), rng.integers(-110, 128, 488)).astype(np.float32)
    powers = f32(1, 2048, 2.0**-100, 2.0**127)
    edges = [f32(0, np.inf, np.nan, np.finfo(np.float32).max), powers, np.nextafter(powers, np.float32(0))]
    given = {
        "float": np.concatenate([spread, *edges, *map(np.negative, edges)]).reshape(2, 2, 2, 2, 2, 16),
        "double": np.array(123456.75),
        "complex": np.complex64([1e9 + 1e-9j, -0.1j]),
        "int": np.array([0, -1, 2047, 2048, 2**22, 2**31 - 1, -(2**31)]),
        "byte": np.uint8([0, 255]),
        "bool": np.array([True, False]),
    }
    net = g.Graph()
    for name, array in given.items():
        net.output(f"old_{name}", net.state(name, array.dtype, array.shape))
        net.update(name, net.input(f"new_{name}", array.dtype, array.shape))
    _, model = opened(net, tmp_path, precision="fp32")
    inputs, fresh = {f"new_{name}": array for name, array in given.items()}, model.make_state()
    assert not any(array.any() for array in model.predict(inputs, fresh).values())
    for state in (fresh, started_from(model, given)):
        read = {name: state.read_state(name) for name in given}
        outputs = model.predict(inputs, state)
        for name, array in given.items():
            np.testing.assert_array_equal(read[name], array, strict=True)
            np.testing.assert_array_equal(outputs[f"old_{name}"], array, strict=True)


# Each takes NumPy or our ops, the input and the old states. It gives the output and the new states.
def running_mean(lib, x, total, count):
    return x - (total + x) / (count + 1), total + x, count + 1


def cumulative_norm(lib, x, total, squares, count):
    total, squares, count = total + x.sum(), squares + (x * x).sum(), count + 8
    mean = total / count
    return (x - mean) / lib.sqrt(squares / count - mean * mean + 1e-5), total, squares, count


def welford(lib, x, mean, spread, count):
    new = mean + (x - mean) / (count + 1)
    spread = spread + (x - mean) * (x - new)
    return (x - new) / lib.sqrt(spread / (count + 1) + 1e-5), new, spread, count + 1


def moving_average(lib, x, average):
    average = 0.999 * average + 0.001 * x
    return x - average, average


def oscillator(lib, x, phase):
    phase = phase + (x * 1e-3 + 0.3)
    return lib.sin(phase), phase


def wrapped_oscillator(lib, x, phase):
    phase = (phase + (x * 1e-3 + 0.3)) % (2 * math.pi)
    return lib.sin(phase), phase


def every_third(lib, x, count):
    return lib.where(count % 3 < 1, x, -x), count + 1


def late(size, shape=(8,)):
    return np.full(shape, size, np.float32)


LATE = {
    running_mean: [late(-2e6), late(1e5, ())],
    cumulative_norm: [late(-2e7, ()), late(4.09e8, ()), late(1e6, ())],
    welford: [late(-20.01), late(9e5), late(1e5, ())],
    moving_average: [late(-15)],
    oscillator: [late(3000)],
    wrapped_oscillator: [late(5)],
    every_third: [late(1e5, ())],
}


def streaming(step, states):
    net = g.Graph()
    old = [net.state(f"s{index}", array.dtype, array.shape) for index, array in enumerate(states)]
    y, *new = step(ops, net.input("x", "float32", (8,)), *old)
    net.output("y", y)
    for name, value in zip(net.states, new, strict=True):
        net.update(name, value)
    return net


@pytest.mark.parametrize(("step", "precision"), [*((step, "fp16") for step in LATE), (running_mean, "auto")])
@pytest.mark.slow
def test_a_memory_holds_late_in_a_stream(step, precision, tmp_path):
    states = LATE[step]
    _, model = opened(streaming(step, states), tmp_path, precision=precision)
    held = started_from(model, {f"s{index}": array for index, array in enumerate(states)})
    for x in noise(20, 8) * 3 - 20:
        want, *states = step(np, x, *states)
        got = model.predict({"x": x}, held)["y"]
    assert snr_db(got, want) > 45
    for index, array in enumerate(states):
        np.testing.assert_allclose(held.read_state(f"s{index}"), array, rtol=1e-6)


@pytest.mark.slow
def test_an_onnx_model_counts_and_averages_past_2048_calls(tmp_path):
    source = parse(
        """(float[4] x, float[4] total, int64 count) => (float[4] y, float[4] sum, int64 next)
        {sum = Add(total, x)  next = Add(count, one)  n = Cast<to=1>(next)  y = Div(sum, n)}""",
        one=np.int64(1),
    )
    _, model = opened(source, tmp_path, state={"total": "sum", "count": "next"})
    frames, state = noise(2100, 4) + 50, model.make_state()
    state.write_state("total", frames[:2000].sum(0))
    state.write_state("count", 2000)
    for x in frames[2000:]:
        got = model.predict({"x": x}, state)["y"]
    assert snr_db(got, frames.mean(0)) > 60
    np.testing.assert_array_equal(state.read_state("count"), np.int64(2100), strict=True)
    feeds = {"x": x, "total": state.read_state("total"), "count": np.array(2100)}
    assert snr_db(model.predict({"x": x}, state)["y"], onnx_runtime(source, feeds)["y"]) > 60


W = noise(8, 8) / 3


def gate(x):
    return ops.sigmoid(x @ W)


@pytest.mark.parametrize(
    ("update", "grows"),
    [
        (lambda old, x: old - x @ W, True),
        (lambda old, x: ops.where(x > 0, 0, old) + 1, True),
        (lambda old, x: old * (1 - ops.cast(x > 0, "float32")) + x, True),
        (lambda old, x: ops.cond(x.sum() > 0, lambda: old + x, lambda: old)[0], True),
        (lambda old, x: ops.while_loop(lambda s: s.sum() < x.sum(), lambda s: s + 1, [old])[0], True),
        (lambda old, x: ops.concatenate([old[:7] + x[:7], old[7:] + 1], 0), True),
        (lambda old, x: old + 0.001 * (x - old), False),
        (lambda old, x: ops.maximum(old / 1.001, abs(x)), False),
        (lambda old, x: 0.5 * old + x, None),
        (lambda old, x: old + 0.5 * (x - old), None),
        (lambda old, x: gate(x) * old + ops.tanh(x), None),
        (lambda old, x: old + gate(x) * (ops.tanh(x + old @ W) - old), None),
    ],
)
def test_which_updates_accumulate(update, grows):
    net = streaming(lambda lib, x, old: (x, update(old, x)), [late(0)])
    assert list(fed_back(net)) == ["s0"]
    assert accumulators(net).get("s0") is grows


def test_delay_lines_and_caches_are_not_fed_back():
    net = g.Graph()
    x, at = net.input("x", "float32", (1, 8)), g.as_dim(net.input("at", "int32", (1,)), 0, 3)
    first, second, cache = (net.state(name, "float32", (4, 8)) for name in ("first", "second", "cache"))
    net.update("first", ops.concatenate([first[1:], x], 0))
    net.update("second", ops.concatenate([second[1:], first[:1] @ W], 0))
    net.update("cache", ops.update_slice(cache, cache[:1] @ W, (at, 0)))
    assert not fed_back(net)


def test_states_that_feed_each_other_are_fed_back():
    net = streaming(lambda lib, x, a, b: (x, b * 2, a), [late(0), late(0)])
    assert {name: [node.op.name for node in path] for name, path in fed_back(net).items()} == {
        "s0": ["multiply"],
        "s1": ["multiply"],
    }


@pytest.mark.parametrize("counter", ["float32", "int64"])
def test_layers_after_a_total_is_back_in_range_stay_in_fp16(counter, tmp_path):
    def step(lib, x, total, count, hidden):
        y, total, _ = running_mean(lib, x @ W, total, ops.cast(count, "float32"))
        hidden = ops.tanh(y @ W + hidden @ W)
        return hidden, total, count + 1, hidden

    summary, _ = opened(streaming(step, [late(0), np.zeros((), counter), late(0)]), tmp_path, precision="fp16")
    assert [state.type.split()[-1] for state in summary.states[::2]] == ["[32]", "[8]"]
    assert not any(region.macs for region in summary.fp32_regions)


def test_widening_drops_the_rounding_of_what_is_moved_into_a_state():
    net = g.Graph()
    x, line = net.input("x", "float32", (1,)), net.state("line", "float16", (2,))
    net.update("line", ops.update_slice(line, ops.cast(x, "float16"), (1,)))
    net.output("y", line * 2)
    wide, state = widen_states(net, ["line"]), {}
    assert wide.evaluate({"x": [100000.5]}, state)["y"].dtype == np.float16
    np.testing.assert_array_equal(state["line"], f32(0, 100000.5), strict=True)


def test_a_prepared_model_can_be_built_with_or_without_a_widened_state(tmp_path):
    net = streaming(lambda lib, x, old: (old + 0, ops.tanh(x + old @ W)), [late(0)])
    options = Options.of(precision="fp16")
    plain = prepare(read_members(net, options, None, None), options)
    wide = replace(plain, graphs={"main": widen_states(plain.graphs["main"], ["s0"])})
    errors, start = [], noise(8)
    for name, prepared in (("wide", wide), ("plain", plain)):
        (tmp_path / name).mkdir()
        build(prepared, tmp_path / name)
        model = mil_lower.load(tmp_path / name, runtime="simulator")
        model.predict({"x": late(0)}, state := started_from(model, {"s0": start}))
        errors.append(np.abs(state.read_state("s0") - np.tanh(start @ W)).max())
    assert errors[0] < 1e-6 < errors[1] < 1e-2
