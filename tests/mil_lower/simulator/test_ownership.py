"""Scatters write in place where they can, and no one who still needs the old contents sees it."""

import numpy as np
import pytest

import mil_lower
from mil_lower.apple import mb
from mil_lower.simulator import Simulator, ownership, tensors
from tests.mil_lower.simulator.programs import f32, i32, run, save, spec
from tests.support import converted, noise, onnx_runtime, parse, snr_db

ROWS, WIDTH = 60, 3


@pytest.fixture
def whole_passes(monkeypatch):
    """A list that grows whenever a buffer of ROWS rows is copied, cast or rounded as a whole."""
    passes, copy, hold = [], ownership._copy, tensors.TensorType.hold

    def counted_hold(declared, array, overwrite=False):
        held = hold(declared, array)
        passes.extend(["round"] * (held is not array and array.size >= ROWS))
        return held

    monkeypatch.setattr(ownership, "_copy", lambda value: passes.append("copy") or copy(value))
    monkeypatch.setattr(tensors.TensorType, "hold", counted_hold)
    return passes


SCAN = f"""(float[{WIDTH}] s, float[{ROWS},{WIDTH}] x) => (float[{WIDTH}] t, TYPE[{ROWS},{WIDTH}] y) {{
    t, y = Scan<num_scan_inputs=1, body = b (float[{WIDTH}] a, float[{WIDTH}] r) => (float[{WIDTH}] c, TYPE[{WIDTH}] d)
    {{c = Add(a, r) d = Cast<to=CODE>(c)}}>(s, x)}}"""


@pytest.mark.parametrize("precision", ["fp32", "fp16", "auto"])
@pytest.mark.parametrize(("dtype", "code"), [("float", 1), ("int64", 7), ("bool", 9)])
def test_a_scan_does_not_pass_over_its_output_in_each_iteration(whole_passes, tmp_path, precision, dtype, code):
    model = parse(SCAN.replace("TYPE", dtype).replace("CODE", str(code)))
    feeds = {"s": np.zeros(WIDTH, np.float32), "x": np.rint(noise(ROWS, WIDTH))}
    summary = mil_lower.convert(model, tmp_path / "m.mlpackage", precision=precision)
    whole_passes.clear()  # Those of its own runs.
    got = mil_lower.load(summary.package, runtime="simulator").predict(feeds)
    assert "while_loop" in summary.op_types
    np.testing.assert_array_equal(got["y"], onnx_runtime(model, feeds)["y"])
    assert len(whole_passes) < 10


def test_a_recurrent_layer_does_not_either(whole_passes):
    text = f"(float[{ROWS},1,2] x) => (float[{ROWS},1,1,3] y) {{y = RNN<hidden_size=3, clip=9.0>(x, w, r)}}"
    model, feeds = parse(text, w=noise(1, 3, 2), r=noise(1, 3, 3) / 4), {"x": noise(ROWS, 1, 2)}
    summary, got = converted(model, feeds, precision="fp16")
    assert "while_loop" in summary.op_types
    assert snr_db(got["y"], onnx_runtime(model, feeds)["y"]) > 50
    assert len(whole_passes) < 10


def vector(i):
    return mb.expand_dims(x=i, axes=[0])


def put(buffer, i, row):
    return mb.scatter(data=buffer, indices=vector(i), updates=row, mode="update")


def repeat(times, step, first):
    """The result of `first = step(first, i)` for each i."""
    return mb.while_loop(
        _cond=lambda i, _: mb.less(x=i, y=times),
        _body=lambda i, value: (mb.add(x=i, y=1), step(value, i)),
        loop_vars=(0, first),
    )[1]


WRITES = {
    "scatter": put,
    "scatter-add": lambda b, i, row: mb.scatter(data=b, indices=vector(i), updates=row, mode="add"),
    "scatter_nd": lambda b, i, row: mb.scatter_nd(data=b, indices=vector(vector(i)), updates=row, mode="update"),
    "scatter_along_axis": lambda b, i, row: mb.scatter_along_axis(data=b, indices=vector(i), updates=row, mode="max"),
    "slice_update": lambda b, i, row: mb.slice_update(x=b, update=row, begin=vector(i), end=vector(mb.add(x=i, y=1))),
    "between-reshapes": lambda b, i, row: mb.reshape(
        x=put(mb.reshape(x=b, shape=[ROWS, 1]), i, vector(row)), shape=[ROWS]
    ),
    "in-a-branch": lambda b, i, row: mb.cond(
        pred=mb.less(x=i, y=ROWS), _true_fn=lambda: put(b, i, row), _false_fn=lambda: mb.identity(x=b)
    ),
    "in-an-inner-loop": lambda b, i, row: repeat(2, lambda inner, _: put(inner, i, row), b),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("write", WRITES)
def test_a_loop_copies_its_buffer_once(tmp_path, whole_passes, write, dtype):
    def build(x, row):
        return repeat(ROWS, lambda buffer, i: WRITES[write](buffer, i, row), x)

    x = np.zeros(ROWS, dtype)
    assert run(tmp_path, build, x, np.array([7], dtype))[0].tolist() == [7] * ROWS
    assert len(whole_passes) == 1  # To widen an fp16 input, or to spare the caller's fp32 array.
    assert not x.any()


def test_a_loop_fills_a_list_without_copying_it(tmp_path, whole_passes):
    def build(x):
        empty = mb.make_list(init_length=ROWS, elem_shape=(1,), dtype="fp32")
        full = repeat(ROWS, lambda ls, i: mb.list_write(ls=ls, index=i, value=x), empty)
        return mb.list_gather(ls=full, indices=i32(0, ROWS - 1))

    assert run(tmp_path, build, f32(7))[0].tolist() == [[7], [7]]
    assert whole_passes == []


NINE, FIRST = f32(9), i32(0)


def set_first(buffer):
    return mb.scatter(data=buffer, indices=FIRST, updates=NINE, mode="update")


def read_afterwards(own):
    return mb.add(x=set_first(own), y=own)


def view_read_afterwards(own):
    view = mb.reverse(x=own)
    return mb.add(x=set_first(own), y=view)


def base_read_afterwards(own):
    return mb.add(x=set_first(mb.reshape(x=own, shape=[3])), y=own)


def read_after_the_loop(own):
    return mb.add(x=repeat(2, lambda buffer, _: set_first(buffer), own), y=own)


def read_after_the_branch(own):
    pred = mb.less(x=mb.reduce_min(x=own), y=5.0)
    return mb.add(x=mb.cond(pred=pred, _true_fn=lambda: set_first(own), _false_fn=lambda: mb.abs(x=own)), y=own)


def captured_by_the_loop(own):
    return repeat(2, lambda _, i: mb.scatter(data=own, indices=FIRST, updates=NINE, mode="add"), f32(0, 0, 0))


def carried_twice(own):
    def body(i, changed, kept):
        return mb.add(x=i, y=1), set_first(changed), mb.identity(x=kept)

    return mb.while_loop(_cond=lambda i, *_: mb.less(x=i, y=2), _body=body, loop_vars=(0, own, mb.identity(x=own)))[2]


def updated_by_its_own_view(own):
    return mb.scatter(data=own, indices=i32(0, 1, 2), updates=mb.reverse(x=own), mode="add")


def list_read_afterwards(own):
    old = mb.list_write(ls=mb.make_list(init_length=1, elem_shape=(3,), dtype="fp32"), index=0, value=own)
    new = mb.list_write(ls=old, index=0, value=set_first(mb.list_read(ls=old, index=0)))
    return mb.add(x=mb.list_read(ls=new, index=0), y=mb.list_read(ls=old, index=0))


def starting_from_a_constant(own):
    return repeat(2, lambda b, _: mb.scatter(data=b, indices=i32(0, 1, 2), updates=own, mode="add"), f32(1, 1, 1))


@pytest.mark.parametrize(
    ("build", "want"),
    [
        (read_afterwards, [10, 4, 6]),
        (view_read_afterwards, [12, 4, 4]),
        (base_read_afterwards, [10, 4, 6]),
        (read_after_the_loop, [10, 4, 6]),
        (read_after_the_branch, [10, 4, 6]),
        (captured_by_the_loop, [10, 2, 3]),
        (carried_twice, [1, 2, 3]),
        (updated_by_its_own_view, [4, 4, 4]),
        (list_read_afterwards, [10, 4, 6]),
        (starting_from_a_constant, [3, 5, 7]),
    ],
)
def test_writes_in_place_never_show(tmp_path, build, want):
    """`own` is [1, 2, 3], in an array that the simulator made and could therefore overwrite."""
    x = f32(1, 2, 3)
    simulator = Simulator(save(tmp_path / "m.mlpackage", lambda x: build(mb.abs(x=x)), [spec(x)]))
    for _ in range(2):
        assert [y.tolist() for y in simulator.predict({"x": x}).values()] == [want]


def test_what_an_observer_keeps_is_not_overwritten(tmp_path):
    x, seen = f32(1, 2, 3), {}
    package = save(tmp_path / "m.mlpackage", lambda x: set_first(mb.abs(x=x, name="own")), [spec(x)])
    Simulator(package).predict({"x": x}, observe=seen.__setitem__)
    assert [array.tolist() for array in seen.values()] == [[1, 2, 3], [9, 2, 3]]


def test_a_scatter_that_adds_still_rounds_to_fp16(tmp_path):
    def build(x, one):
        return repeat(4, lambda b, _: mb.scatter(data=b, indices=FIRST, updates=one, mode="add"), x)

    # fp16 has no 2049, so each sum rounds back to 2048.
    assert run(tmp_path, build, np.float16([2048, 5]), np.float16([1]))[0].tolist() == [2048, 5]


@pytest.mark.parametrize(("widens_last", "want"), [(True, 2048), (False, 2048.75)])
def test_a_loop_still_rounds_what_it_carries_in_fp32(tmp_path, widens_last, want):
    def step(total, _):
        half = mb.cast(x=total, dtype="fp16")  # From 2048 on, fp16 has only even numbers.
        if widens_last:
            return mb.cast(x=half, dtype="fp32")
        return mb.add(x=mb.cast(x=half, dtype="fp32"), y=0.75)

    assert run(tmp_path, lambda x: repeat(3, step, x), f32(2048.5))[0].tolist() == [want]
