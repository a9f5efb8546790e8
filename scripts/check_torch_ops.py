#!/usr/bin/env python3
"""Convert samples from PyTorch's own table of ops, and compare with eager PyTorch. Needs the extra and expecttest.

Prints each miss and the totals. The exit status is 1 if any miss is not a refusal.
"""

from __future__ import annotations

import argparse
import contextlib
import io
import logging
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import mil_lower
from mil_lower.converters.reading import read_source
from mil_lower.converters.source import Request
from mil_lower.workflow.data import SOLE_FUNCTION

# Their results are random or undefined, so no two runs need agree.
UNREPEATABLE = re.compile(
    r"rand|cauchy|^exponential|geometric|normal($|\.)|uniform|multinomial|bernoulli|dropout|rrelu|fractional|empty"
    r"|resize_|multi_head|jiterator|lowrank"
)
NOT_IN_NUMPY = (torch.bfloat16, torch.complex32)
MOST_ELEMENTS = 20_000


class OneOp(torch.nn.Module):
    def __init__(self, op: Any, sample: Any) -> None:
        super().__init__()
        leaves, tree = pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        places = [index for index, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

        def call(tensors: tuple[torch.Tensor, ...]) -> Any:
            given = dict(zip(places, tensors, strict=True))
            args, kwargs = pytree.tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], tree)
            return op.op(*args, **kwargs)

        self.call = call

    def forward(self, *xs: torch.Tensor) -> tuple[Any, ...]:
        return tuple(pytree.tree_leaves(self.call(xs)))


def fits(item: Any) -> bool:
    dense = isinstance(item, torch.Tensor) and item.layout == torch.strided and item.dtype not in NOT_IN_NUMPY
    return dense and 0 < item.numel() <= MOST_ELEMENTS and item.ndim <= 5


def cases(op: Any, dtype: torch.dtype, count: int, seed: int) -> Iterator[tuple[Any, Any, list[Any], list[Any]]]:
    """Samples that PyTorch can run and export, each with its program, its inputs and the expected results."""
    torch.manual_seed(seed)
    samples = list(op.sample_inputs("cpu", dtype, set_seed=False))
    random.Random(seed).shuffle(samples)
    for sample in samples[: 4 * count]:
        leaves = pytree.tree_leaves(((sample.input, *sample.args), sample.kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not count or not tensors or not all(map(fits, tensors)) or sample.kwargs.get("dropout_p"):
            continue
        module, tensors = OneOp(op, sample), [t.detach().clone(memory_format=torch.contiguous_format) for t in tensors]
        try:
            want = module(*(tensor.clone() for tensor in tensors))
            if not want or not all(map(fits, want)):
                continue
            with contextlib.redirect_stderr(io.StringIO()):
                program = torch.export.export(module, tuple(tensor.clone() for tensor in tensors))
        except Exception:
            continue
        count -= 1
        yield sample, program, [t.numpy(force=True) for t in tensors], [t.numpy(force=True) for t in want]


def run(program: Any, inputs: list[Any], as_package: bool) -> list[Any]:
    feeds = dict(zip(program.graph_signature.user_inputs, inputs, strict=True))
    if not as_package:
        return list(read_source(program, Request()).functions[SOLE_FUNCTION].evaluate(feeds).values())
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "op.mlpackage"
        mil_lower.convert(program, path, precision="fp32")
        return list(mil_lower.load(path, runtime="simulator").predict(feeds).values())


def outcome(program: Any, inputs: list[Any], want: list[Any], as_package: bool) -> tuple[str, str]:
    try:
        got = run(program, inputs, as_package)
    except mil_lower.Error as error:
        return "refused", str(error).splitlines()[0]
    except Exception as error:
        return "crashed", repr(error)
    scale = max(float(np.abs(array[np.isfinite(array)]).max(initial=1)) for array in want)
    for ours, theirs in zip(got, want, strict=True):
        if ours.shape != theirs.shape:
            return "wrong", f"shape {ours.shape}, not {theirs.shape}"
        exact = theirs.dtype.kind in "biu"
        wrong = ours != theirs if exact else ~np.isclose(ours, theirs, rtol=1e-3, atol=1e-5 * scale, equal_nan=True)
        if wrong.any():
            return "wrong", f"{ours[wrong][:3]}, not {theirs[wrong][:3]}"
    return "right", ""


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects ops by name")
    parser.add_argument("--samples", type=int, default=1, help="how many for each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--graph", action="store_true", help="evaluate the imported graph, and write no package")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    dtype, totals = getattr(torch, options.dtype), Counter[str]()
    for op in op_db:
        chosen = re.search(options.pattern, op.full_name) and not UNREPEATABLE.search(op.full_name)
        if not chosen or dtype not in op.supported_dtypes("cpu"):
            continue
        for sample, program, inputs, want in cases(op, dtype, options.samples, options.seed):
            kind, detail = outcome(program, inputs, want, not options.graph)
            totals[kind] += 1
            if kind != "right":
                print(f"{kind} {op.full_name}: {detail[:160]}\n    {sample.summary()[:240]}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in totals.most_common()))
    return int(bool(totals["wrong"] or totals["crashed"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
