"""A checkpoint as one function that does its task."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub import tasks
from mil_lower.converters.hub.heads import add_labels
from mil_lower.converters.hub.loading import load_model, quietly
from mil_lower.converters.hub.pictures import picture_recipe
from mil_lower.converters.hub.recipe import Recipe
from mil_lower.converters.hub.senses import refuse_other_senses
from mil_lower.converters.hub.sentences import read_sentences, refuse_further_modules
from mil_lower.converters.hub.sizes import as_bindings, choose_shapes, examples
from mil_lower.converters.hub.speech import speech_recipe
from mil_lower.converters.hub.tasks import Task
from mil_lower.converters.hub.text import text_recipe
from mil_lower.converters.source import Request, Source
from mil_lower.converters.torch_import.source import read_module
from mil_lower.graph.errors import InvalidError, UnsupportedError


def read_for_task(files: Files, task: Task, request: Request) -> Source:
    request.refuse_context()
    if request.state:
        raise InvalidError(f"--state does not apply to a checkpoint for {task.name}")
    with quietly():
        recipe, config = _recipe(files, task, request)
        shapes, notes = choose_shapes(recipe, request.bindings)
        bindings = as_bindings(shapes, request.bindings.fix)

    def read(module: torch.nn.Module) -> Source:
        with quietly():
            return read_module(module.eval(), examples(recipe, shapes), Request(bindings, verifying=request.verifying))

    source = read(recipe.module)
    if (unrepaired := recipe.unrepaired) is not None:
        source.open_unrepaired_reference = lambda: read(unrepaired).open_reference()
    presets = recipe.presets
    add_labels(presets, config, task, one_row=all(shape[0] == 1 for shape in shapes.values()))
    presets.notes = [f"The task is {task.name}.", *notes, *presets.notes]
    return replace(source, hints=replace(source.hints, tokenizer=recipe.tokenizer), presets=presets)


def _recipe(files: Files, task: Task, request: Request) -> tuple[Recipe, Any]:
    """With the model's config."""
    sentences = read_sentences(files) if task is tasks.EMBEDDING else None
    if task is tasks.TEXT_CLASSES:
        refuse_further_modules(files)
    files = sentences.transformer if sentences else files
    model = load_model(files, task)
    reads = model.main_input_name
    if reads == "input_ids" and task is not tasks.IMAGE_FEATURES:
        refuse_other_senses(model.config, request, task.name)
        return text_recipe(model, task, files, request.bindings, sentences), model.config
    if reads == "pixel_values" and not sentences:
        return picture_recipe(model, task, files), model.config
    if reads == "input_values" and not sentences and task is not tasks.IMAGE_FEATURES:
        return speech_recipe(model, task, files), model.config
    raise UnsupportedError(
        f"{type(model).__name__} reads {reads}, which is not supported for {task.name}. "
        "Load the model yourself and give the module to mil_lower.convert"
    )
