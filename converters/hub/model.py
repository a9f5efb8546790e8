"""A checkpoint as the functions that do its task."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import torch

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.tokenizer_files import with_tokenizer_files
from mil_lower.converters.hub.families.table import BY_TASK, ONE_CALL
from mil_lower.converters.hub.functions import joined
from mil_lower.converters.hub.heads import add_labels
from mil_lower.converters.hub.loading import load_model, quietly
from mil_lower.converters.hub.recipe import Recipe
from mil_lower.converters.hub.sentences import transformer_files
from mil_lower.converters.hub.sizes import as_bindings, choose_shapes, examples
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.source import Presets, Request, Source
from mil_lower.converters.torch_import.source import read_module
from mil_lower.graph.dims import Shape
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError
from mil_lower.workflow.data import SOLE_FUNCTION


def read_for_task(files: Files, task: Task, request: Request) -> Source:
    request.refuse_context()
    if request.state:
        raise InvalidError(f"--state does not apply to a checkpoint for {task.name}")
    with quietly():
        model = load_model(transformer_files(files, task), task)
        if (reads := str(model.main_input_name)) not in ONE_CALL or reads not in task.reads:
            raise UnsupportedError(
                f"{type(model).__name__} reads {reads}, which is not supported for {task.name}. "
                "Load the model yourself and give the module to mil_lower.convert"
            )
        recipe = BY_TASK.get(task, ONE_CALL[reads])(model, task, files, request)
    left = {name: size for name, size in request.bindings.dims.items() if name not in recipe.own_dims}
    request = replace(request, bindings=replace(request.bindings, dims=left))
    is_flexible = any(size.others and name not in request.bindings.dims for name, size in recipe.sizes.items())
    try:
        source, shapes = _trace(recipe, request)
        fault = next(iter(source.unsupported), None)
    except Error as error:
        if not is_flexible:
            raise
        fault = str(error)
    if fault and is_flexible:
        recipe.sizes = {name: size._replace(others=()) for name, size in recipe.sizes.items()}
        recipe.presets.notes.append(f"The model cannot be traced for several sizes: {fault.splitlines()[0]}")
        source, shapes = _trace(recipe, request)
    add_labels(recipe, model.config, task, one_row=all(shape[0] == 1 for shape in shapes.values()))
    presets = replace(recipe.presets, notes=[f"The task is {task.name}.", *source.presets.notes, *recipe.presets.notes])
    source = replace(source, workflow=recipe.workflow, presets=presets)
    return with_tokenizer_files(source, recipe.tokenizer, recipe.loaded_tokenizer) if recipe.tokenizer else source


def _trace(recipe: Recipe, request: Request) -> tuple[Source, dict[str, Shape]]:
    shapes, defaults, notes = choose_shapes(recipe, request)
    arrays, takes = examples(recipe, shapes), {call.function: call.takes for call in recipe.workflow.calls}

    def read(module: torch.nn.Module, names: Collection[str]) -> Source:
        own = {name: shape for name, shape in shapes.items() if name in names}
        fixed = {key: value for key, value in request.bindings.fix.items() if key in names or key not in shapes}
        with quietly():
            asked = Request(as_bindings(own, fixed), verifying=request.verifying)
            return read_module(module.eval(), {name: arrays[name] for name in names}, asked)

    sources: dict[str, Source] = {}
    for name, function in recipe.functions.items():
        made = {key: x for one in sources.values() for key, x in one.functions[SOLE_FUNCTION].outputs.items()}
        taken = [key for key in takes.get(name, ()) if key not in function.inputs]
        arrays |= {key: np.ones(made[key].shape, made[key].dtype) for key in taken}
        source = sources[name] = read(function.module, [*taken, *function.inputs])
        if source.unsupported:  # Its outputs are not known.
            break
    source = source if list(sources) == [SOLE_FUNCTION] and not recipe.reference else joined(sources, recipe.functions)
    source = replace(source, default_dims=defaults, presets=Presets(notes=notes))
    if (unrepaired := recipe.unrepaired) is not None:
        source.open_unrepaired_reference = lambda: read(unrepaired, recipe.inputs).open_reference()
    return source, shapes
