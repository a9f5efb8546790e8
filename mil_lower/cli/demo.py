"""`mil-lower demo`."""

from __future__ import annotations

import tempfile
from pathlib import Path

import mil_lower
from mil_lower.cli.common import Result, command


@command
def demo() -> Result:
    """Build a small complex-valued graph, convert it, run it and compare with NumPy."""
    import numpy as np

    from mil_lower import graph as g

    net = g.Graph("demo")
    net.output("power", g.norm_sq(g.conjugate(net.input("z", "complex64", (4, 64)))))
    z = np.random.default_rng(0).standard_normal((4, 128), np.float32).view(np.complex64)
    with tempfile.TemporaryDirectory() as folder:
        mil_lower.convert(net, Path(folder) / "demo.mlpackage", precision="fp32")
        power = mil_lower.load(Path(folder) / "demo.mlpackage").predict({"z": z})["power"]
    error = float(np.abs(power - np.abs(z) ** 2).max())
    return Result({"max_error": error}, f"largest error against NumPy: {error:.1e}")
