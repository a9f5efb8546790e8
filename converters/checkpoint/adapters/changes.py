"""What an adapter's tensors do to the layers of its base."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mil_lower.converters.checkpoint.adapters.config import AdapterConfig
from mil_lower.converters.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Files
from mil_lower.converters.checkpoint.tensors import FLOATS, Entry, read_header
from mil_lower.converters.stored_file import StoredFile
from mil_lower.graph.errors import InvalidError, UnsupportedError
from mil_lower.graph.types import FLOAT32, Array

_PICKLE = "adapter_model.bin"
_OF_BRANCH = re.compile(r"(.+)\.lora_((?:embedding_)?[AB]|B\.bias|magnitude_vector)(?:\.default)?(?:\.weight)?")
_OF_TOKENS = ".token_adapter.trainable_tokens_delta"
_AROUND_ORIGINAL = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.)")  # peft's wrappers.
_AROUND_COPY = re.compile(r"\.modules_to_save(\.default)?(?=\.)")
_FROM_ANOTHER = "Check that 'base_model_name_or_path' names the model that it was trained on"


class Branch(NamedTuple):
    """A layer's weight W becomes W + scale·B·A. With DoRA, each output's row is then stretched to its `magnitude`."""

    a: Entry  # [rank, inputs, *kernel]. The inputs of a table are its tokens.
    b: Entry  # [outputs, rank, *ones]
    scale: float
    is_for_table: bool
    bias: Entry | None  # B's.
    magnitude: Entry | None

    def check(self, layer: str, shape: tuple[int, ...], is_table: bool) -> None:
        """`shape` is the weight's, as [outputs, inputs, *kernel]."""
        if (own := (self.b.shape[0], *self.a.shape[1:])) != shape or is_table != self.is_for_table:
            raise misfit(layer, own, shape)

    def merged(self, weight: Array) -> Array:
        """`weight` is [outputs, inputs, *kernel]."""
        rows = self._sum(weight)
        if self.magnitude:
            rows *= self._stretch(rows)[:, None]
        return rows.reshape(weight.shape)

    def stretch(self, weight: Array) -> Array:
        """DoRA's factor for each output."""
        return self._stretch(self._sum(weight))

    def _sum(self, weight: Array) -> Array:
        rank = self.a.shape[0]
        rows: Array = (self.b.load().reshape(-1, rank) * self.scale) @ self.a.load().reshape(rank, -1)
        rows += weight.reshape(rows.shape)
        return rows

    def _stretch(self, rows: Array) -> Array:
        assert self.magnitude is not None
        lengths = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=float))
        factors: Array = (self.magnitude.load().ravel() / lengths).astype(FLOAT32)
        return factors


class TokenRows(NamedTuple):
    """Rows that replace those of a table, or follow them."""

    tokens: tuple[int, ...]
    rows: Entry

    def shape_after(self, layer: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        if self.rows.shape != (len(self.tokens), *shape[1:]):
            raise misfit(layer, self.rows.shape, (len(self.tokens), *shape[1:]))
        added = {token for token in self.tokens if token >= shape[0]}
        if max(added, default=0) >= shape[0] + len(added):
            raise lost_rows(layer)
        return shape[0] + len(added), *shape[1:]

    def put_into(self, table: Array) -> Array:
        grown = np.pad(table, [(0, max(max(self.tokens) + 1 - len(table), 0)), (0, 0)])
        grown[list(self.tokens)] = self.rows.load()
        return grown


@dataclass
class Changes:
    """They apply in this order. The keys of the first two name tensors, and those of the others layers."""

    originals: dict[str, Entry] = field(default_factory=dict)  # Each replaces a tensor, and any that is tied to it.
    copies: dict[str, Entry] = field(default_factory=dict)  # Each replaces that tensor alone.
    tokens: dict[str, TokenRows] = field(default_factory=dict)  # Those of the embedding go into a tied head too.
    branches: dict[str, Branch] = field(default_factory=dict)


def read_changes(files: Files, config: AdapterConfig) -> Changes:
    changes, pieces = Changes(), dict[str, dict[str, Entry]]()
    for stored, entry in _entries(files).items():
        name = stored.removeprefix("base_model.model.")
        if name.endswith("num_batches_tracked"):
            continue
        if entry.dtype not in FLOATS:
            raise UnsupportedError(f"tensor '{stored}' is {entry.dtype}: save the adapter in bf16, fp16 or fp32")
        if found := _OF_BRANCH.fullmatch(name):
            pieces.setdefault(found[1], {})[found[2]] = entry
        elif (layer := name.removesuffix(_OF_TOKENS)) != name:
            changes.tokens[layer] = TokenRows(tuple(config.tokens(layer)), entry)
        elif _AROUND_ORIGINAL.search(name):
            changes.originals[_AROUND_ORIGINAL.sub("", name)] = entry
        else:
            is_copy = _AROUND_COPY.search(name) or config.is_copied(name)
            (changes.copies if is_copy else changes.originals)[_AROUND_COPY.sub("", name)] = entry
    changes.branches = {layer: _branch(layer, own, config) for layer, own in pieces.items()}
    if changes == Changes():
        raise InvalidError(f"{ADAPTER_WEIGHTS} holds no tensors: save the adapter again")
    return changes


def misfit(name: str, given: tuple[int, ...], wanted: tuple[int, ...]) -> InvalidError:
    return InvalidError(
        f"the adapter's '{name}' is for the shape {list(given)}, but its base has {list(wanted)}. {_FROM_ANOTHER}"
    )


def no_place(name: str) -> UnsupportedError:
    return UnsupportedError(f"the adapter's '{name}' has no place in its base. {_FROM_ANOTHER}")


def lost_rows(layer: str) -> InvalidError:
    return InvalidError(
        f"the adapter adds tokens, but lacks their rows of '{layer}': save it with save_embedding_layers=True"
    )


def _entries(files: Files) -> dict[str, Entry]:
    files.fetch([ADAPTER_WEIGHTS])
    if not (path := files.folder / ADAPTER_WEIGHTS).is_file():
        raise InvalidError(
            f"it has no {ADAPTER_WEIGHTS}. A pickle file such as {_PICKLE} can run code, so it is never loaded: "
            "load the adapter with peft, and save it again with safe_serialization=True"
        )
    return read_header(StoredFile.of(path))


def _branch(layer: str, pieces: dict[str, Entry], config: AdapterConfig) -> Branch:
    is_for_table = "embedding_A" in pieces
    needed = ["embedding_A", "embedding_B"] if is_for_table else ["A", "B"]
    needed += ["magnitude_vector"] if config.has_magnitudes else []
    if lacking := [name for name in needed if name not in pieces]:
        raise InvalidError(f"{ADAPTER_WEIGHTS} lacks '{layer}.lora_{lacking[0]}'")
    if spare := [name for name in pieces if name not in (*needed, "B.bias")]:
        raise InvalidError(f"{ADAPTER_WEIGHTS} has '{layer}.lora_{spare[0]}', which {ADAPTER_CONFIG} does not call for")
    a, b, rank = pieces[needed[0]], pieces[needed[1]], config.rank(layer)
    if a.shape[:1] != (rank,) or b.shape[1:] != (rank, *[1] * (len(a.shape) - 2)):
        raise InvalidError(
            f"the factors of '{layer}' have the shapes {list(a.shape)} and {list(b.shape)}, "
            f"but {ADAPTER_CONFIG} gives it the rank {rank}"
        )
    bias, magnitude = pieces.get("B.bias"), pieces.get("magnitude_vector")
    for vector in filter(None, (bias, magnitude)):
        if np.prod(vector.shape) != b.shape[0]:
            raise misfit(layer, vector.shape, b.shape[:1])
    return Branch(a, b, config.scale(layer), is_for_table, bias, magnitude)
