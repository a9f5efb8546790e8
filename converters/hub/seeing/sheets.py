"""One vision model of a fixed size for pictures of any proportions.

Such a model reads a list of patches, and is told where each lies by a few functions of transformers. Those work on
Python numbers. Ours take the grid as a tensor, and have a fixed number of cells, of which the last are masked.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from transformers import vision_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

_HIDDEN = torch.finfo(torch.float32).min


class Sheet:
    """`grid` is the cells across and down. A cell has `merge` by `merge` patches, which lie together in the list."""

    def __init__(self, grid: Tensor, cells: int, merge: int) -> None:
        self._merge, self._count, numbers = merge, cells * merge**2, torch.arange(cells)
        self._across, self._down = grid.long().clamp(1, cells).unbind()
        row = numbers // self._across
        self.is_real, self._column = row < self._down, numbers - row * self._across
        self._row = torch.minimum(row, self._down - 1)
        self._whole = self._mask = self._bias(self.is_real[None])
        self._windows: tuple[Tensor, Tensor] | None = None  # The bounds that the model was given, and their mask.

    @contextmanager
    def shown_to(self, model: Any) -> Iterator[None]:
        ours = {
            "get_vision_position_ids": self._position_ids,
            "get_vision_interpolation_indices_and_weights": self._interpolation,
            "get_vision_window_index": self._window_index,
        }
        with ExitStack() as undo:
            for source in {sys.modules[type(part).__module__] for part in model.modules()}:
                for name in ours.keys() & vars(source).keys():
                    undo.enter_context(mock.patch.object(source, name, ours[name]))
            undo.enter_context(mock.patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", self._attention))
            for part in model.modules():
                if "cu_seqlens" in inspect.signature(part.forward).parameters:
                    undo.enter_context(part.register_forward_pre_hook(self._choose_mask, with_kwargs=True))
            yield

    def _places(self) -> tuple[Tensor, Tensor]:
        """The row and the column of each patch."""
        within, merge = torch.arange(self._merge**2), self._merge
        rows, columns = self._row[:, None] * merge + within // merge, self._column[:, None] * merge + within % merge
        return rows.ravel(), columns.ravel()

    def _position_ids(self, grid: Any, spatial_merge_size: Any, include_temporal: bool = False, **_: Any) -> Tensor:
        rows, columns = self._places()
        return torch.stack([*([0 * rows] if include_temporal else []), rows, columns], -1)

    def _interpolation(
        self,
        grid: Any,
        num_grid_per_side: int,
        mode: str = "bilinear",
        align_corners: bool = False,
        spatial_merge_size: int = 1,
        padding: str = "border",
        **_: Any,
    ) -> tuple[Tensor, Tensor]:
        """Into a square table of learned positions."""
        (above, upright), (beside, sideways) = (
            vision_utils._interpolation_axis_taps_weights(  # type: ignore[no-untyped-call, unused-ignore]
                places, cells * self._merge, num_grid_per_side, mode, align_corners, padding
            )
            for places, cells in zip(self._places(), (self._down, self._across), strict=True)
        )
        indices, weights = (
            above[:, :, None] * num_grid_per_side + beside[:, None],
            upright[..., None] * sideways[:, None],
        )
        return indices.flatten(1), weights.flatten(1)

    def _window_index(self, grid: Any, spatial_merge_size: int, window_size: int, patch_size: int, **_: Any) -> Any:
        """The cells stay in their order, and a mask keeps each window to itself."""
        side, cells = window_size // spatial_merge_size // patch_size, len(self._row)
        window = torch.where(self.is_real, self._row // side * cells + self._column // side, -1)
        self._windows = torch.tensor([0, self._count], dtype=torch.int32), self._bias(window[:, None] == window)
        return torch.arange(cells), self._windows[0]

    def _bias(self, sees: Tensor) -> Tensor:
        """From cells to patches."""
        for axis in (axis for axis in (0, 1) if sees.shape[axis] > 1):
            sees = sees.repeat_interleave(self._merge**2, axis)
        return torch.where(sees, 0.0, _HIDDEN)[None, None]

    def _choose_mask(self, part: Any, args: Any, kwargs: Any) -> None:
        has_windows = self._windows and any(item is self._windows[0] for item in (*args, *kwargs.values()))
        self._mask = self._windows[1] if self._windows and has_windows else self._whole

    def _attention(self, name: str, eager: Callable[..., Any]) -> Callable[..., Any]:
        def masked(
            part: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **rest: Any
        ) -> Any:
            is_sheet = attention_mask is None and key.shape[-2] == self._count
            return eager(part, query, key, value, self._mask if is_sheet else attention_mask, **rest)

        return masked
