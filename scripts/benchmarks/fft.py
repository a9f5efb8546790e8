"""The cost and accuracy of eight complex FFTs in fp32, beside coremltools' own."""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import coremltools as ct
import numpy as np
from coremltools.converters.mil import Builder as mb

import mil_lower
from mil_lower import graph as g

ROWS = 8
LENGTHS = (64, 256, 400, 1009, 1024, 4096, 10007, 16384, 65536)
LONGEST_DENSE = 4096  # coremltools stores 8·n² bytes, and needs several times that to convert.


def run() -> list[dict[str, Any]]:
    rows = []
    for n in LENGTHS:
        rows.append({"n": n, "tool": "mil-lower"} | _measure(_ours, n))
        if n <= LONGEST_DENSE:
            rows.append({"n": n, "tool": "coremltools"} | _measure(_coremltools, n))
    return rows


def _ours(n: int, path: Path) -> None:
    net = g.Graph()
    z = g.fft(g.complex(net.input("re", "float32", (ROWS, n)), net.input("im", "float32", (ROWS, n))))
    net.output("out_re", z.real)
    net.output("out_im", z.imag)
    mil_lower.convert(net, path, precision="fp32")


def _coremltools(n: int, path: Path) -> None:
    def transform(re: Any, im: Any) -> Any:
        z = mb.complex_fft(data=mb.complex(real_data=re, imag_data=im))
        return mb.identity(x=mb.complex_real(data=z), name="out_re"), mb.identity(
            x=mb.complex_imag(data=z), name="out_im"
        )

    program = mb.program([mb.TensorSpec((ROWS, n)), mb.TensorSpec((ROWS, n))], opset_version=ct.target.iOS16)(transform)
    options = {"minimum_deployment_target": ct.target.iOS16, "compute_precision": ct.precision.FLOAT32}
    ct.convert(program, skip_model_load=True, **options).save(str(path))


def _measure(write: Callable[[int, Path], None], n: int) -> dict[str, Any]:
    re, im = np.random.default_rng(n).standard_normal((2, ROWS, n), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "fft.mlpackage"
        write(n, path)
        got = mil_lower.load(path, runtime="simulator").predict({"re": re, "im": im})
        size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
        function = ct.utils.load_spec(str(path / "Data/com.apple.CoreML/model.mlmodel")).mlProgram.functions["main"]
    want = np.fft.fft(re + 1j * im.astype(float))
    error = np.linalg.norm(got["out_re"] + 1j * got["out_im"] - want) / np.linalg.norm(want)
    operations = function.block_specializations[function.opset].operations
    return {
        "multiply-accumulates": _multiply_accumulates(function.inputs, operations),
        "bytes": size,
        "ops": sum(op.type != "const" for op in operations),
        "SNR dB": -20 * math.log10(error),
    }


def _multiply_accumulates(inputs: Any, operations: Any) -> int:
    values = [*inputs, *(value for op in operations for value in op.outputs)]
    shapes = {value.name: [size.constant.size for size in value.type.tensorType.dimensions] for value in values}
    total = 0
    for op in operations:
        if op.type in ("matmul", "linear"):
            x, result = shapes[op.inputs["x"].arguments[0].name], shapes[op.outputs[0].name]
            depth = math.prod(x[-2:]) // result[-2]  # Whichever of x's last two dims is not the result's rows.
            total += math.prod(result) * depth
    return total
