"""Applying an adapter to a transformers model.

When PyTorch runs the model, as the reference, each branch is computed beside its layer, as it was in training. Only a
trace reads the merged weights, which NumPy computes. So the check of a package also checks the merge.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from mil_lower.converters.checkpoint.adapters.changes import Branch, lost_rows, misfit, no_place
from mil_lower.converters.checkpoint.adapters.config import MERGE_FIRST
from mil_lower.converters.checkpoint.adapters.folder import TunedFiles
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.tensors import Entry
from mil_lower.converters.torch_import.streamed import Streamed
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.types import Array
from mil_lower.graph.weights import SMALL

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def apply_adapter(model: Any, files: Files) -> set[str]:
    """Changes the model, if the files have an adapter. Returns the names of the tensors that it replaces."""
    if not isinstance(files, TunedFiles):
        return set()
    tuner, changes = _Tuner(model, [*files.changes.branches, *files.changes.originals]), files.changes
    for name, entry in (originals := tuner.placed(changes.originals)).items():
        tuner.replace(tuner.with_tied(name, originals), _stored(entry))
    for name, entry in tuner.placed(changes.copies).items():
        tuner.replace([name], _stored(entry))
    replaced = set(tuner.replaced)
    for name, rows in (tokens := tuner.placed(changes.tokens, ".weight")).items():
        table, is_lookup = tuner.tensors[name], isinstance(tuner.owner(name), nn.Embedding)
        names = tuner.with_tied(name, tokens) if is_lookup else [name]
        tuner.replace(names, _derived(table, rows.shape_after(name, table.shape), rows, rows.put_into))
    tuner.check_vocabulary()
    for name, branch in tuner.placed(changes.branches, ".weight").items():
        _add_branch(name.removesuffix(".weight"), tuner.owner(name), branch, files.merges)
    return replaced


class _Tuner:
    """Finds the model's tensors by the adapter's names for them, and replaces them."""

    def __init__(self, model: Any, names: list[str]) -> None:
        self._model, self._prefix = model, f"{model.base_model_prefix}."
        self.tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())
        self._ties = {name: id(tensor) for name, tensor in self.tensors.items()}
        self.replaced: set[str] = set()
        # transformers has renamed the layers of some models since adapters were saved for them.
        self._renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, WeightRenaming)]
        self._drops_head = model.base_model is model and any(name.startswith(self._prefix) for name in names)
        self._text_config = model.config.get_text_config()
        self._vocab_size, self._labels = getattr(self._text_config, "vocab_size", None), model.config.num_labels

    def placed(self, changes: dict[str, Any], suffix: str = "") -> dict[str, Any]:
        kept = [name for name in changes if name.startswith(self._prefix) or not self._drops_head]
        return {self._find(name + suffix): changes[name] for name in kept}

    def owner(self, name: str) -> Any:
        return self._model.get_submodule(name.rpartition(".")[0])

    def with_tied(self, name: str, apart: Collection[str]) -> list[str]:
        """The name, and those that the base ties to it, unless they are changed `apart`."""
        return [name, *(other for other, tie in self._ties.items() if tie == self._ties[name] and other not in apart)]

    def replace(self, names: list[str], new: Tensor) -> None:
        """A tensor with a row for each token, or for each class, may change their number."""
        old, config = self.tensors[names[0]], self._model.config
        if new.shape != old.shape:
            if new.ndim != old.ndim or new.shape[1:] != old.shape[1:]:
                raise misfit(names[0], new.shape, old.shape)
            if len(old) == self._vocab_size:
                self._text_config.vocab_size = len(new)
            elif (spare := len(old) - self._labels) in (0, 1):  # A detector has one more, for no object.
                config.num_labels = self._model.num_labels = len(new) - spare
            else:
                raise misfit(names[0], new.shape, old.shape)
        new = _parameter(new) if isinstance(old, nn.Parameter) else new
        for name in names:
            setattr(self.owner(name), name.rpartition(".")[2], new)
            self.tensors[name] = new
        self.replaced.update(names)

    def check_vocabulary(self) -> None:
        if getattr(self._text_config, "vocab_size", None) != self._vocab_size:
            head = self._model.get_output_embeddings()
            tables = [self._model.get_input_embeddings()] if self._model.main_input_name == "input_ids" else []
            for name, module in self._model.named_modules():
                if module in (head, *tables) and len(module.weight) == self._vocab_size:
                    raise lost_rows(name)

    def _find(self, name: str) -> str:
        forms = [name, name.removeprefix(self._prefix), self._prefix + name]
        forms += [rename_source_key(form, self._renamings, [])[0] for form in forms]
        if (found := next((form for form in forms if form in self.tensors), None)) is None:
            raise no_place(name)
        return found


class _Branched:
    """Comes before a layer's own class."""

    _parameters: dict[str, Any]

    def forward(self: Any, x: Tensor, *others: Any, **options: Any) -> Tensor:
        plain = functools.partial(super().forward, x, *others, **options)  # type: ignore[misc]
        if "base_weight" in self._parameters and torch.compiler.is_exporting():
            y = plain()
        else:
            bias, alone = self._parameters.get("bias"), {"weight": self._parameters.get("base_weight", self.weight)}
            if bias is not None:
                alone["bias"] = torch.zeros(bias.shape) if isinstance(self, Conv1D) else None
            with mock.patch.dict(self._parameters, alone):
                y = plain() + self._branch(x)
            y = y * self._by_output(self.lora_stretch) if "lora_stretch" in self._parameters else y
            y = y if bias is None else y + self._by_output(bias)
        return y + self._by_output(self.lora_bias) if "lora_bias" in self._parameters else y

    def _branch(self: Any, x: Tensor) -> Tensor:
        if isinstance(self, _CONVOLUTIONS):
            convolve = getattr(functional, f"conv{len(self.kernel_size)}d")
            return convolve(convolve(x, self.lora_A, None, self.stride, self.padding, self.dilation), self.lora_B)
        if isinstance(self, nn.Embedding):
            return functional.linear(functional.embedding(x, self.lora_A), self.lora_B) * getattr(
                self, "embed_scale", 1
            )
        return functional.linear(functional.linear(x, self.lora_A), self.lora_B)

    def _by_output(self: Any, vector: Tensor) -> Tensor:
        return vector.reshape(-1, *[1] * len(self.kernel_size)) if isinstance(self, _CONVOLUTIONS) else vector


@functools.cache
def _branched(kind: type) -> type:
    return type(kind.__name__, (_Branched, kind), {"__module__": kind.__module__})


def _add_branch(name: str, layer: Any, branch: Branch, merges: bool) -> None:
    is_plain = isinstance(layer, (nn.Linear, nn.Embedding, Conv1D, *_CONVOLUTIONS)) and "weight" in layer._parameters
    if not is_plain or getattr(layer, "groups", 1) != 1:
        kind = f"{'grouped ' if is_plain else ''}{type(layer).__name__}"
        raise UnsupportedError(f"the adapter changes '{name}', a {kind}, which is not supported: {MERGE_FIRST}")
    base, is_table = layer.weight, isinstance(layer, nn.Embedding)
    is_turned = is_table or isinstance(layer, Conv1D)  # Their weights are [inputs, outputs].
    branch.check(name, tuple(base.shape)[:: -1 if is_turned else 1], is_table)
    a, b = _stored(branch.a), _scaled(branch.b, branch.scale)
    added = {"lora_A": a.T.contiguous() if is_table else a, "lora_B": b}
    if branch.bias:
        added["lora_bias"] = _scaled(branch.bias, branch.scale)
    if branch.magnitude:
        whole = _loaded(base.T if is_turned else base).flatten(1) + _loaded(b).flatten(1) @ _loaded(a).flatten(1)
        added["lora_stretch"] = _loaded(_stored(branch.magnitude)).flatten() / whole.norm(dim=1)
    if merges:
        merge = (lambda weight: branch.merged(weight.T).T) if is_turned else branch.merged
        added |= {"base_weight": base, "weight": _derived(base, base.shape, branch, merge)}
    for key, tensor in added.items():
        layer.register_parameter(key, _parameter(tensor))
    own_class: type = type(layer)
    layer.__class__ = _branched(own_class)


def _lazy(shape: tuple[int, ...], key: Hashable, load: Callable[[], Array]) -> Tensor:
    def read() -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(load())).reshape(shape)

    blank = torch.empty(shape, device="meta")
    return read() if blank.numel() <= SMALL else Streamed.like(blank, key, read)


def _stored(entry: Entry) -> Tensor:
    return _lazy(entry.shape, ("float32", entry), entry.load)


def _scaled(entry: Entry, scale: float) -> Tensor:
    return _lazy(entry.shape, (scale, entry), lambda: entry.load() * scale)


def _derived(base: Tensor, shape: tuple[int, ...], key: Hashable, change: Callable[[Array], Array]) -> Tensor:
    own = base.key if isinstance(base, Streamed) else id(base)
    return _lazy(tuple(shape), (own, key), lambda: change(_loaded(base).numpy()))


def _loaded(tensor: Tensor) -> Tensor:
    return (tensor.load() if isinstance(tensor, Streamed) else tensor).detach()


def _parameter(tensor: Tensor) -> Tensor:
    return nn.Parameter(tensor.detach(), requires_grad=False)
