import numpy as np
import scipy.special

from mil_lower import graph as g
from mil_lower.graph import ops
from tests.cases import Case
from tests.support import f32, i32, noise

X, POSITIVE, UNIT = noise(3, 4), np.abs(noise(3, 4)) + 0.5, np.tanh(noise(3, 4)) * np.float32(0.9)
A, B = i32(9, -9, 9, -9, 0, 8), i32(4, 4, -4, -4, 3, -4)
P, Q = np.array([True, True, False, False]), np.array([True, False, True, False])


def unary(names, x):
    return [Case(name, getattr(g, name), [x], getattr(np, name), flexible=name == "exp") for name in names.split()]


def binary(names, x, y, suffix=""):
    return [Case(name + suffix, getattr(g, name), [x, y], getattr(np, name)) for name in names.split()]


CASES = [
    *unary("negative abs sign floor ceil exp sin cos arctan sinh cosh tanh square", X),
    *unary("sqrt log reciprocal", POSITIVE),
    *unary("tan arcsin arccos arctanh", UNIT),
    *unary("logical_not", P),
    *binary("add subtract multiply divide maximum minimum less less_equal", X, POSITIVE[0]),
    *binary("add multiply floor_divide remainder fmod equal not_equal less maximum", A, B, "-int"),
    *binary("logical_and logical_or logical_xor equal not_equal", P, Q, "-bool"),
    *binary("power", POSITIVE, X),
    *binary("add subtract multiply", np.uint8([200, 3, 255]), np.uint8([100, 7, 255]), "-wraps-uint8"),
    *binary("add multiply", np.int8([100, -128, 5]), np.int8([100, -1, 3]), "-wraps-int8"),
    *binary("add", np.int64([90000, -7]), np.int64([1, 2]), "-int64"),
    *binary("multiply", np.float64([1.5, -7]), np.float64([3, 2]), "-float64"),
    Case("erf", g.erf, [X], scipy.special.erf),
    Case("rsqrt-of-small", g.rsqrt, [f32(1e-12, 4e-12)], f32(1e6, 5e5), ("fp32",)),
    Case("reciprocal-of-small", g.reciprocal, [f32(2e-4, 5e-3)], f32(5000, 200), banned="inverse"),
    Case("root-of-square", lambda x: g.sqrt(x**2), [f32(-4, -0.25, 7)], f32(4, 0.25, 7)),
    Case("rint-ties", g.rint, [f32(0.5, 1.5, 2.5, -0.5, -3.5, 2.4, -2.6, np.inf)], np.rint, banned="round"),
    Case("fraction", lambda x: x % 1, [f32(0.75, 3.5, -2.25)], f32(0.75, 0.5, 0.75), banned="mod floor_div"),
    Case("floor-divide-floats", lambda x: x // 2, [f32(5, -5, 0.5)], f32(2, -3, 0), banned="floor_div"),
    Case("fmod-by-infinity", g.fmod, [f32(3, -7.5), f32(np.inf, 2)], np.fmod),
    Case("truncating-division", ops.truncate_divide, [A, B], i32(2, -2, -2, 2, 0, -2)),
    Case("two-to-the-x", lambda x: 2**x, [f32(0, 5, -2)], f32(1, 32, 0.25), banned="pow"),
    Case("one-base-is-two", lambda x: g.power(f32(2, 3), x), [f32(5, 2)], f32(32, 9)),
    Case("whole-powers-of-two", lambda x: (2**x).astype("int32"), [f32(3, 13, 15)], i32(8, 8192, 32768)),
    Case("fmod-of-large", g.fmod, [f32(1e10, -7e17, 0.3), f32(3, 0.7, 0.1)], np.fmod),
    Case("dividing-the-least-int8", ops.truncate_divide, [np.int8([-128, -128]), np.int8([2, 3])], np.int8([-64, -42])),
    Case("dividing-the-least-int32", ops.truncate_divide, [i32(-(2**31), 5), i32(3, -(2**31))], i32(-715827882, 0)),
    Case("compared-beyond-int32", lambda x: x < 2**40, [np.int64([2**31 - 1, -5])], np.array([True, True])),
    Case("equal-beyond-int32", lambda x: x == [2**40, 5], [np.int64([2**31 - 1, 5])], np.array([False, True])),
    Case("bound-beyond-int32", lambda x: g.clip(x, 0, 2**62), [np.int64([-3, 9])], np.int64([0, 9])),
    Case("integer-power", g.power, [i32(3, -2, 7, -1, 2), i32(19, 5, 0, 41, 30)], np.power, banned="pow"),
    Case("cast-truncates", lambda x: x.astype("int32"), [f32(1.75, -1.75, 0.25)], i32(1, -1, 0)),
    Case(
        "discarded-cast-of-infinity",
        lambda x: g.where(x > 0, g.log(x).astype("int32"), 7),
        [f32(0, -1, 30)],
        i32(7, 7, 3),
        flexible=True,
    ),
    Case("cast-wraps", lambda x: x.astype("int8"), [i32(200, -129, 5)], np.int8([-56, 127, 5])),
    Case("cast-to-bool", lambda x: x.astype(bool), [f32(0.25, 0, -3)], np.array([True, False, True])),
    Case("clip", lambda x: g.clip(x, -0.5, 1), [X], np.clip(X, -0.5, 1), most_ops=1),
    Case("clip-crossed-bounds", lambda x: g.clip(x, 2, 1), [X], np.ones_like(X)),
    Case(
        "where-widest-condition", lambda c, x: g.where(c, x, 2), [X > 0, X[0]], np.where(X > 0, X[0], 2), flexible=True
    ),
    Case("where-between-scalars", lambda c: g.where(c, 1.0, -1.0), [X > 0], np.where(X > 0, 1.0, -1.0), flexible=True),
    Case("where-hides-nan", lambda x: g.where(x > 0, g.log(x), 0), [f32(-1, 0, 4)], f32(0, 0, np.log(4))),
    Case("scalars", lambda x, y: x * y + 1, [np.float32(3), np.float32(2)], np.float32(7)),
]
