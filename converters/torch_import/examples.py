"""The user's sample inputs as a call of `forward`, and as flat arrays by name."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch

from mil_lower.converters.source import Request
from mil_lower.converters.torch_import.private import hooks_of
from mil_lower.converters.torch_import.structure import is_tensor, take_apart
from mil_lower.converters.torch_import.tensors import array_of, tensor_of
from mil_lower.graph import dims
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT32, Array


def is_several(inputs: Any) -> bool:
    return isinstance(inputs, list) and bool(inputs) and all(isinstance(one, Mapping) for one in inputs)


def is_files(inputs: Any) -> bool:
    listed = list(inputs.values()) if isinstance(inputs, Mapping) else inputs if isinstance(inputs, list) else [inputs]
    return bool(listed) and all(isinstance(item, str | os.PathLike) for item in listed)


@dataclass
class Call:
    """One call of a module. Its tensors are the model's inputs, and all other arguments stay as they are."""

    tensors: dict[str, torch.Tensor]  # By flat name.
    build: Callable[[Iterator[torch.Tensor]], dict[str, Any]]  # The arguments by name, around such tensors.
    by_position: Sequence[str]  # The arguments that `forward` does not take by name.

    def on(self, module: torch.nn.Module, tensors: Sequence[torch.Tensor]) -> Any:
        """The module's result with other tensors in the place of the samples."""
        arguments = self.build(iter(tensors))
        return module(*[arguments.pop(name) for name in self.by_position], **arguments)


def example_call(module: torch.nn.Module, inputs: Any, request: Request, is_script: bool = False) -> Call:
    """The call to trace, made from the first sample, or else from the types that a package records."""
    if request.input_types and (inputs is None or is_files(inputs)):
        inputs = {name: filler(type.dtype, type.shape) for name, type in request.input_types.items()}
        if any(name not in inputs and name not in request.bindings.fix for name in _required(module)):
            inputs = None  # Flat names do not tell how nested arguments are put together.
    if inputs is None or is_files(inputs):
        inputs = (inputs and _from_arrays(module, inputs)) or (_from_shapes(module, request) if is_script else None)
    if inputs is None and is_script:
        flags = " ".join(f"--shape {name}=1x..." for name in _required(module))
        raise InvalidError(f"a TorchScript model has no shapes: pass {flags} for floats, or --inputs sample.npz")
    if inputs is None:
        names = ", ".join(f"'{name}': ..." for name in _required(module)) or "'x': ..."
        raise InvalidError(f"a module is traced on sample tensors: pass inputs={{{names}}}")
    arguments = _arguments(module, inputs[0] if is_several(inputs) else inputs)
    for name, type in request.input_types.items():
        if name in arguments and not (is_tensor(arguments[name]) and arguments[name].ndim == len(type.shape)):
            arguments[name] = filler(type.dtype, type.shape)  # It is a picture or a file.
        elif name in arguments and not isinstance(arguments[name], torch.Tensor):
            arguments[name] = np.asarray(arguments[name], type.dtype)
    for name, fixed in request.bindings.fix.items():
        if name not in arguments and name in _parameters(module):
            arguments[name] = torch.as_tensor(fixed)
    by_position = _check_names(module, list(arguments))
    taken = [*request.input_types, *request.bindings.fix, *request.state]
    nested = take_apart(arguments, taken=taken if request.verifying else None)
    tensors = {name: _as_tensor(leaf) for name, leaf in nested.tensors}
    if len(tensors) < len(nested.tensors):
        raise InvalidError("two of the nested inputs would have the same name: rename one")
    return Call(tensors, nested.build, by_position)


def _from_arrays(module: torch.nn.Module, files: Any) -> dict[str, Array] | None:
    """The first sample, if it is in NumPy's files."""
    first = files[0] if isinstance(files, list) else files
    named = dict(first) if isinstance(first, Mapping) else {next(iter(_required(module)), ""): first}
    found: dict[str, Array] = {}
    for name, path in named.items():
        if not os.fspath(path).endswith((".npy", ".npz")):
            return None
        try:
            loaded = np.load(path)
            found |= {name: loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
        except (OSError, ValueError, EOFError, BadZipFile) as error:
            raise InvalidError(f"{path} cannot be read: {error}") from None
    return found


def _from_shapes(module: torch.nn.Module, request: Request) -> dict[str, Array] | None:
    """Floats of the shapes that were asked for, with each flexible dim at its first listed size or its largest."""
    if any(name not in {**request.bindings.shapes, **request.bindings.fix} for name in _required(module)):
        return None
    declared = dict.fromkeys(request.bindings.shapes, (FLOAT32, None))
    values, _ = replace(request.bindings, fix={}).declare(Graph(), declared)
    symbols = dims.symbols(tuple(value.shape for value in values.values()))
    sizes = {s: s.choices[0] if s.choices else s.high if s.high < dims.UNBOUNDED else 2 for s in symbols}
    return {name: filler(FLOAT32, dims.substitute(value.shape, sizes)) for name, value in values.items()}


def as_samples(inputs: Any, names: Sequence[str], module: torch.nn.Module | None = None) -> Any:
    """`inputs` with arrays under flat names, and without the arguments that are not among the inputs' `names`."""
    if is_several(inputs):
        return [as_samples(one, names, module) for one in inputs]
    if is_files(inputs):
        return inputs
    if module is not None:
        inputs = _arguments(module, inputs)
    elif not isinstance(inputs, Mapping):
        inputs = dict(zip(names, (tensor for _, tensor in take_apart(inputs).tensors), strict=False))
    found = {name: item for name, item in inputs.items() if name in names}
    found |= take_apart({name: item for name, item in inputs.items() if name not in names}, taken=names).tensors
    return {name: array_of(item) if isinstance(item, torch.Tensor) else item for name, item in found.items()}


def _as_tensor(leaf: Any) -> torch.Tensor:
    if isinstance(leaf, torch.Tensor):
        return leaf
    return tensor_of(leaf, torch.float32 if leaf.dtype == np.float64 else None)  # NumPy's default is seldom meant.


def filler(dtype: Any, shape: Sequence[int]) -> Array:
    noise = np.random.default_rng(0).standard_normal(shape) if np.dtype(dtype).kind in "fc" else np.ones(shape)
    return np.asarray(noise, dtype)


def _parameters(module: torch.nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.forward).parameters


def _required(module: torch.nn.Module) -> list[str]:
    starred = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [name for name, p in _parameters(module).items() if p.default is p.empty and p.kind not in starred]


def _positional_names(module: torch.nn.Module, count: int) -> list[str]:
    """The names of the first arguments. Those that go to `*xs` are xs_0, xs_1 and so on."""
    names = []
    for name, parameter in _parameters(module).items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names += [f"{name}_{index}" for index in range(count)]
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(name)
    return names[:count]


def _arguments(module: torch.nn.Module, sample: Any) -> dict[str, Any]:
    if isinstance(sample, Mapping) and not _is_sole_argument(module, sample):
        return dict(sample)
    given = list(sample) if isinstance(sample, list | tuple) else [sample]
    names = _positional_names(module, len(given))
    if len(names) < len(given):
        raise InvalidError(f"{len(given)} inputs are given by position, but forward takes {len(names)}")
    return dict(zip(names, given, strict=True))


def _is_sole_argument(module: torch.nn.Module, sample: Mapping[str, Any]) -> bool:
    """Whether the mapping is itself the one argument, as a tokenizer's result is for `forward(self, batch)`."""
    return type(sample) is not dict and len(needed := _required(module)) == 1 and needed[0] not in sample


def _check_names(module: torch.nn.Module, names: list[str]) -> list[str]:
    """Returns the names of the arguments to pass by position."""
    parameters = _parameters(module)
    named = [name for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    leading = [name for name in _positional_names(module, len(names)) if name in names]
    by_position = leading if any(name not in named for name in leading) else []
    if any(hooks_of(module)) and not by_position:  # A hook is not given the arguments that are passed by name.
        by_position = list(takewhile(names.__contains__, _positional_names(module, len(names))))
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    if unknown := [name for name in names if name not in named and name not in by_position and not takes_any]:
        raise InvalidError(f"forward has no argument '{unknown[0]}': it takes {', '.join(map(repr, parameters))}")
    if missing := [name for name in _required(module) if name not in names]:
        raise InvalidError(f"inputs lacks '{missing[0]}', which forward needs")
    return by_position
