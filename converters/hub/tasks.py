"""What a checkpoint is for, read from its files. This needs no PyTorch, since decoders convert without it."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from mil_lower.converters.checkpoint.files import CONFIG, MODULES, Files
from mil_lower.converters.source import Request
from mil_lower.graph.errors import InvalidError, UnsupportedError


class Task(NamedTuple):
    name: str  # As on the Hugging Face Hub.
    loader: str  # The class of transformers that loads a model for it.
    head: str | None  # A pattern for the names of the classes that are made for it.
    outputs: tuple[str, ...] = ("logits",)
    reads: tuple[str, ...] = ("input_ids", "pixel_values", "input_values")  # The main inputs that it may have.
    other_loaders: tuple[str, ...] = ()  # For the types that `loader` lacks.


EMBEDDING = Task("sentence-similarity", "AutoModel", None, ("last_hidden_state",), ("input_ids",))
FEATURES = Task("feature-extraction", "AutoModel", None, ("last_hidden_state",))
IMAGE_FEATURES = FEATURES._replace(name="image-feature-extraction", reads=("pixel_values",))
TEXT_CLASSES = Task("text-classification", "AutoModelForSequenceClassification", "ForSequenceClassification")
TOKEN_CLASSES = Task("token-classification", "AutoModelForTokenClassification", "ForTokenClassification")
ANSWERS = Task(
    "question-answering", "AutoModelForQuestionAnswering", "ForQuestionAnswering", ("start_logits", "end_logits")
)
MASKED_WORDS = Task("fill-mask", "AutoModelForMaskedLM", "ForMaskedLM")
IMAGE_CLASSES = Task("image-classification", "AutoModelForImageClassification", "ForImageClassification")
OBJECTS = Task("object-detection", "AutoModelForObjectDetection", "ForObjectDetection", ("logits", "pred_boxes"))
DEPTH = Task("depth-estimation", "AutoModelForDepthEstimation", "ForDepthEstimation", ("predicted_depth",))
SEGMENTS = Task(
    "image-segmentation",
    "AutoModelForSemanticSegmentation",
    "Segmentation",
    other_loaders=("AutoModelForUniversalSegmentation", "AutoModelForInstanceSegmentation"),
)
ENLARGING = Task("image-to-image", "AutoModelForImageToImage", "ForImageSuperResolution", ("reconstruction",))
POSES = Task("keypoint-detection", "AutoModelForPoseEstimation", "ForPoseEstimation", ("heatmaps",))
_HEARD = ("input_values", "input_features")
LETTERS = Task("automatic-speech-recognition", "AutoModelForCTC", "ForCTC", reads=_HEARD)
RNNT, TDT = (LETTERS._replace(loader=f"AutoModel{head}", head=head) for head in ("ForRNNT", "ForTDT"))
AUDIO_CLASSES = Task("audio-classification", "AutoModelForAudioClassification", "ForAudioClassification", reads=_HEARD)
SPEECH = Task("text-to-audio", "AutoModelForTextToWaveform", None, ("waveform",), ("input_ids",))
MATCHES = Task(
    "zero-shot-image-classification", "AutoModelForZeroShotImageClassification", None, other_loaders=("AutoModel",)
)
PROMPTED_MASKS = Task("mask-generation", "AutoModelForMaskGeneration", None)

TASKS = {
    task.name: task
    for task in (
        *(EMBEDDING, FEATURES, TEXT_CLASSES, TOKEN_CLASSES, ANSWERS, MASKED_WORDS),
        *(IMAGE_CLASSES, IMAGE_FEATURES, OBJECTS, LETTERS, AUDIO_CLASSES, SPEECH),
        *(DEPTH, SEGMENTS, ENLARGING, POSES, MATCHES, PROMPTED_MASKS),
    )
}
GENERATION = "text-generation"
_ALIASES = {"sentiment-analysis": TEXT_CLASSES.name, "ner": TOKEN_CLASSES.name}  # As transformers' pipelines have.
_ALIASES |= {"zero-shot-classification": TEXT_CLASSES.name, "text-to-speech": SPEECH.name}
_ALIASES |= dict.fromkeys(("text2text-generation", "translation", "summarization"), GENERATION)
_ALIASES |= dict.fromkeys(("image-to-text", "image-text-to-text"), GENERATION)
_GENERATES = re.compile("CausalLM|LMHead|ConditionalGeneration|EncoderDecoderModel|MTModel")


def read_task(files: Files, request: Request) -> Task | None:
    """None for a model that generates text, and for a folder that is no checkpoint. Another front end reads those."""
    asked = _ALIASES.get(request.task, request.task) if isinstance(request.task, str) else request.task
    if asked not in (None, GENERATION, *TASKS):
        raise InvalidError(f"task {asked!r} is not one of {', '.join(TASKS)}, {GENERATION}")
    if asked == GENERATION:
        return None
    config = files.read_json(CONFIG) or {}
    if is_timm(config) and asked is None:
        return IMAGE_CLASSES if config.get("num_classes", config.get("id2label")) else IMAGE_FEATURES
    name = files.head or architecture(config)
    generates = bool(_GENERATES.search(name))
    if asked in (None, LETTERS.name) and (found := [task for task in (RNNT, TDT) if name.endswith(str(task.head))]):
        return found[0]
    if asked is not None:
        return None if generates and asked == LETTERS.name else TASKS[asked]
    if (modules := files.folder / MODULES).is_file():
        # Rerankers have such a list too. They end in a classifier's head or a language model's, and do not pool.
        if name.endswith("ForSequenceClassification") and not _pools(modules):
            return TEXT_CLASSES
        if not generates or (_pools(modules) and request.context is None):
            return EMBEDDING
    if generates or not name:
        return None
    if name.endswith("Model") and {"prompt_encoder_config", "mask_decoder_config"} <= config.keys():
        return PROMPTED_MASKS
    # A model that puts a picture among its tokens has these two parts as well.
    is_paired = name.endswith("Model") and not {"image_token_id", "image_token_index"} & config.keys()
    if "vision_config" in config and ((is_paired and "text_config" in config) or name.endswith("TextRetrieval")):
        return MATCHES
    if name.endswith("Model"):
        return SPEECH if {"upsample_rates", "speaking_rate"} <= config.keys() else FEATURES
    for task in TASKS.values():
        if task.head and task.head in name:
            # Speech models use the name of the text head.
            is_speech = task is TEXT_CLASSES and not {"conv_stride", "conv_depthwise_kernel_size"}.isdisjoint(config)
            return AUDIO_CLASSES if is_speech else task
    raise UnsupportedError(
        f"its class {name} is for none of the tasks {', '.join(TASKS)} and {GENERATION}. Pass --task {FEATURES.name} "
        "for the model without its head, or load the model yourself and give the module to mil_lower.convert"
    )


def is_timm(config: dict[str, object]) -> bool:
    """transformers loads such a checkpoint through timm, with the crop, the filter and the class names that it has."""
    return "pretrained_cfg" in config


def _pools(modules: Path) -> bool:
    return b'.Pooling"' in modules.read_bytes()


def architecture(config: dict[str, object]) -> str:
    """The name of the class that saved the checkpoint, or an empty string."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""
