"""TorchScript modules, functions and files."""

from __future__ import annotations

import inspect
import keyword
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any, NoReturn
from unittest.mock import patch

import torch

from mil_lower.converters.torch_extra import script_code
from mil_lower.converters.torch_import.failures import quietly
from mil_lower.converters.torch_import.origins import brief
from mil_lower.converters.torch_import.private import graph_of, hooks_of, is_constant_of, methods_of
from mil_lower.converters.torch_import.script_code import as_function
from mil_lower.graph.errors import InvalidError, UnsupportedError

_OTHER_KERNELS = re.compile(r"(quantized|prepacked|mkldnn\w*)::|\w+::\w*mkldnn", re.IGNORECASE)
_RISKS = {
    rb"__setstate__": "it has a __setstate__ method, which would run as it is loaded",
    rb"\bfrom_file\b|\bsave\b": "its code may read or write files",
}


def load_script(path: Path) -> torch.jit.ScriptModule:
    """PyTorch compiles the file's code, and runs it when the package is checked. Nothing here is a sandbox."""
    code = script_code(path)
    for pattern, risk in _RISKS.items():
        if any(re.search(pattern, text) for text in code):
            raise UnsupportedError(f"{risk}. If you trust the file, pass torch.jit.load(path) to mil_lower.convert")
    try:
        with quietly():
            return torch.jit.load(path, map_location="cpu")
    except Exception as error:  # PyTorch's errors have no common base.
        raise InvalidError(
            f"PyTorch cannot load it: {brief(error)}. If it has ops of another library, import that and convert from "
            "Python"
        ) from None


def as_module(function: Any) -> torch.nn.Module:
    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    module = torch.nn.Module()
    forward.__signature__ = _signature(function.schema.arguments)  # type: ignore[attr-defined]
    module.forward = forward
    return module


class Scripted(torch.nn.Module):
    """An ordinary module with the tensors, parts, attributes and methods of a TorchScript module.

    An export follows the methods' graphs as Python. Any other call is made by TorchScript itself.
    """

    def __init__(self, script: torch.jit.ScriptModule, named: frozenset[str] | None = None) -> None:
        super().__init__()
        before, after = hooks_of(script)
        code = [*methods_of(script).values(), *before, *after] if named is None else ()
        graphs = list(map(graph_of, code))
        if kernel := next((kind for graph in graphs for kind in _kinds(graph) if _OTHER_KERNELS.match(kind)), None):
            raise UnsupportedError(
                f"it runs PyTorch's own kernel {kernel}: pass the model as it was before "
                "torch.ao.quantization.convert, quantize_dynamic, optimize_for_mobile or optimize_for_inference"
            )
        reads = (
            node for graph in graphs for kind in ("prim::GetAttr", "prim::SetAttr") for node in graph.findAllNodes(kind)
        )
        named = frozenset(node.s("name") for node in reads) if named is None else named
        self.script: Callable[[], Any] = lambda: script  # As an attribute it would be a part.
        for name, weight in script.named_parameters(recurse=False, remove_duplicate=False):
            is_parameter = isinstance(weight, torch.nn.Parameter)
            self.register_parameter(name, weight if is_parameter else torch.nn.Parameter(weight, requires_grad=False))
        for name, buffer in script.named_buffers(recurse=False, remove_duplicate=False):
            self.register_buffer(name, buffer)
        for name, part in script.named_modules(remove_duplicate=False):
            if name and "." not in name:
                self.add_module(name, Scripted(part, named))
        own = {name for name, _ in self.named_children()} | set(dir(torch.nn.Module))
        self.fields = tuple(name for name in named if name not in own and _is_field(script, name))
        self.__dict__.update({name: getattr(script, name) for name in self.fields if not hasattr(self, name)})
        self.__dict__.update({name: self._wrapped(method) for name, method in methods_of(script).items()})
        for hook in before:
            self.register_forward_pre_hook(partial(_run_hook, hook))
        for hook in after:
            self.register_forward_hook(partial(_run_hook, hook))

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InvalidError(
            f"it has no forward, only {', '.join(methods_of(self.script())) or 'data'}: convert a module of your own "
            "whose forward calls that"
        )

    def _wrapped(self, method: Any) -> Callable[..., Any]:
        signature = _signature(method.schema.arguments[1:])
        translated = cache(lambda: as_function(graph_of(method)))

        def call(*args: Any, **kwargs: Any) -> Any:
            given = _by_position(signature, args, kwargs)
            if torch.compiler.is_exporting():
                return translated()(self, *given)
            with self.lent(), torch.jit.optimized_execution(False):
                return method(*given)

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    def lent(self) -> ExitStack:
        """The TorchScript module holds what this one does. Afterwards that is taken back, with any changes."""

        def take_back(part: Scripted, name: str, lent: Any, own: Any) -> None:
            if (now := getattr(part.script(), name)) is not lent and not isinstance(lent, torch.nn.Parameter):
                setattr(part, name, now)
            setattr(part.script(), name, own)

        with ExitStack() as stack:
            for part in self.modules():
                for name in part.fields:
                    if hasattr(part.script(), name):
                        stack.callback(take_back, part, name, getattr(part, name), getattr(part.script(), name))
                        setattr(part.script(), name, getattr(part, name))
            return stack.pop_all()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "fields" not in vars(self):
                raise
            return getattr(self.script(), name)


def _is_field(script: Any, name: str) -> bool:
    """One part may have a constant under the name of another's attribute, as with `dropout`."""
    return hasattr(script, name) and not is_constant_of(script, name)


def _kinds(block: Any) -> Iterator[str]:
    for node in block.nodes():
        yield from (node.kind(), *(kind for inner in node.blocks() for kind in _kinds(inner)))


def _run_hook(hook: Any, part: Scripted, *given: Any) -> Any:
    if torch.compiler.is_exporting():
        return hook(part, *given)
    with part.lent():
        return hook(part.script(), *given)


def _signature(arguments: list[Any]) -> inspect.Signature:
    def parameter(argument: Any) -> inspect.Parameter:
        name = re.sub(r"\W", "_", argument.name) + "_" * keyword.iskeyword(argument.name)
        default = argument.default_value if argument.has_default_value() else inspect.Parameter.empty
        return inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=default)

    return inspect.Signature(list(map(parameter, arguments)))


def _by_position(signature: inspect.Signature, args: Any, kwargs: Any) -> tuple[Any, ...]:
    bound = signature.bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.args


def scripted_parts(module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, torch.jit.ScriptModule]]:
    """Each TorchScript module inside an ordinary one, with its parent and its name there."""
    for name, part in list(module.named_children()):
        if isinstance(part, torch.jit.ScriptModule):
            yield module, name, part
        else:
            yield from scripted_parts(part)


def following_script_functions() -> AbstractContextManager[object]:
    translated = cache(lambda function: as_function(graph_of(function)))

    def call(function: Any, *args: Any, **kwargs: Any) -> Any:
        return translated(function)(*_by_position(_signature(function.schema.arguments), args, kwargs))

    return patch.object(torch.jit.ScriptFunction, "__call__", call)
