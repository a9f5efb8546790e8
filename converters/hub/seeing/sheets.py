"""One vision model of a fixed size for pictures of any proportions.

Such a model reads a list of patches. It is shown a full sheet, so it merges the patches of each cell as usual. Only its
embeddings of positions are told where the cells lie in the picture, and a mask hides the cells that are left over.
"""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from transformers import vision_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from mil_lower.converters.hub.seeing.known import is_real
from mil_lower.converters.torch_import.private import really_computing
from mil_lower.workflow.picture import Size

_HIDDEN = torch.finfo(torch.float32).min


class _Order(NamedTuple):
    """Of the patches in a list."""

    merge: int  # A cell has so many by so many.
    by_cell: bool  # Those of a cell lie together. Otherwise those of a row of the sheet do.


class Sheet:
    """`grid` is the picture's cells across and down, and `size` the sheet's."""

    def __init__(self, grid: Tensor, size: Size) -> None:
        self._size, self._cells = size, math.prod(size)
        self._across, self._down = grid.long().clamp(1, self._cells).unbind()
        row = (numbers := torch.arange(self._cells)) // self._across
        self.is_real, self._column = row < self._down, numbers - row * self._across
        self._row = torch.minimum(row, self._down - 1)
        self._order: _Order | None = None  # Known once the model asks for positions.
        self._windows: tuple[Tensor, Tensor] | None = None  # The bounds that the model was given, and their mask.
        self._is_in_windows, self._masks = False, dict[int, Tensor]()

    @contextmanager
    def shown_to(self, model: Any) -> Iterator[None]:
        ours = {
            "get_vision_interpolation_indices_and_weights": self._interpolation,
            "get_vision_window_index": self._window_index,
            "resize_positional_embeddings": self._resized,
        }
        with ExitStack() as undo:
            for owner in {one for part in model.modules() for one in (sys.modules[type(part).__module__], part)}:
                for name in (name for name in ours if hasattr(owner, name)):
                    undo.enter_context(mock.patch.object(owner, name, ours[name]))
            undo.enter_context(mock.patch.object(ALL_ATTENTION_FUNCTIONS, "get_interface", self._attention))
            for part in model.modules():
                if "cu_seqlens" in inspect.signature(part.forward).parameters:
                    undo.enter_context(part.register_forward_pre_hook(self._choose_mask, with_kwargs=True))
                if "Embed" in type(part).__name__:
                    undo.enter_context(part.register_forward_pre_hook(self._tell_places, with_kwargs=True))
            yield

    def _listed(self, order: _Order, cells: Tensor, within: Tensor | int = 0) -> Tensor:
        """For each patch, its cell's number plus that of its place within the cell."""
        both = (cells.reshape(*self._size[::-1], 1, 1) + within).expand(-1, -1, order.merge, order.merge)
        return (both if order.by_cell else both.transpose(1, 2)).reshape(-1)

    def _places(self, order: _Order, cells: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """The row and the column of each patch, from those of the cells. By default they are the picture's."""
        (row, column), merge, steps = cells or (self._row, self._column), order.merge, torch.arange(order.merge)
        return self._listed(order, row * merge, steps[:, None]), self._listed(order, column * merge, steps)

    def _learn_order(self, grid: Tensor, spatial_merge_size: int) -> _Order:
        self._order = _Order(math.isqrt(int(grid.prod()) // self._cells), spatial_merge_size > 1)
        return self._order

    def _tell_places(self, part: Any, args: Any, kwargs: Any) -> Any:
        """A part that is given rows and columns of the sheet gets the picture's, and with them the picture's size."""
        given = [*args, *kwargs.values()]
        moved = [self._moved(x) if is_real(x) and x.ndim and not x.is_floating_point() else x for x in given]
        if self._order and any(new is not old for new, old in zip(moved, given, strict=True)):
            merge, (across, down) = self._order.merge, self._size
            for number, x in enumerate(given):
                if is_real(x) and x.shape == (1, 3) and x.tolist() == [[1, down * merge, across * merge]]:
                    moved[number] = torch.stack([0 * self._down + 1, self._down * merge, self._across * merge])[None]
        return tuple(moved[: len(args)]), dict(zip(kwargs, moved[len(args) :], strict=True))

    def _moved(self, x: Tensor) -> Tensor:
        """Each column may be constant, or be shifted, and may start with a row for a class token."""
        columns = x.reshape(-1, x.shape[-1] if x.ndim > 1 and x.shape[-1] in (2, 3) else 1).long().unbind(1)
        merge = math.isqrt(len(columns[0]) // self._cells)
        if not merge or (extra := len(columns[0]) - self._cells * merge**2) > 1:
            return x
        for order in (_Order(merge, True), _Order(merge, False)):
            with really_computing():
                numbers = torch.arange(self._cells)
                axes = (*self._places(order, (numbers // self._size[0], numbers % self._size[0])), 0)
                fits = [
                    [n for n, axis in enumerate(axes) if len((one[extra:] - axis).unique()) == 1] for one in columns
                ]
            if all(fits) and any(fit[0] < 2 for fit in fits):
                self._order, places = order, self._places(order)
                new = [
                    torch.cat([one[:extra], places[fit[0]] + int(one[extra])]) if fit[0] < 2 else one
                    for one, fit in zip(columns, fits, strict=True)
                ]
                return torch.stack(new, 1).reshape(x.shape)
        return x

    def _axes(self, order: _Order) -> Iterator[tuple[Tensor, Tensor]]:
        """Down and then across, each patch's place and the picture's length in patches."""
        return zip(self._places(order), (self._down * order.merge, self._across * order.merge), strict=True)

    def _interpolation(
        self,
        grid: Tensor,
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
                places, length, num_grid_per_side, mode, align_corners, padding
            )
            for places, length in self._axes(self._learn_order(grid, spatial_merge_size))
        )
        indices = above[:, :, None] * num_grid_per_side + beside[:, None]
        return indices.flatten(1), (upright[..., None] * sideways[:, None]).flatten(1)

    def _resized(self, table: Tensor, grid: Tensor, spatial_merge_size: int = 1, **_: Any) -> Tensor:
        """Such a table, resized with a bilinear filter that widens as it shrinks."""
        side, weights = len(table), []
        for places, length in self._axes(self._learn_order(grid, spatial_merge_size)):
            step = side / length.float()
            distances = (torch.arange(side) + 0.5 - (places[:, None] + 0.5) * step).abs()
            near = (1 - distances / step.clamp(min=1)).clamp(min=0)
            weights.append(near / near.sum(1, keepdim=True))
        return (weights[0][:, :, None] * weights[1][:, None]).flatten(1) @ table.flatten(0, 1)

    def _window_index(self, grid: Tensor, spatial_merge_size: int, window_size: int, patch_size: int, **_: Any) -> Any:
        """The patches stay in their order, and a mask keeps each window to itself."""
        side = window_size // spatial_merge_size // patch_size * spatial_merge_size
        order = self._learn_order(grid, spatial_merge_size)
        rows, columns = (places // side for places in self._places(order))
        rows = torch.where(self._listed(order, self.is_real.long()) > 0, rows, -1)
        sees = (rows[:, None] == rows) & (columns[:, None] == columns)
        self._windows = torch.tensor([0, len(rows)], dtype=torch.int32), torch.where(sees, 0.0, _HIDDEN)[None, None]
        return torch.arange(len(rows) // spatial_merge_size**2), self._windows[0]

    def _choose_mask(self, part: Any, args: Any, kwargs: Any) -> None:
        self._is_in_windows = any(self._windows and item is self._windows[0] for item in (*args, *kwargs.values()))

    def _mask(self, keys: int) -> Tensor | None:
        """None unless the keys are the patches, after any class token."""
        if not self._order or (extra := keys - self._cells * self._order.merge**2) not in (0, 1):
            return None
        if keys not in self._masks:
            bias = self._listed(self._order, torch.where(self.is_real, 0.0, _HIDDEN))
            self._masks[keys] = torch.nn.functional.pad(bias[None, None, None], (extra, 0))
        return self._windows[1] if self._windows and self._is_in_windows else self._masks[keys]

    def _attention(self, name: str, eager: Callable[..., Any]) -> Callable[..., Any]:
        def masked(
            part: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **rest: Any
        ) -> Any:
            mask = self._mask(key.shape[-2])
            return eager(part, query, key, value, attention_mask if mask is None else mask, **rest)

        return masked
