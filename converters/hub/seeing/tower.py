"""The function that encodes a picture: all that the model does to it before its text model's first layer."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from mil_lower.converters.hub.seeing.known import KnownIntegers
from mil_lower.converters.hub.seeing.sheets import Sheet
from mil_lower.converters.hub.seeing.views import View
from mil_lower.converters.hub.seeing.wiring import Wiring
from mil_lower.converters.hub.wrapping import Wrapper
from mil_lower.converters.torch_import.eval_mode import evaluating
from mil_lower.converters.torch_import.private import really_computing
from mil_lower.converters.torch_import.tensors import array_of
from mil_lower.converters.torch_import.tracer import Tracer
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT32, INT32, Array
from mil_lower.workflow.sight import FEATURES, GRID, PIXELS

_TILES = "image_size_to_num_patches"  # With this function, a model counts the tiles of a canvas.


class Tower(Wrapper):
    def __init__(self, model: Any, view: View, wiring: Wiring) -> None:
        super().__init__(model)
        self._parts: Callable[[], tuple[View, Wiring]] = lambda: (view, wiring)  # An export leaves these alone.

    def forward(self, pixel_values: Tensor, grid: Tensor | None = None) -> dict[str, Tensor]:
        view, wiring = self._parts()
        with really_computing():  # The model may write into them.
            batch = {name: x.clone() if isinstance(x, Tensor) else x for name, x in view.example.items()}
        pixels = view.arrange(pixel_values)
        with ExitStack() as undo:
            if torch.compiler.is_exporting():
                undo.enter_context(KnownIntegers()).pair(pixels, batch[view.key])
            if (tiling := view.sight.tiling) and hasattr(source := sys.modules[type(self._model).__module__], _TILES):
                undo.enter_context(mock.patch.object(source, _TILES, return_value=1))
            if grid is None or tiling is None:
                return {FEATURES: wiring.encode(batch | {view.key: pixels})}
            sheet = Sheet(grid, (view.size[0] // tiling.cell, view.size[1] // tiling.cell))
            undo.enter_context(sheet.shown_to(self._model))
            return {FEATURES: torch.where(sheet.is_real[:, None], wiring.encode(batch | {view.key: pixels}), 0.0)}

    def graph(self) -> Graph:
        view, _ = self._parts()
        graph = Graph(view.sight.encoder)
        inputs = {PIXELS: graph.input(PIXELS, FLOAT32, (1, 3, *view.size[::-1]))}
        inputs |= {GRID: graph.input(GRID, INT32, (2,))} if view.sight.has_sheet else {}
        graph.output(FEATURES, Tracer(self)(inputs)[FEATURES])
        return graph

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        with evaluating(self._model):
            outputs = self(**{name: torch.from_numpy(np.array(array)) for name, array in inputs.items()})
        return {name: array_of(tensor) for name, tensor in outputs.items()}
