"""The pass alone: a graph's parts, called in turn, are the graph."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from mil_lower import graph as g
from mil_lower.cutting import cut, weight_bytes
from tests.support import noise

WIDTH, MATRIX = 40, 40 * 40 * 4
KINDS = st.sampled_from(["layer", "layer", "tied", "residual", "gate", "state", "counter", "output", "scalar"])


def network(kinds, picks):
    net = g.Graph()
    values = [net.input("x", "float32", (g.dim("t", 1, 5), WIDTH))]
    offset, tied = net.input("offset", "float32", (WIDTH,)), g.constant(noise(WIDTH, WIDTH, seed=99) / 6)
    for number, (kind, pick) in enumerate(zip(kinds, picks, strict=False)):
        x, earlier = values[-1], values[pick % len(values)]
        if kind in ("layer", "tied"):
            x = g.tanh(x @ (tied if kind == "tied" else noise(WIDTH, WIDTH, seed=number) / 6) + 2 * offset)
        elif kind == "state":
            held = net.state(f"s{number}", "float32", (WIDTH,))
            x = x + held
            net.update(f"s{number}", g.mean(earlier, axis=0))
        elif kind == "counter":
            x = x + (count := net.state(f"s{number}", "float32", (1,)))
            net.update(f"s{number}", count + 1)
            net.output(f"count{number}", count * 2)
        elif kind == "output":
            net.output(f"y{number}", earlier)
        else:
            x = {"residual": x + earlier, "gate": g.where(earlier > 0, x, 1), "scalar": x * g.mean(earlier)}[kind]
        values.append(x)
    net.output("y", values[-1])
    return net


@given(st.lists(KINDS, min_size=2, max_size=12), st.lists(st.integers(0, 11), min_size=12), st.integers(1, 3))
def test_the_parts_in_turn_give_the_wholes_results(kinds, picks, matrices):
    net = network(kinds, picks)
    parts = [part["main"] for part in cut({"main": net}, matrices * (MATRIX + 1000), generates=False)]
    assert sorted(name for part in parts for name in part.states) == sorted(net.states)
    theirs, ours = {}, {}
    for rows in (2, 5):
        values = {"x": noise(rows, WIDTH, seed=rows), "offset": noise(WIDTH)}
        want = net.evaluate(values, theirs)
        for part in parts:
            values |= part.evaluate({name: values[name] for name in part.inputs}, ours)
        for name in want:
            np.testing.assert_allclose(values[name], want[name], rtol=1e-5, atol=1e-6)


def test_cuts_fall_between_blocks_and_the_parts_are_even():
    net = g.Graph()
    x = net.input("x", "float32", (3, WIDTH))
    for block in range(6):
        x = x + g.tanh(x @ noise(WIDTH, 4 * WIDTH, seed=block)) @ noise(4 * WIDTH, WIDTH, seed=block)
    net.output("y", x)
    parts = cut({"main": net}, 45 * MATRIX, generates=False)  # Five blocks and a half would fit.
    assert [round(weight_bytes(part) / (8 * MATRIX)) for part in parts] == [3, 3]
    assert [value.shape for value in parts[1]["main"].inputs.values()] == [(3, WIDTH)]


def test_a_counter_stays_in_the_part_that_reads_it():
    parts = cut({"main": network(["counter", "layer", "layer", "layer"], [0] * 4)}, MATRIX + 1000, generates=False)
    assert [list(part["main"].states) for part in parts] == [["s0"], [], []]
