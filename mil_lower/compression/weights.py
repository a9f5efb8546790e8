"""Keeping codes outside memory, and the pass that puts them in the place of weights."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Mapping
from io import BufferedRandom
from typing import Any, NamedTuple

import numpy as np

from mil_lower.compression.coding import Codes
from mil_lower.compression.layers import Layer, Use
from mil_lower.compression.schemes import Form
from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Node, Value
from mil_lower.graph.function import Graph
from mil_lower.graph.ops.compressed import palette_codes, scaled_codes
from mil_lower.graph.passes.running import after_pass
from mil_lower.graph.readers import Readers
from mil_lower.graph.rewrite import Replacement, rewrite
from mil_lower.graph.rows import Rows
from mil_lower.graph.types import FLOAT16, FLOAT32, Array, Type
from mil_lower.graph.weights import Weight


class Coded(NamedTuple):
    """A layer's `Codes`, of which the large part is lazy and has the weight's shape."""

    layer: Layer
    form: Form
    codes: Weight
    table: Array
    rows: Array | None
    columns: Array | None

    def numbers(self) -> Any:
        """The weight that the codes stand for, as an array or as `Rows`."""
        layer, form = self.layer, self.form

        def decoded(codes: Array, first: int) -> Array:
            return Codes(codes, self.table, self.rows, self.columns).decoded(form, first)

        matrix = layer.matrix_of(self.codes)
        found = Rows(matrix.shape, FLOAT32, lambda start, stop: decoded(matrix[start:stop], start))
        return found if isinstance(matrix, Rows) else layer.from_matrix(np.asarray(found))

    def value(self) -> Value:
        """The weight without its factors."""
        (outputs, inputs), form, dtype = self.layer.layout, self.form, self.layer.weight.dtype
        counts = [1] * len(self.codes.shape)
        counts[inputs], counts[outputs] = form.blocks, len(self.table)
        if form.palettes:
            table = self.table.reshape(*counts, -1) if form.palettes > 1 else self.table[0]
        else:
            table = (self.table.T if inputs < outputs else self.table).reshape(counts)
        # Even a small table is a Weight, whose range is checked as it is rounded to fp16.
        parts = self.codes, Weight.of(table.astype(FLOAT16 if dtype == FLOAT16 else FLOAT32))
        codes, numbers = (Value(Type(part.dtype, part.shape), data=part) for part in parts)
        found = palette_codes(codes, numbers) if form.palettes else scaled_codes(codes, numbers, bits=form.bits)
        return ops.cast(found, dtype)


class CodeStore:
    """Holds codes in a scratch file until the package is written."""

    def __init__(self, file: BufferedRandom) -> None:
        self._file, self._lock = file, threading.Lock()

    def put(self, layer: Layer, form: Form, codes: Codes) -> Coded:
        array = np.ascontiguousarray(layer.from_matrix(codes.codes))
        dtype, shape = array.dtype, array.shape
        with self._lock:
            start = self._file.seek(0, os.SEEK_END)
            self._file.write(array.data)

        def load_range(first: int, stop: int) -> Array:
            part = np.empty(stop - first, dtype)
            with self._lock:
                self._file.seek(start + first)
                self._file.readinto(part.data)
            return part

        key, size = hashlib.sha256(array.data).digest(), array.size
        stored = Weight(dtype, shape, key, lambda: load_range(0, size).reshape(shape), load_range=load_range)
        return Coded(layer, form, stored, *codes[1:])


def stand_in(layer: Layer, form: Form, seed: int) -> Coded:
    """Meaningless codes that take as much room as the real ones will. Each seed gives others, which are not merged."""
    rng, shape = np.random.default_rng(seed), layer.weight.shape
    dtype = np.dtype(np.uint8 if form.palettes else np.int8)
    codes = Weight(dtype, shape, ("stand-in", seed), lambda: np.random.default_rng(seed).integers(0, 8, shape, dtype))
    rows = rng.uniform(1, 2, form.channels) if form.row_factors else None
    columns = rng.uniform(1, 2, form.column_factors[1]) if form.column_factors else None
    return Coded(layer, form, codes, rng.uniform(1, 2, form.table_shape), rows, columns)


def with_codes(graphs: Mapping[str, Graph], coded: Mapping[Weight, Coded]) -> dict[str, Graph]:
    """The graphs with codes in place of weights. A weight's factors multiply its layer's input and result.

    MIL can also scale a palettized weight itself, but such a package is reported not to load (rule C12).
    """

    def rule(node: Node, readers: Readers) -> Replacement:
        found = {
            n: coded[v.data] for n, v in enumerate(node.operands) if isinstance(v.data, Weight) and v.data in coded
        }
        if not found:
            return None
        operands = [found[n].value() if n in found else value for n, value in enumerate(node.operands)]
        index, own = next(iter(found.items()))
        if own.rows is None and own.columns is None:
            return node.with_operands(*operands)
        factors = [None if part is None else constant(part, own.layer.weight.dtype) for part in (own.rows, own.columns)]
        return Use(node, index, own.layer.layout).scaled(operands, *factors)

    return {name: after_pass("compress_weights", rewrite(graph, rule)) for name, graph in graphs.items()}
