"""The answer that `mil-lower run` prints, if its arguments are a text, a picture or a recording for a task."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from mil_lower.answering.looking import PictureTask, image_of
from mil_lower.answering.opening import task_of
from mil_lower.answering.recordings import FrameReader
from mil_lower.cli.briefs import brief_of
from mil_lower.cli.subtitles import Cue, cues_of
from mil_lower.graph.errors import InvalidError
from mil_lower.package.stored_json import plain
from mil_lower.runtime.model import Model
from mil_lower.workflow.text import Text

_FLAGS = {"max_new_tokens": "--max-tokens", "candidate_labels": "--label", "subtask": "--subtask", "boxes": "--box"}
_FLAGS |= {"language": "--language", "task": "--task", "return_timestamps": "--timestamps or -o for subtitles"}
_FLAGS |= {"points": "--point"}


class Answered(NamedTuple):
    data: Any  # For --json.
    lines: list[str]
    outputs: Mapping[str, Any]  # Of the first call.
    shows_outputs: bool  # They are printed in brief too.
    cues: Sequence[Cue] = ()  # Of a transcript with times.
    drawn: Image.Image | None = None


def answer_of(
    model: Model,
    function: str | None,
    texts: Sequence[str],
    inputs: Sequence[str],
    options: Mapping[str, Any],
    draws: bool,
) -> Answered | None:
    """None if the package is to be called on arrays."""
    given = {name: value for name, value in options.items() if value is not None}
    are_arrays = len(inputs) > 1 or any(Path(file).suffix.lower() in (".npz", ".npy") for file in inputs)
    if are_arrays or not (texts or inputs) or (task := task_of(model, function)) is None:
        if flags := (["--text"] if texts else []) + [flag for name, flag in _FLAGS.items() if name in given]:
            why = "the --inputs are arrays" if are_arrays else "this package does not say how it reads a text"
            raise InvalidError(
                f"{flags[0]} does not apply, since {why}" if texts or inputs else "give --text or --inputs"
            )
        return None
    file = next((file if os.path.exists(file) else file.removeprefix(f"{task.input}=") for file in inputs), None)
    if are_words := "return_timestamps" in given and isinstance(task, FrameReader):
        given["return_timestamps"] = "word"
    answer = task.from_command(texts, file, **given)
    is_picture = isinstance(answer, Image.Image)  # Its pixels would swamp the JSON. -o saves them, from all its tiles.
    data = brief_of(task.output, answer).data if is_picture else plain(task.brief(answer))
    outputs = {**task.first_outputs, task.output: answer} if is_picture else task.first_outputs
    cues = cues_of(answer["chunks"], are_words) if "return_timestamps" in given else ()
    drawn = task.draw(image_of(file), answer) if draws and isinstance(task, PictureTask) else None
    return Answered(data, task.lines(answer), outputs, not isinstance(task.medium, Text), cues, drawn)
