import numpy as np

from mil_lower import graph as g
from tests.cases import Case
from tests.support import complex_noise, f32, i32, noise

Z, G = complex_noise(3, 16), noise(3, 16, seed=5)
W, DEEP = complex_noise(3, 16, seed=1), complex_noise(2, 1, 3, 2, 4)
PLACES = i32([2, 0, 1], [15, 3, 3], [-1, 7, 4])


def c64(*values):
    return np.array(values, np.complex64)


def like_numpy(name, formula, *arrays, **options):
    """`formula` takes NumPy or the builder, then the operands."""
    return Case(f"complex-{name}", lambda *x: formula(g, *x), list(arrays), lambda *x: formula(np, *x), **options)


def branch(z, w):
    return g.cond(z.real.sum() > w.real.sum(), lambda: [z * w, z.real], lambda: [z.conj() + 1j, abs(w)])


def orbit(z):
    return g.while_loop(lambda i, w: i < 3, lambda i, w: [i + 1, (w * z + 0.5j)[::-1]], [0, z])[1]


def added_at(z, updates):
    total = z.copy()
    np.add.at(total, [1, 1], updates[:2])
    return total


CASES = [
    Case("norm-sq", g.norm_sq, [Z], np.abs(Z) ** 2, flexible=True, most_ops=4),
    Case("norm-sq-backward", g.norm_sq_backward, [Z, G], G * Z, flexible=True, most_ops=3),
    Case("conjugate", g.conjugate, [Z], Z.conj(), flexible=True, most_ops=1),
    Case("conjugate-of-a-flexible-row", g.conjugate, [Z[0]], Z[0].conj(), flexible=True),
    Case("conjugate-of-a-scalar", g.conjugate, [Z[0, 0]], Z[0, 0].conj()),
    Case("parts", lambda z: g.complex(z.imag, z.real), [Z], Z.imag + 1j * Z.real),
    Case("views", lambda x: g.view_as_real(g.view_as_complex(x).conj()), [G], G * np.tile([1, -1], 8)),
    like_numpy("add", lambda m, z, w: -(z + w[0]) - z * 2, Z, W, flexible=True),
    like_numpy("sums-stay-interleaved", lambda m, z, w: (z + w - 2 * z).reshape(6, 8), Z, W, most_ops=4),
    like_numpy("column-broadcast", lambda m, z, w: z + w, Z, W[:, :1]),
    like_numpy("multiply", lambda m, z, w: z * w, Z, W, flexible=True, most_ops=11),
    like_numpy("chain-interleaves-once", lambda m, z, w: z * w * z * w, Z, W, most_ops=23),
    like_numpy("times-real", lambda m, z, x: z * x, Z, G[0], most_ops=5),
    like_numpy("real-and-complex", lambda m, z, x: (x + z, x - z, x / z, z / x, 1j * x, x + 2j, 0j * x), Z[0], G),
    like_numpy("divide", lambda m, z, w: z / w, Z, W, flexible=True),
    like_numpy(
        "divide-extremes", lambda m, z: (z * (1 + 2j)) / z, c64(3e30 + 4e30j, 1e-30j, 1e-25), precisions=("fp32",)
    ),
    like_numpy("divide-past-fp16-squares", lambda m, z: (z * 1j) / z, c64(3000 + 4000j, 1e-3 - 2e-3j)),
    like_numpy("matmul", lambda m, z, w, x: (z @ w.T, x @ z.T, z @ w[0], z @ W.T), Z, W, G),
    like_numpy("exp", lambda m, z, x: (m.exp(z), m.exp(1j * x)), Z, G),
    like_numpy("abs", lambda m, z: m.abs(z), Z, flexible=True),
    Case("complex-abs-fp16-range", g.abs, [c64(30000 + 40000j, -300j, 0, np.inf - 1j)], f32(50000, 300, 0, np.inf)),
    Case(
        "complex-abs-fp32-range",
        lambda z: g.log(abs(z)),
        [c64(3e30 + 4e30j, 3e-30j - 4e-30)],
        np.log(f32(5e30, 5e-30)),
        ("fp32",),
    ),
    like_numpy("angle", lambda m, z, x: (m.angle(z), m.angle(x)), Z, G),
    Case(
        "complex-angle-on-the-axes",
        g.angle,
        [c64(-2, complex(-2, -0.0), 0, 1j, -1j, 3)],
        np.pi * f32(1, 1, 0, 0.5, -0.5, 0),
    ),
    Case(
        "complex-polar",
        g.polar,
        [np.abs(Z), np.angle(Z[0])],
        np.abs(Z) * np.exp(1j * np.angle(Z[0])),
    ),
    like_numpy("reductions", lambda m, z: (z.sum(0), z.sum(), z.mean(0), m.cumsum(z, 1)), Z, flexible=True),
    like_numpy("where", lambda m, z, x: (m.where(x > 0, z, x), m.where(x > 0, 1j, z[0])), Z, G),
    like_numpy("equal", lambda m, z, w: (z == w, z != w), c64(1 + 2j, 1 + 2j, 3j), c64(1 + 2j, 1, 1 + 3j)),
    like_numpy(
        "shapes", lambda m, z, w: (m.concatenate([z, w], 1).T, m.stack([z, w], -1)[::-1, 1::3], m.tile(z, (2, 1))), Z, W
    ),
    like_numpy("broadcast", lambda m, z: m.broadcast_to(z[:, :1], (2, 3, 4)), Z),
    like_numpy("pad", lambda m, z: m.pad(z, [(1, 0), (2, 3)], "reflect"), Z),
    Case(
        "complex-pad-fill",
        lambda z: g.pad(z, [(1, 2)], fill=2 - 1j),
        [Z[0]],
        np.pad(Z[0], (1, 2), constant_values=2 - 1j),
    ),
    like_numpy("gather", lambda m, z, i: (m.take(z, i, 1), m.take_along_axis(z, i, 1)), Z, PLACES),
    Case("complex-scatter-add", lambda z, w: g.scatter_nd(z, i32([1], [1]), w[:2], "add"), [Z, W], added_at),
    Case("complex-update-slice", lambda z, w: g.update_slice(z, w[:1], (2, 0)), [Z, W], np.vstack([Z[:2], W[:1]])),
    like_numpy("rank-5", lambda m, z: (m.exp(z) * z.conj() / (z[0] + 9)).transpose(4, 1, 0, 3, 2), DEEP),
    like_numpy("scalars", lambda m, z, w: (z * w + 1j, m.abs(z), z * W), Z[0, 0], W[0, 0]),
    like_numpy("large-constant", lambda m, z: z[:1] * complex_noise(100, 16) + complex_noise(100, 16), Z),
    Case("complex-constant-output", lambda z: [g.constant(W), g.constant(2j)], [Z], [W, np.complex64(2j)]),
    Case("complex-cond-taken", branch, [Z + 1, W], [(Z + 1) * W, Z.real + 1]),
    Case("complex-cond-not-taken", branch, [Z - 1, W], [(Z - 1).conj() + 1j, np.abs(W)]),
    Case("complex-loop", orbit, [Z], (((Z * Z + 0.5j)[::-1] * Z + 0.5j)[::-1] * Z + 0.5j)[::-1]),
    like_numpy("sqrt-log", lambda m, z: (m.sqrt(z), m.log(z), m.sin(z), m.cos(z)), np.append(Z, c64(-4, 9))),
    like_numpy("power", lambda m, z, w: (z**2, z**3, z**-2, z**0, z**0.5, z ** (w / 4), 2**z), Z, W),
    like_numpy("roots-of-zero", lambda m, z: (m.sqrt(z), z**1.5), c64(0, 4j)),
]
