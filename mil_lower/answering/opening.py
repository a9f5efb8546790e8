"""`mil_lower.pipeline`."""

from __future__ import annotations

import os
from typing import Any

from mil_lower.answering import pictures, recordings, texts
from mil_lower.answering.describing import Captioner, PictureChat
from mil_lower.answering.matching import Matcher
from mil_lower.answering.prompting import MaskGenerator
from mil_lower.answering.recognizing import Recognizer
from mil_lower.answering.speaking import Speaker
from mil_lower.answering.streaming import StreamPipeline, stream_of
from mil_lower.answering.task import Task
from mil_lower.answering.transcribing import Transcriber
from mil_lower.answering.writing import TextWriter
from mil_lower.graph.errors import InvalidError
from mil_lower.package.signatures import record_of, signature_of
from mil_lower.runtime.model import Model, load
from mil_lower.workflow.audio import Audio, Subwords
from mil_lower.workflow.meanings import SharedSpace, TokenScores
from mil_lower.workflow.picture import Picture
from mil_lower.workflow.points import Masks
from mil_lower.workflow.text import Text
from mil_lower.workflow.voice import Speech

# By the medium of a workflow's input, and then the meaning of its first output.
_TASKS: dict[type, dict[type, type[Task[Any, Any]]]] = {
    Text: {**texts.TASKS, TokenScores: TextWriter, Speech: Speaker},
    Picture: {**pictures.TASKS, TokenScores: Captioner},
    Audio: {**recordings.TASKS, TokenScores: Transcriber, Subwords: Recognizer},
}
# The tasks with a function for each of two media, by the meaning alone.
_PAIRED: dict[type, type[Task[Any, Any]]] = {SharedSpace: Matcher, Masks: MaskGenerator}


def pipeline(
    package: str | os.PathLike[str],
    runtime: str = "auto",
    compute_units: str | None = None,
    *,
    function: str | None = None,
) -> Any:
    """A callable from a text, a picture or a recording to the answer. docs/run.md has the call for each task.

    In a package of several models, `function` names the one to use.
    """
    model = load(package, runtime=runtime, compute_units=compute_units, function=function)
    if (task := task_of(model, function) or stream_pipeline(model, function)) is None:
        raise InvalidError(
            f"{package} does not say how a text, a picture or a recording leads to an answer: call it on arrays with "
            "mil_lower.load, or convert it again, from its checkpoint or with --image and --labels"
        )
    return task


def stream_pipeline(model: Model, function: str | None = None) -> StreamPipeline | None:
    """None unless the package takes a clip chunk by chunk."""
    schedule = stream_of(model.package, function)
    return StreamPipeline(model, schedule, function) if schedule else None


def task_of(model: Model, function: str | None = None) -> Task[Any, Any] | None:
    """None if the workflow is not one of a task."""
    workflow, signature = record_of(model.package, function).workflow, signature_of(model.package, function)
    if workflow.sight:
        return PictureChat(model, function)
    media, meaning = list(workflow.inputs.values()), next(iter(workflow.outputs.values()), None)
    if paired := _PAIRED.get(type(meaning)):
        return paired(model, workflow.functions[0])
    # A text fills its mask and its token types too. Any other input would be left without a value.
    is_filled = (
        workflow.generate or workflow.windows or isinstance(next(iter(media), None), Text) or len(signature.inputs) == 1
    )
    kind = _TASKS[type(media[0])].get(type(meaning)) if len(media) == 1 and is_filled and not workflow.stream else None
    return task if kind and (task := kind(model, function)).applies else None
