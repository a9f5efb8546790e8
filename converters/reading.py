"""Whatever a user gives as a model, as a `Source`. This is the only place that tells the kinds of model apart."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mil_lower.converters.checkpoint.files import CONFIG, Files, is_checkpoint
from mil_lower.converters.checkpoint.tokenizer_files import with_tokenizer_files
from mil_lower.converters.chunking import read_stream
from mil_lower.converters.dim_advice import advise_dims
from mil_lower.converters.python_graph import read_graph
from mil_lower.converters.refusals import InvalidBranch, lacks_rule
from mil_lower.converters.source import Request, Source
from mil_lower.converters.torch_extra import is_torch_model, require_extra
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.verifier import verify


def survey(model: Any, request: Request) -> Source:
    """Read a model as far as it goes. What keeps it from converting is in the result."""
    # Each front end is imported only when it is needed, since its libraries are slow to load.
    if isinstance(model, os.PathLike):
        model = Path(model)
    if is_checkpoint(model) and not is_torch_model(model):
        from mil_lower.converters.checkpoint.adapters.folder import noting_adapter, with_base

        files = with_base(Files.of(model), merges=not request.shares_base)
        return noting_adapter(_read_checkpoint(files, request), files)
    if request.task is not None:
        raise InvalidError("--task is for a checkpoint: a folder or a Hugging Face id")
    if isinstance(model, Graph):
        return read_graph(model, request)
    if is_torch_model(model):
        require_extra("a PyTorch model", "torch")
        from mil_lower.converters.torch_import.source import read_torch

        return read_torch(model, request)
    import onnx

    from mil_lower.converters.onnx_import.source import read_onnx

    if not isinstance(model, onnx.ModelProto | str | Path):
        raise InvalidError(
            f"a model is a Graph, an onnx.ModelProto or a path, not {type(model).__name__}. "
            "PyTorch's modules and exported programs convert too"
        )
    return read_onnx(model if isinstance(model, onnx.ModelProto) else Path(model), request)


def _read_checkpoint(files: Files, request: Request) -> Source:
    from mil_lower.converters.hub.tasks import read_task

    if (task := read_task(files, request)) is None:
        read = _read_encoder_decoder if (files.read_json(CONFIG) or {}).get("is_encoder_decoder") else _read_decoder
        source = read(files, request)
        return source if source.tokenizer_files else with_tokenizer_files(source, files)
    require_extra(f"a checkpoint for {task.name}", "torch", "transformers")
    from mil_lower.converters.hub.model import read_for_task

    return read_for_task(files, task, request)


def _read_encoder_decoder(files: Files, request: Request) -> Source:
    require_extra("an encoder-decoder checkpoint", "torch", "transformers")
    from mil_lower.converters.hub.encoding import read_encoder_decoder

    return read_encoder_decoder(files, request)


def _read_decoder(files: Files, request: Request) -> Source:
    """The Llama family needs no PyTorch. Whatever its route does not build, transformers' own code may."""
    from mil_lower.converters.checkpoint.config import read_config
    from mil_lower.converters.checkpoint.facts import read_settings
    from mil_lower.converters.checkpoint.model import read_checkpoint

    settings = read_settings(files)
    try:
        read_config(settings)
    except UnsupportedError as error:
        refusal = str(error)
    else:
        return read_checkpoint(files, request)
    require_extra(f"{refusal}. Such a checkpoint", "torch", "transformers")
    from mil_lower.converters.hub.generating import read_generator

    return read_generator(files, request)


def read_source(model: Any, request: Request) -> Source:
    """Read a model, or raise one error that lists everything in the way and says what to do."""
    return read_stream(partial(_read_whole, model), request) if request.stream else _read_whole(model, request)


def _read_whole(model: Any, request: Request) -> Source:
    try:
        source = survey(model, request)
    except (UnsupportedError, InvalidBranch) as error:
        error.args = ("\n".join([str(error), *_dims_to_pass(model, request)]),)
        raise
    if faults := source.unsupported + source.open_dims:
        message = faults[0] if len(faults) == 1 else "it cannot be converted:" + "".join(f"\n  {f}" for f in faults)
        if not source.unsupported:
            raise InvalidError(message)
        advice = [] if source.open_dims else _dims_to_pass(model, request)
        if any(map(lacks_rule, source.unsupported)):
            advice.append("Export the model without such an op, or register an importer for it.")
        raise UnsupportedError("\n".join([message, *advice]))
    for graph in source.functions.values():
        verify(graph, needs_outputs=not source.workflow.memories)  # A function may do no more than remember.
    return source


def _dims_to_pass(model: Any, request: Request) -> list[str]:
    """A line with the flags that would do, if there are such. A model that must be traced takes too long to try."""
    if not request.bindings.dims or is_checkpoint(model) or is_torch_model(model):
        return []

    def reads(dims: Mapping[str, Any]) -> bool:
        try:
            return not survey(model, replace(request, bindings=replace(request.bindings, dims=dims))).unsupported
        except Error:
            return False

    advice = advise_dims(request.bindings.dims, reads)
    return [advice] if advice else []
