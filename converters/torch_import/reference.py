"""Eager PyTorch as the reference."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import fx
from torch.export import ExportedProgram

from mil_lower.converters.reference import Step, Watch, state_key
from mil_lower.converters.torch_import.aliases import Aliases
from mil_lower.converters.torch_import.exporting import Flat
from mil_lower.converters.torch_import.failures import reported
from mil_lower.converters.torch_import.origins import user_path
from mil_lower.converters.torch_import.private import is_fake
from mil_lower.converters.torch_import.program import arguments, changed_weights, recorded_inputs, sort_results
from mil_lower.converters.torch_import.state import STARTED
from mil_lower.converters.torch_import.tensors import array_of, tensor_of
from mil_lower.graph.constants import known
from mil_lower.graph.core import Value
from mil_lower.graph.errors import UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array

Tensors = dict[str, torch.Tensor]
Edits = Mapping[fx.Node, Callable[[torch.Tensor], torch.Tensor]]

_CANNOT_RUN = "PyTorch cannot run the model on these inputs"
_ABSENT = np.zeros((0,) * 8)  # For an output that the module leaves out at some sizes. It equals no other.
_HALVES = (torch.bfloat16, torch.float16)


class _Watcher(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, names: Collection[str], watch: Watch | None, edits: Edits) -> None:
        super().__init__(module)
        self.edits = edits
        self.names, self.watch, self.extra_traceback = names, watch, False

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        result = self.edits[node](result) if node in self.edits else result
        if self.watch and node.name in self.names and isinstance(result, torch.Tensor):
            self.watch(node.name, array_of(result).copy())
        return result


class _Eager:
    """Calls of a module that change other buffers than its own. 16-bit floats are widened, to leave out their rounding.

    The module is as the user gave it between calls, since whoever asks for them may stop at any one.
    """

    def __init__(self, flat: Flat, paths: Collection[str], weights: Collection[str]) -> None:
        self._flat, mode = flat, flat.mode
        with mode.entered():
            self._ids = {path: id(flat.get_buffer(path)) for path in paths}
            written = [flat.get_parameter(path) for path in weights]
        own = {key: mode.held.arrays[key][1] for key in mode.registered}
        self._wide = {key: tensor.detach().float() for key, tensor in own.items() if tensor.dtype in _HALVES}
        self._wide |= {id(weight): _widened(weight.detach().clone()) for weight in written}
        self._places = mode.held.places({*self._wide, *self._ids.values()})

    def run(self, tensors: Sequence[torch.Tensor], buffers: Tensors, around: AbstractContextManager[Any]) -> Tensors:
        swapped = self._wide | {self._ids[path]: _widened(held) for path, held in buffers.items()}
        with (mode := self._flat.mode).entered():
            for container, key, tensor_id in self._places:
                container[key] = swapped[tensor_id]
            inputs = list(map(_widened, tensors))
            aliases = Aliases(mode.buffers, mode.module)
            with around, aliases if mode.has_aliases else nullcontext():
                outputs = self._flat.forward(*inputs)
            buffers.update({path: self._flat.get_buffer(path).to(held.dtype) for path, held in buffers.items()})
        if any(map(is_fake, outputs.values())):
            raise UnsupportedError(
                "it caches a tensor where that cannot be undone, and now holds a fake one from the export: start "
                "Python again, and call the module once before converting"
            )
        return {name: aliases.meant(x) for name, x in outputs.items()}


@dataclass
class TorchReference:
    """Runs the module itself if there is one. Only the exported program can show the tensors inside."""

    program: ExportedProgram
    module: Flat | None
    graph: Graph
    inputs: Mapping[str, Value]  # In the program's order, with those that are fixed or are state.
    pairs: Mapping[str, str]  # From an input to the output that feeds it.
    buffers: Tensors  # Those that change, as they start.
    shows_tensors: bool = True  # False if the program holds for only some sizes.
    around: Callable[[], AbstractContextManager[Any]] = nullcontext  # Each call of the module.
    edits: Edits = field(default_factory=dict)  # Of the results of the program's nodes.
    name: str = "PyTorch"
    notes: Sequence[str] = ()
    independent: bool = True

    def run(
        self, steps: Sequence[Step], names: Collection[str] = (), watch: Watch | None = None
    ) -> Iterator[dict[str, Array]]:
        paths = {user_path(path): path for path in self.buffers}
        eager = None if self.module is None else _Eager(self.module, self.buffers, changed_weights(self.program))
        fixed = {name: known(value) for name, value in self.inputs.items() if value.is_known}
        buffers, fed_back = self._first_state()
        for step in steps:
            if not step.continues:
                buffers, fed_back = self._first_state()
            for name, array in step.state.items():
                if name in paths:
                    buffers[paths[name]] = tensor_of(array, buffers[paths[name]].dtype)
            arrays = {**fixed, **fed_back, **step.state, **step.inputs}
            with reported(_CANNOT_RUN), torch.no_grad():
                if eager and watch and self.shows_tensors:
                    with suppress(RuntimeError, IndexError):  # It may need a shortcut that only the module has.
                        self._run_program(arrays, {path: held.clone() for path, held in buffers.items()}, names, watch)
                if eager:
                    outputs = eager.run(self._tensors(arrays), buffers, self.around())
                else:
                    outputs = self._run_program(arrays, buffers, names, watch)
            found = {name: array_of(torch.as_tensor(item)).copy() for name, item in outputs.items()}
            fed_back = {past: found[present] for past, present in self.pairs.items()}
            states = fed_back | {name: array_of(buffers[path]).copy() for name, path in paths.items()}
            states |= {STARTED: np.ones(1, bool)} if STARTED in self.graph.states else {}
            yield {name: found.get(name, _ABSENT) for name in self.graph.outputs} | {
                state_key(k): v for k, v in states.items()
            }

    @cached_property
    def _recorded(self) -> dict[str, Any]:
        return dict(zip(self.inputs, recorded_inputs(self.program).values(), strict=True))

    def _first_state(self) -> tuple[Tensors, dict[str, Array]]:
        buffers = {path: buffer.detach().clone() for path, buffer in self.buffers.items()}
        return buffers, {name: np.zeros(self.inputs[name].shape, self.inputs[name].dtype) for name in self.pairs}

    def _tensors(self, arrays: Mapping[str, Any]) -> list[torch.Tensor]:
        return [tensor_of(arrays[name], fake.dtype).to(fake.device) for name, fake in self._recorded.items()]

    def _run_program(
        self, arrays: Mapping[str, Any], buffers: Tensors, names: Collection[str], watch: Watch | None
    ) -> Tensors:
        stored = self.program.state_dict | self.program.constants | buffers
        given = arguments(self.program, self._tensors(arrays), stored.__getitem__)
        if watch or self.edits:
            watcher = _Watcher(self.program.graph_module, names, watch, self.edits)
            results = watcher.run(*given, enable_io_processing=False)
        else:
            results = self.program.graph_module.forward(*given)
        outputs, changed = sort_results(self.program, results)
        buffers.update(changed)
        return outputs


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in _HALVES else tensor
