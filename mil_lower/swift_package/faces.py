"""Which class of the Swift library does a workflow's task."""

from __future__ import annotations

from typing import NamedTuple

from mil_lower.workflow.data import Workflow


class Face(NamedTuple):
    name: str  # Of the class.
    call: str  # Swift that uses a loaded `model`, for the package's README.
    arguments: str  # For `predict`.
    generates: bool = False


def _streaming(call: str) -> str:
    return f'for try await piece in model.stream({call}) {{ print(piece, terminator: "") }}'


TENSORS = Face("TensorModel", 'let outputs = try await model.predict(["x": .tensor(tensor)])', "--inputs x=x.npy")
_CONTINUING = Face("LanguageModel", _streaming('"Some text"'), '--text "Some text"', generates=True)
_CHATTING = _CONTINUING._replace(call=_streaming('chat: [ChatMessage(.user, "Name a river.")]'))
# By the medium of the input and the meaning of the first output.
_FACES = {
    ("Text", "TokenScores"): _CONTINUING._replace(name="TextToTextModel"),
    ("Audio", "TokenScores"): Face(
        "SpeechModel", "print(try await model.transcribe(recordingURL))", "--inputs talk.wav", True
    ),
}
EXAMPLES = [TENSORS, _CONTINUING, _CHATTING, *_FACES.values()]
CLASSES = list(dict.fromkeys(face.name for face in EXAMPLES))


def face_of(workflow: Workflow, chats: bool) -> Face:
    """For a workflow that has a task."""
    if not workflow.calls:
        return _CHATTING if chats else _CONTINUING
    medium, meaning = (type(next(iter(ends.values()))).__name__ for ends in (workflow.inputs, workflow.outputs))
    return _FACES[medium, meaning]
