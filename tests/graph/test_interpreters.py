import numpy as np
import pytest

import mil_lower
from mil_lower import graph as g
from mil_lower.converters.reference import GraphReference, Step
from mil_lower.graph import ops
from mil_lower.graph.constants import as_dim
from mil_lower.graph.evaluation import Evaluator, compute
from mil_lower.graph.in_place import writes_in_place
from mil_lower.graph.passes import simplify
from mil_lower.graph.passes.running import run_passes
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import rewrite, translate
from tests.support import f32


def looping():
    net = g.Graph()
    x = net.input("x", "float32", (2,))
    step = g.exp(x)
    net.output("y", g.while_loop(lambda n, v: n < 3, lambda n, v: [n + 1, v + step], [0, x * x])[1])
    return net, x, step


def test_readers_include_those_inside_a_loop():
    net, x, step = looping()
    readers = Readers(net.results)
    assert [node.op.name for node in readers.of(x)] == ["exp", "multiply"]
    assert [node.op.name for node in readers.of(step)] == ["add"]
    assert (readers.count(x), readers.count(step)) == (3, 2)
    assert readers.is_returned(net.outputs["y"]) and not readers.is_returned(step)
    assert readers.is_last(net.outputs["y"].node, step)


def test_a_rewrite_leaves_the_readers_of_another_graph_alone():
    """Both graphs hold `product`, and only in the first may the bias be folded into it."""
    nets = g.Graph(), g.Graph()
    x = nets[0].input("x", "float32", (1, 2))
    nets[1].inputs = nets[0].inputs
    product = g.linear(x, np.eye(2) * 2)
    for net in nets:
        net.output("y", product + f32(1, 2))
    nets[1].output("product", product)
    assert [[node.op.name for node in simplify(net).nodes] for net in (*nets, nets[0])] == [
        ["linear"],
        ["linear", "add"],
        ["linear"],
    ]


def test_a_pass_with_nothing_to_do_copies_nothing():
    net = g.Graph()
    net.output("y", g.exp(net.input("x", "float32", (2,))) + 1)
    assert rewrite(net, lambda node, readers: None).nodes == net.nodes


def test_another_meaning_reaches_into_loops():
    def subtracting(node, arrays, attrs):
        return [arrays[0] - arrays[1]] if node.op is ops.add and arrays[0].ndim else compute(node, arrays, attrs)

    def rebuilt(node, operands, attrs):
        return (ops.subtract if node.op is ops.add and operands[0].ndim else node.op).apply(*operands, **attrs)

    net, x, _ = looping()
    want = f32(0, 4) - 3 * np.exp(f32(0, 2))
    np.testing.assert_allclose(Evaluator({x: f32(0, 2)}, subtracting).run(net.results)[0], want, rtol=1e-6)
    np.testing.assert_allclose(translate(net, rebuilt).evaluate({"x": f32(0, 2)})["y"], want, rtol=1e-6)


def test_the_tests_verify_the_graph_after_each_pass():
    def lose_the_input(graph):
        graph.inputs = {}
        return graph

    with pytest.raises(AssertionError, match="lose_the_input left a broken graph"):
        run_passes(looping()[0], [lose_the_input])


def test_the_graph_can_be_dumped_after_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("MIL_LOWER_DUMP", str(tmp_path / "dump"))
    mil_lower.convert(looping()[0], tmp_path / "m.mlpackage", precision="fp16")
    files = sorted((tmp_path / "dump").iterdir(), key=lambda file: int(file.name.partition("-")[0]))
    names = [file.stem.rpartition("-")[2] for file in files]
    assert names.index("recognize_patterns") < names.index("apply_plan") < names.index("decompose")
    assert "float16" not in files[0].read_text() and "float16" in files[-1].read_text()


def test_a_reference_that_writes_its_state_in_place_leaves_earlier_results_alone():
    net = g.Graph()
    rows, row = net.state("rows", "float32", (3,)), net.input("row", "float32", (1,))
    written = ops.update_slice(rows, row, [as_dim(net.input("at", "int32", ()), 0, 2)])
    net.update("rows", written)
    net.output("sum", written.sum())
    assert writes_in_place(net) == {written.node}
    start = np.float32([1, 1, 1])
    steps = [Step("", "f", {"row": [5 + n], "at": n}, n > 0, {} if n else {"rows": start}) for n in range(2)]
    found = list(GraphReference({"f": net}).run(steps))
    assert [step["state rows"].tolist() for step in found] == [[5, 1, 1], [5, 6, 1]]
    assert ([step["sum"] for step in found], start.tolist()) == ([7, 12], [1, 1, 1])
