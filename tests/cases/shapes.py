import numpy as np

from mil_lower import graph as g
from mil_lower.graph import ops
from tests.cases import Case
from tests.support import i32, noise

X, INTS = noise(4, 3, 6), np.arange(24, dtype=np.int32).reshape(4, 6)


def both(name, function, x=X):
    """A row whose formula is the same in the builder and in NumPy."""
    return Case(name, lambda x: function(g, x), [x], lambda x: function(np, x), flexible=True)


CASES = [
    both("reshape", lambda xp, x: x.reshape(-1, 2, 9)),
    both(
        "reshape-two-flexible-dims", lambda xp, x: (x[:, None, 0] * x[None, :, 0]).reshape(x.shape[0], x.shape[0], 2, 3)
    ),
    both("transpose", lambda xp, x: x.transpose(2, 0, 1)),
    both("moveaxis", lambda xp, x: xp.moveaxis(x, 0, -1)),
    both("expand-and-squeeze", lambda xp, x: xp.squeeze(-xp.expand_dims(x, (0, 2)), 0)),
    both("broadcast", lambda xp, x: xp.broadcast_to(x[:1, :1], (2, x.shape[0], 5, 6))),
    both("tile", lambda xp, x: xp.tile(x, (2, 1, 3))),
    both("tile-by-a-dim", lambda xp, x: xp.tile(x, (1, x.shape[0], 1))),
    both("concatenate", lambda xp, x: xp.concatenate([x, x[:0], -x[1:]], 0)),
    both("stack-bools", lambda xp, x: xp.stack([x > 3, x > 9], 1), INTS),
    both("flip", lambda xp, x: xp.flip(x, 0)),
    both("split", lambda xp, x: xp.split(x, 3, 2)),
    both("arange", lambda xp, x: xp.arange(x.shape[0]) + x[:, 0], INTS),
    both("size-as-a-number", lambda xp, x: x / (x.shape[0] * 3 // 2)),
    both("slices", lambda xp, x: x[1:-1, ::2, -4:]),
    both("slices-backwards", lambda xp, x: x[::-2, 1::-1, 4:0:-3]),
    both("slices-clamped", lambda xp, x: x[-100:100, None, 2, ...]),
    both("slice-by-a-dim", lambda xp, x: x[x.shape[0] // 2 :, :, : x.shape[0] - 1]),
    both("last-element", lambda xp, x: x[-1, -1, -1]),
    *[
        both(f"pad-{mode}-{name}", lambda xp, x, mode=mode, widths=widths: xp.pad(x, widths, mode))
        for mode in ("constant", "reflect", "edge", "wrap")
        for name, widths in {"last": [(0, 0), (1, 2), (3, 0)], "first-and-wide": [(2, 9), (0, 0), (7, 1)]}.items()
    ],
    both("pad-integers", lambda xp, x: xp.pad(x, [(1, 0), (0, x.shape[0])]), INTS),
    Case("interleave", ops.interleave, [i32(1, 2), i32(3, 4)], i32(1, 3, 2, 4), most_ops=1),
    Case("constant-output", lambda x: g.full((2, 2000), 3), [X], np.full((2, 2000), 3.0)),
    Case("repeated-outputs", lambda x: (x, x, -x, -x), [X], (X, X, -X, -X)),
]
