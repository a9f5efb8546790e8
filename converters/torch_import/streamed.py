"""Tensors that stay in their files, so that a model can be loaded, exported and run without holding its weights."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch

from mil_lower.converters.torch_import.private import NO_TORCH_FUNCTION, TO_COPY, pytree, schema_of, wrapper_tensor
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.rows import Rows
from mil_lower.graph.types import FLOAT32


class Streamed(torch.Tensor):
    """A CPU tensor without memory. An op on such tensors alone gives another, and any other op reads them first.

    `load` reads the numbers each time. Tensors with equal keys hold equal numbers.
    """

    key: Hashable
    load: Callable[[], torch.Tensor]
    load_range: Callable[[int, int], torch.Tensor] | None = None  # As a `Weight`'s.
    transpose_of: Streamed | None = None

    __torch_function__ = NO_TORCH_FUNCTION

    @classmethod
    def like(cls, blank: torch.Tensor, key: Hashable, load: Callable[[], torch.Tensor]) -> Streamed:
        """With the shape, strides and dtype of a tensor on the meta device."""
        tensor = wrapper_tensor(cls, blank.shape, blank.stride(), dtype=blank.dtype, device="cpu")
        tensor.key, tensor.load = key, load
        return tensor

    def blank(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    def __repr__(self) -> str:
        return f"<streamed {self.dtype}{list(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            same = cls.like(args[0].blank(), args[0].key, args[0].load)
            same.load_range = args[0].load_range
            return same
        if (found := _by_rows(op, *args)) is not None:
            return found
        if schema_of(op).is_mutable and isinstance(args[0], Streamed):
            raise UnsupportedError(f"the model changes its own weights, with {op}")
        leaves, tree = pytree.tree_flatten((args, kwargs or {}))

        def call(convert: Callable[[Any], Any]) -> Any:
            by_position, by_name = pytree.tree_unflatten(list(map(convert, leaves)), tree)
            return op(*by_position, **by_name)

        if not _can_wait(op, leaves):
            return call(_loaded)
        key = (str(op), *(leaf.key if isinstance(leaf, Streamed) else repr(leaf) for leaf in leaves))
        blanks, results = pytree.tree_flatten(call(_blank))

        def load(index: int) -> torch.Tensor:
            return pytree.tree_leaves(call(_loaded))[index]

        made = [cls.like(blank, (key, i), partial(load, i)) for i, blank in enumerate(blanks)]
        if op is torch.ops.aten.t.default:
            made[0].transpose_of = args[0]
        elif op is TO_COPY and (read := args[0].load_range):
            made[0].load_range = lambda start, stop: read(start, stop).to(blanks[0].dtype)
        return results.unflatten(made)


def _by_rows(op: Any, first: Any = None, second: Any = None, *others: Any) -> torch.Tensor | None:
    """A lookup or a product that never holds the whole weight, which is also quicker. None for anything else."""
    if op is torch.ops.aten.embedding.default and type(second) is torch.Tensor and (table := _rows(first)):
        is_within = bool(((second >= 0) & (second < len(table))).all())
        return torch.from_numpy(table.take(second.numpy())) if is_within else None
    if op is torch.ops.aten.mm.default and type(first) is torch.Tensor and first.dtype == torch.float32:
        weight = _rows(getattr(second, "transpose_of", None))
        return torch.from_numpy(weight.product(first.numpy(force=True))) if weight and first.numel() else None
    return None


def _rows(tensor: Any) -> Rows | None:
    if not (read := getattr(tensor, "load_range", None)) or tensor.ndim != 2 or tensor.dtype != torch.float32:
        return None
    return Rows.of(tuple(tensor.shape), FLOAT32, lambda start, stop: read(start, stop).numpy())


def _can_wait(op: Any, arguments: list[Any]) -> bool:
    """Whether the types of the results follow without the numbers, and the numbers from the files alone."""
    return (
        all(isinstance(item, Streamed) for item in arguments if isinstance(item, torch.Tensor))
        and all("Tensor" in str(result.type) for result in schema_of(op).returns)
        and not {torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded} & set(op.tags)
        and "_like" not in str(op)  # Ops such as `zeros_like` and `new_zeros` make a tensor to be written into.
        and ".new_" not in str(op)
    )


def _loaded(item: Any) -> Any:
    return item.load() if isinstance(item, Streamed) else item


def _blank(item: Any) -> Any:
    return item.blank() if isinstance(item, Streamed) else "meta" if isinstance(item, torch.device) else item
