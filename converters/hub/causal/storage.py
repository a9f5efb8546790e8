"""Where a traced model's keys, values and recurrent state live in a function's graph."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mil_lower.converters.decoder import Decoder, DecoderFunction
from mil_lower.converters.hub.causal.caches import NotingCache, Piece
from mil_lower.converters.passed_cache import NEW_ROWS
from mil_lower.converters.torch_import.registry import ImportRules
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_dim, constant
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT16, FLOAT32, INT64

# A package has at most two states (rule C8), so beside recurrent state, keys and values share one.
BOTH_CACHES, RECURRENT_STATE = "key_value_cache", "recurrent_state"
_ROW = 256  # The last dim of the recurrent state (rule C8).


@dataclass(frozen=True)
class Layout:
    """What a model stores. Where its layers differ in heads or head size, each has room for the most."""

    layers: int  # That store keys and values.
    heads: int
    head_size: int
    pieces: Mapping[Piece, tuple[int, ...]]
    # The model is shown its keys moved up so that the newest are last, like those of a sequence with padding before it.
    newest_last: bool = False

    @classmethod
    def of(cls, cache: NotingCache, tokens: int) -> Layout:
        shapes = [tuple(tensor.shape) for pair in cache.rows for tensor in pair]
        if not shapes and not cache.pieces:
            raise UnsupportedError("it does not use transformers' cache")
        if odd := [shape for shape in shapes if len(shape) != 4 or shape[::2] != (1, tokens)]:
            raise UnsupportedError(f"for {tokens} tokens it stores keys or values of shape {list(odd[0])}")
        if not all(tensor.is_floating_point() for tensor in cache.pieces.values()):
            raise UnsupportedError("its recurrent state holds integers, and Core ML's state is fp16 (rule A10)")
        heads, head_size = (max((shape[axis] for shape in shapes), default=0) for axis in (1, 3))
        return cls(len(cache.rows), heads, head_size, {piece: tuple(t.shape) for piece, t in cache.pieces.items()})


class KeysAndValues:
    """`rules` imports the op `remember`. `slots` is how many the function attends over, and `keys` its new keys."""

    def __init__(self, graph: Graph, decoder: Decoder, function: DecoderFunction, newest_last: bool) -> None:
        self._newest_last = newest_last
        self._graph, self._is_state, self._shares = graph, decoder.cache == "state", decoder.recurrent
        self._start = as_dim(graph.inputs["position"], 0, decoder.last_position(function))
        self._contents: dict[str, Value] = {}
        self._rows: dict[str, list[Value]] = {name: [] for name in NEW_ROWS}
        self.keys: list[Value] = []
        self.slots = function.tokens
        if decoder.cache_shape:
            layers, heads, slots, width = decoder.cache_shape
            if self._is_state:
                names = [BOTH_CACHES] if self._shares else list(NEW_ROWS)
                self._contents = {name: graph.state(name, FLOAT16, decoder.cache_shape) for name in names}
            else:
                shape = (layers, heads, function.reach or slots, width)
                self._contents = {name: graph.input(name, FLOAT16, shape) for name in NEW_ROWS}
                slots += function.tokens - 1  # For the padding of a last chunk.
            self.slots = function.reach or slots
        self.rules = ImportRules()
        self.rules.imports("remember", namespace="mil_lower")(self._remember)

    def finish(self) -> None:
        for name, contents in self._contents.items():
            if self._is_state:
                self._graph.update(name, contents)
            else:
                with located(Origin("Cache", NEW_ROWS[name])):
                    self._graph.output(NEW_ROWS[name], ops.concatenate(self._rows[name], 0))

    def mask(self) -> Value:
        """[1, slots], with 0 for the padding before the first key."""
        if not self._newest_last:
            return constant(np.ones((1, self.slots)), INT64)
        first = self.slots - self._graph.inputs["input_ids"].shape[1] - self._graph.inputs["position"]
        return ops.cast(ops.arange(self.slots)[None] >= first, INT64)

    def _remember(self, new: Value, layer: int, part: int, slots: int) -> Value:
        if part == 0:
            self.keys.append(new)
        held = self._store(new, layer, part, slots)
        if self._newest_last:
            padded = ops.pad(held, [(0, 0), (0, 0), (slots - new.shape[2], 0), (0, 0)])
            held = ops.strided_slice(padded, (0, 0, self._start, 0), held.shape)
        return ops.cast(held, FLOAT32)

    def _store(self, new: Value, layer: int, part: int, slots: int) -> Value:
        name, row = (BOTH_CACHES, 2 * layer + part) if self._shares else (list(NEW_ROWS)[part], layer)
        whole, new, (_, heads, tokens, size) = self._contents[name], ops.cast(new, FLOAT16), new.shape
        if self._is_state:
            whole = self._contents[name] = ops.update_slice(whole, new, (row, 0, self._start, 0))
            return ops.strided_slice(whole, (row, 0, 0, 0), (1, heads, slots, size))
        self._rows[name].append(_padded(new, (1, whole.shape[1], tokens, whole.shape[3])))
        given = ops.strided_slice(whole, (row, 0, 0, 0), (1, heads, whole.shape[2], size))
        return ops.update_slice(_padded(given, (1, heads, slots, size)), new, (0, 0, self._start, 0))


class RecurrentState:
    """One state of [layers, rows, 256]. A layer's pieces are flattened, and each starts a new row."""

    def __init__(self, graph: Graph, pieces: Mapping[Piece, tuple[int, ...]]) -> None:
        self._graph, self._shapes = graph, pieces
        self._places: dict[Piece, tuple[int, int, int]] = {}
        used: Counter[int] = Counter()
        for piece, shape in pieces.items():
            first = used[piece.layer]
            used[piece.layer] += dims.ceil_div(math.prod(shape), _ROW)
            self._places[piece] = (len(used) - 1, first, 0)
        if pieces:
            graph.state(RECURRENT_STATE, FLOAT16, (len(used), max(used.values()), _ROW))

    def read(self) -> dict[str, Value]:
        """A call at position 0 starts from zeros, whatever the state holds."""
        found = {}
        with located(Origin("Cache", RECURRENT_STATE)):
            continues = self._graph.inputs["position"] > 0
        for piece, shape in self._shapes.items():
            with located(Origin("Cache", f"{piece}.read")):
                size, whole = math.prod(shape), self._graph.states[RECURRENT_STATE]
                rows = ops.strided_slice(whole, self._places[piece], (1, dims.ceil_div(size, _ROW), _ROW))
                rows = ops.cast(ops.where(continues, rows, 0), FLOAT32)
                found[str(piece)] = ops.reshape(ops.narrow(ops.reshape(rows, (-1,)), 0, 0, size), shape)
        return found

    def write(self, new: Mapping[str, Value]) -> None:
        for piece, shape in self._shapes.items():
            with located(Origin("Cache", f"{piece}.write")):
                whole = self._graph.updates.get(RECURRENT_STATE, self._graph.states[RECURRENT_STATE])
                flat = ops.reshape(ops.cast(new[str(piece)], FLOAT16), (-1,))
                rows = ops.reshape(_padded(flat, (dims.ceil_div(math.prod(shape), _ROW) * _ROW,)), (1, -1, _ROW))
                self._graph.update(RECURRENT_STATE, ops.update_slice(whole, rows, self._places[piece]))


def _padded(x: Value, shape: dims.Shape) -> Value:
    """With zeros at the end of each axis."""
    return x if x.shape == shape else ops.pad(x, [(0, new - old) for old, new in zip(x.shape, shape, strict=True)])
