"""Spelled-out attention and rotate-half: what is recognised, what is left alone, and that neither changes a result."""

from collections import Counter

import numpy as np
import pytest

from mil_lower import graph as g
from mil_lower.graph import ops
from mil_lower.graph.ops.attention import attend
from mil_lower.graph.ops.floats import isnan
from mil_lower.graph.passes import simplify
from mil_lower.graph.verifier import verify
from mil_lower.legalize.attention import tile_attention
from tests.cases import Case
from tests.support import AVERAGE, assert_close, converted, i32, noise

Q, K, V = noise(2, 4, 3, 8), noise(2, 4, 5, 8), noise(2, 4, 5, 6)
KEEP = (noise(2, 1, 3, 5) > -0.5) & (np.arange(3)[:, None] != 1)  # The second query sees nothing.
BIAS, LOWEST, TRIANGLE = noise(4, 3, 5), np.finfo(np.float32).min, np.tri(3, 5, 1, dtype=bool)


def added(fill, keep=KEEP):
    return np.where(keep, 0, fill).astype(np.float32)


def guarded(scores):
    weights = g.softmax(scores)
    return g.where(isnan(weights), 0, weights)


def repeated(x, axis=2):
    spread = ops.expand_dims(x[:, :2], axis)
    return ops.broadcast_to(spread, (x.shape[0], 2, 2, *x.shape[2:])).reshape(x.shape)


def merged(x):
    return x.reshape(-1, *x.shape[2:])


def as_pytorch_exports_it(q, k, v, mask):
    keys = merged(repeated(k)).mT.reshape(*k.shape[:2], 8, 5)
    return guarded((q * 0.6) @ (keys * 0.6) + mask) @ repeated(v)


def with_merged_heads(q, k, v, mask):
    return g.softmax(merged((merged(q) @ merged(k).mT).reshape(q.shape[0], 4, 3, 5) + mask)) @ merged(v)


def regrouped_between_masks(q, k, v, first, second):
    scores = (q[:2] @ k[:2].mT + first).reshape(4, -1, 3, 5) + second
    return g.softmax(scores) @ v[:2].reshape(4, -1, 5, 6)


def also_returning_weights(q, k, v):
    weights = g.softmax(q @ k.mT)
    return weights @ v, weights


RECOGNISED = {
    "divided": (lambda q, k, v: g.softmax(q @ k.mT / 3) @ v,),
    "matrices": (lambda q, k, v: g.softmax(q[0, 0] @ k[0, 0].T * -2) @ v[0, 0],),
    "shared-keys": (lambda q, k, v: g.softmax(q @ k[0, :1].mT) @ v[0, :1],),
    "softcap": (lambda q, k, v, m: g.softmax(m + g.tanh(q @ k.mT * 0.3 / 2) * 2) @ v, BIAS),
    "infinite-mask-gives-nan": (lambda q, k, v, m: g.softmax(q @ k.mT + m) @ v, added(-np.inf)),
    "lowest-mask-gives-the-mean": (lambda q, k, v, m: guarded(q @ k.mT + m) @ v, added(LOWEST)),
    "mild-mask": (lambda q, k, v, m: g.softmax(q @ k.mT + m) @ v, added(-3)),
    "pytorch": (as_pytorch_exports_it, added(-np.inf)),
    "stored-mask": (lambda q, k, v: guarded(q @ k.mT + added(-np.inf)[0]) @ v,),
    "stored-triangle": (lambda q, k, v: guarded(q @ k.mT + added(LOWEST, TRIANGLE)) @ v,),
    "stored-mild-triangle": (lambda q, k, v: g.softmax(g.where(TRIANGLE, q @ k.mT, -2)) @ v,),
    "filled": (lambda q, k, v, m: g.softmax(g.where(m, -1e4, q @ k.mT)) @ v, ~KEEP),
    "filled-with-infinity": (lambda q, k, v, m: guarded(g.where(m, q @ k.mT, -np.inf)) @ v, KEEP),
    "added-then-filled": (lambda q, k, v, m, b: g.softmax(g.where(m, q @ k.mT + b, -1e9)) @ v, KEEP, BIAS),
    "filled-then-added": (lambda q, k, v, m, b: g.softmax(g.where(m, q @ k.mT, -5) + b) @ v, KEEP, BIAS),
    "added-twice": (lambda q, k, v, m, b: g.softmax(q @ k.mT + b + m) @ v, added(LOWEST), BIAS),
    "merged-heads": (with_merged_heads, added(LOWEST)),
    "heads-in-turn": (lambda q, k, v: g.softmax(q @ repeated(k, 1).mT) @ repeated(v, 1),),
    "only-keys-repeated": (lambda q, k, v: g.softmax(q @ repeated(k).mT) @ v,),
}
LEFT_ALONE = {
    "other-axis": (lambda q, k, v: g.softmax(q @ k.mT, -2) @ v,),
    "weights-returned": (also_returning_weights,),
    "mask-spreads-scores": (lambda q, k, v, m: g.softmax(q[:, :1] @ k[:, :1].mT + m) @ v, BIAS),
    "scaled-after-mask": (lambda q, k, v, m: g.softmax((q @ k.mT + m) * 0.5) @ v, BIAS),
    "regrouped-between-masks": (regrouped_between_masks, BIAS[:2, None], BIAS[2:]),
    "guard-of-two-masks": (lambda q, k, v, m, b: guarded(q @ k.mT + m + b) @ v, added(-np.inf), BIAS),
}


def counts(graph):
    return Counter(node.op.name for node in graph.nodes)


def assert_same(before, after, feeds):
    verify(after)
    got = after.evaluate(feeds)
    for name, want in before.evaluate(feeds).items():
        assert_close(got[name], want, terms=AVERAGE)


@pytest.mark.parametrize("flexible", [False, True])
@pytest.mark.parametrize("name", [*RECOGNISED, *LEFT_ALONE])
def test_attention(name, flexible):
    build, *masks = (RECOGNISED | LEFT_ALONE)[name]
    case = Case(name, build, [Q, K, V, *masks], None)
    graph = case.graph(flexible)
    simple = simplify(graph)
    assert (counts(simple)["attend"], counts(simple)["softmax"]) == ((1, 0) if name in RECOGNISED else (0, 1))
    for form in (simple, tile_attention(simple, 2)):
        assert_same(graph, form, case.feeds)


def recognised(name):
    build, *masks = RECOGNISED[name]
    return next(n for n in simplify(Case(name, build, [Q, K, V, *masks], None).graph()).nodes if n.op is attend)


def test_repeated_heads_and_stored_triangles_are_dropped():
    assert [value.shape[1] for value in recognised("pytorch").operands[:3]] == [4, 2, 2]
    assert len(recognised("stored-triangle").operands) == 4


@pytest.mark.parametrize("tile", [None, 2])
@pytest.mark.parametrize("name", ["pytorch", "filled", "added-then-filled", "filled-with-infinity"])
def test_hidden_rows_in_half_precision(name, tile):
    build, *masks = RECOGNISED[name]
    case = Case(name, build, [Q, K, V, *masks], None)
    _, got = converted(case.graph(), case.feeds, precision="fp16", attention_tile=tile)
    assert_close(got["y0"], case.graph().evaluate(case.feeds)["y0"], 1e-2, terms=AVERAGE)


def on_a_grid(rows, columns):
    """Six keys as two rows of three. Each function gives a query's biases."""
    net = g.Graph("net")
    q, k, v = (net.input(name, "float32", (2, 6, 8)) for name in "qkv")
    bias = (rows(q)[..., None] + columns(q)[..., None, :]).reshape(2, 6, 6)
    net.output("y", g.softmax(q @ k.mT * 0.4 + bias) @ v)
    return net


@pytest.mark.parametrize("is_mask", [False, True])
def test_biases_by_row_and_column_join_the_product(is_mask):
    def columns(q):
        return g.where(np.array([True, False, True]), q[..., :3], -np.inf) if is_mask else q @ noise(8, 3)

    simple = simplify(graph := on_a_grid(lambda q: q @ noise(8, 2), columns))
    (q, _, _, _, *masks) = next(node for node in simple.nodes if node.op is attend).operands
    assert (q.shape[-1], len(masks)) == ((8, 1) if is_mask else (8 + 2 + 3, 0))
    assert_same(graph, simple, dict(zip("qkv", noise(3, 2, 6, 8), strict=True)))


@pytest.mark.parametrize(
    ("heads", "softcap", "is_dropped"),
    [
        (lambda k: g.transpose(k.reshape(6, 2, 4), (1, 0, 2)), 0, True),
        (lambda k: g.transpose(k.reshape(6, 2, 4), (1, 0, 2)), 30, False),
        (lambda k: k.reshape(2, 6, 4), 0, False),  # The bias then differs from key to key.
    ],
)
def test_a_large_bias_of_the_keys_is_dropped(heads, softcap, is_dropped):
    net = g.Graph("net")
    q, x = net.input("q", "float32", (2, 6, 4)), net.input("x", "float32", (6, 8))
    net.output("y", g.attention(q, heads(ops.linear(x, noise(8, 8), 4 * noise(8))), q, softcap=softcap))
    (layer,) = (node for node in simplify(net).nodes if node.op is ops.linear)
    assert len(layer.operands) == 3 - is_dropped
    assert_same(net, simplify(net), {"q": noise(2, 6, 4), "x": noise(6, 8)})


ANGLES = noise(9, 4)
DOUBLED = np.concatenate([ANGLES, ANGLES], -1)


def turned(x, cos, sin, sign=-1):
    lo, hi = x[..., :4], x[..., 4:]
    return x * cos + sin * g.concatenate([-hi, lo] if sign < 0 else [hi, -lo], -1)


def from_positions(x, positions):
    angles = positions.astype("float32")[:, None] * ANGLES[0]
    doubled = g.concatenate([angles, angles], -1)
    return turned(x, (g.cos(doubled) * 1.1)[None], (g.sin(doubled) * 1.1)[None])


ROTATIONS = {
    "stored": (lambda x, p: turned(x, np.cos(DOUBLED[:3]), np.sin(DOUBLED[:3])), 1),
    "looked-up": (lambda x, p: turned(x, g.take(np.cos(DOUBLED), p), g.take(np.sin(DOUBLED), p)), 1),
    "computed": (from_positions, 1),
    "part-of-the-head": (lambda x, p: from_positions(g.concatenate([x, x * x], -1)[..., 2:10], p), 1),
    "halves-differ": (lambda x, p: turned(x, noise(3, 8), np.sin(DOUBLED[:3])), 0),
    "tables-unknown": (lambda x, p: turned(x, x[0], x[1]), 0),
    "other-way-round": (lambda x, p: turned(x, np.cos(DOUBLED[:3]), np.sin(DOUBLED[:3]), sign=1), 0),
}


@pytest.mark.parametrize("name", ROTATIONS)
def test_rotate_half(name):
    build, expected = ROTATIONS[name]
    case = Case(name, build, [Q, i32(7, 0, 2)], None)
    simple = simplify(graph := case.graph())
    assert counts(simple)["rope"] == expected
    assert_same(graph, simple, case.feeds)
