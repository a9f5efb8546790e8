"""Packed sequences during an export. The padded tensor is kept beside each, and recurrent layers run on that."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mil_lower.converters.torch_import.private import assume
from mil_lower.graph.errors import UnsupportedError

PACK_INSIDE = (
    "a packed sequence must be made inside the module: pass the padded tensor and the lengths, and call "
    "pack_padded_sequence in forward"
)


class _Layout(NamedTuple):
    batch_sizes: Tensor
    lengths: Tensor
    live: Tensor  # [time, batch]


class Packing:
    def __init__(self) -> None:
        self._layouts: dict[int, _Layout] = {}  # By the id of its `batch_sizes`.
        self._padded: dict[int, tuple[Tensor, Tensor]] = {}  # Packed data by its id, and its [time, batch, ...] form.

    def pack(self, x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
        x = x.transpose(0, 1) if batch_first else x
        live = torch.arange(x.shape[0])[:, None] < lengths
        longest = lengths.max().item()
        assume(longest >= 1)
        assume(longest <= x.shape[0])
        batch_sizes = live.sum(1).narrow(0, 0, longest)
        self._layouts[id(batch_sizes)] = _Layout(batch_sizes, lengths, live)
        return self._packed(x, live), batch_sizes

    def pad(
        self, data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, length: Any
    ) -> tuple[Tensor, Tensor]:
        x, layout = self._unpacked(data, batch_sizes)
        x = x.masked_fill(~layout.live[(..., *[None] * (x.ndim - 2))], fill)
        if str(length) == str(batch_sizes.shape[0]):
            # If the module adds this to its input, the trace takes all to be as long, but a single row would spread.
            x = x.index_select(0, torch.arange(length).minimum(layout.lengths.max() - 1))
        elif str(length) != str(x.shape[0]):
            x = torch.cat([x, x.new_full((length, *x.shape[1:]), fill)]).narrow(0, 0, length)
        return x.transpose(0, 1) if batch_first else x, layout.lengths

    def recur(self, kind: str, data: Tensor, batch_sizes: Tensor, states: Sequence[Tensor], *rest: Any) -> Any:
        x, layout = self._unpacked(data, batch_sizes)
        output, *last = torch.ops.mil_lower.recurrent(kind, x, states, *rest, False, layout.lengths)
        return self._packed(output, layout.live), *last

    def batch_of(self, tensor: Tensor, *index: Any) -> Any:
        """`batch_sizes[0]`, if that is what the tensor and the index are."""
        layout = self._layouts.get(id(tensor))
        return layout.live.shape[1] if layout and all(type(n) is int and n == 0 for n in index) else None

    def _packed(self, x: Tensor, live: Tensor) -> Tensor:
        data = x[live]  # Unless the module reads this itself, it is never computed.
        self._padded[id(data)] = data, x
        return data

    def _unpacked(self, data: Tensor, batch_sizes: Tensor) -> tuple[Tensor, _Layout]:
        if (layout := self._layouts.get(id(batch_sizes))) is None:
            raise UnsupportedError(PACK_INSIDE)
        if id(data) in self._padded:
            return self._padded[id(data)][1], layout
        rows = (layout.live.flatten().cumsum(0) - 1).clamp(min=0)
        return data.index_select(0, rows).unflatten(0, layout.live.shape), layout

    def forget(self, written: Any) -> None:
        """Packed data that is written into no longer has the padded form that was kept."""
        self._padded.pop(id(written), None)
