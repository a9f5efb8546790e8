"""Which class of the Swift library does each task of `mil_lower.pipeline`."""

from __future__ import annotations

from typing import Any, NamedTuple

from mil_lower.answering import (
    depths,
    describing,
    detecting,
    enlarging,
    entities,
    masks,
    matching,
    pictures,
    poses,
    prompting,
    recognizing,
    recordings,
    segmenting,
    spans,
    speaking,
    text_classes,
    text_vectors,
    transcribing,
    writing,
)
from mil_lower.answering.task import Task


class Face(NamedTuple):
    name: str  # Of the class.
    call: str  # Swift that uses a loaded `model`, for the package's README.
    arguments: str  # For `predict`.
    generates: bool = False


def _printing(name: str, call: str, arguments: str = '--text "Some text"') -> Face:
    return Face(name, f"print(try await model.{call})", arguments)


def _looking(name: str, call: str) -> Face:
    return _printing(name, call.format("Picture(contentsOf: photoURL)"), "--inputs photo.jpg")


def _writing(name: str, given: str) -> Face:
    call = f'for try await piece in model.stream({given}) {{ print(piece, terminator: "") }}'
    return Face(name, call, '--text "Some text"', generates=True)


TENSORS = _printing("TensorModel", 'predict(["x": .tensor(tensor)])', "--inputs x=x.npy")
_STREAMING = Face(
    "TensorModel",
    "print(try await model.push(newSamples))  // For each piece.\nprint(try await model.flush())",
    "--inputs talk.wav",
)
_CONTINUING = _writing("LanguageModel", '"Some text"')
_CHATTING = _writing("LanguageModel", 'chat: [ChatMessage(.user, "Name a river.")]')
_PHOTO = "try Picture(contentsOf: photoURL)"
_HEARD = "--inputs talk.wav"
_FACES: dict[type, Face] = {
    writing.TextWriter: _writing("TextToTextModel", '"Some text"'),
    transcribing.Transcriber: _printing("SpeechModel", "transcribe(recordingURL)", _HEARD)._replace(generates=True),
    describing.Captioner: _writing("ImageToTextModel", _PHOTO)._replace(
        arguments="--inputs photo.jpg", generates=False
    ),
    describing.PictureChat: _writing(
        "LanguageModel", f'chat: [ChatMessage(.user, "What is this?", pictures: [{_PHOTO}])]'
    )._replace(arguments='--inputs photo.jpg --text "What is this?"'),
    text_vectors.TextEmbedder: _printing("TextEmbedder", 'embed("Some text")'),
    text_vectors.FeatureExtractor: _printing("TextFeatureExtractor", 'features(of: "Some text")'),
    text_classes.TextClassifier: _printing("TextClassifier", 'classify("Some text")'),
    entities.EntityFinder: _printing("TokenClassifier", 'entities(in: "Ada lives in London.")'),
    masks.MaskFiller: _printing("MaskFiller", 'fill("It is [MASK].")', '--text "It is [MASK]."'),
    spans.QuestionAnswerer: _printing(
        "QuestionAnswerer", 'answers(to: "Who?", in: "Ada wrote it.")', '--text "Who?" --text "Ada wrote it."'
    ),
    pictures.PictureClassifier: _looking("ImageClassifier", "classify({})"),
    pictures.PictureEmbedder: _looking("ImageEmbedder", "embed({})"),
    pictures.PictureFeatureExtractor: _looking("ImageFeatureExtractor", "features(of: {})"),
    pictures.PictureMaker: _looking("ImageToImageModel", "transform({}).width"),
    matching.Matcher: _printing(
        "ImageTextMatcher",
        'classify(Picture(contentsOf: photoURL), labels: ["a cat", "a dog"])',
        '--inputs photo.jpg --label "a cat" --label "a dog"',
    ),
    prompting.MaskGenerator: _printing(
        "MaskGenerator",
        "masks(in: model.encode(Picture(contentsOf: photoURL)), points: [.init(x: 90, y: 60)]).map(\\.score)",
        "--inputs photo.jpg --point 90,60",
    ),
    detecting.ObjectDetector: _looking("ObjectDetector", "detect({})"),
    depths.DepthEstimator: _looking("DepthEstimator", "depth(of: {}).predictedDepth.shape"),
    segmenting.Segmenter: _looking("ImageSegmenter", "segments(in: {}).map(\\.label)"),
    enlarging.Upscaler: _looking("ImageUpscaler", "upscale({}).width"),
    poses.PoseEstimator: _looking("PoseEstimator", "poses(in: {})"),
    recordings.Classifier: _printing("AudioClassifier", "classify(recordingURL)", _HEARD),
    recordings.Speller: _printing("CTCSpeechModel", "transcribe(recordingURL)", _HEARD),
    recognizing.Recognizer: _printing("SpeechRecognizer", "transcribe(recordingURL)", _HEARD),
    speaking.Speaker: _printing("SpeechSynthesizer", 'speak("Some text").count'),
    recordings.FeatureReader: _printing("AudioFeatureExtractor", "features(of: recordingURL)", _HEARD),
}
EXAMPLES = [TENSORS, _STREAMING, _CONTINUING, _CHATTING, *_FACES.values()]
CLASSES = list(dict.fromkeys(face.name for face in EXAMPLES))


def face_of(task: Task[Any, Any] | None, chats: bool, streams: bool = False) -> Face:
    if task and task.workflow.generate and not task.workflow.calls and not (chats and task.workflow.sight):
        return _CHATTING if chats else _CONTINUING
    return _FACES[type(task)] if task else _STREAMING if streams else TENSORS
