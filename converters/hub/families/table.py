"""The families that are found by what their models read. A model that continues a text needs no entry."""

from __future__ import annotations

from mil_lower.converters.hub import tasks
from mil_lower.converters.hub.families import (
    contrastive,
    depths,
    moonshine,
    picture_to_text,
    pictures,
    poses,
    prompted,
    segmenters,
    spectrograms,
    text,
    text_to_text,
    transducers,
    upscalers,
    voices,
    whisper,
)
from mil_lower.converters.hub.recipe import EncoderFamily, TaskFamily

# Models that do their task in one call, by transformers' name for their main input.
ONE_CALL: dict[str, TaskFamily] = {
    "input_ids": text.recipe,
    "pixel_values": pictures.recipe,
    "input_values": spectrograms.recipe,  # Or a waveform, by its feature extractor.
    "input_features": spectrograms.recipe,
}
# Those whose task has an answer of its own kind.
BY_TASK: dict[tasks.Task, TaskFamily] = {
    tasks.DEPTH: depths.recipe,
    tasks.SEGMENTS: segmenters.recipe,
    tasks.ENLARGING: upscalers.recipe,
    tasks.POSES: poses.recipe,
    tasks.RNNT: transducers.recipe,
    tasks.TDT: transducers.recipe,
    tasks.SPEECH: voices.recipe,
    tasks.MATCHES: contrastive.recipe,
    tasks.PROMPTED_MASKS: prompted.recipe,
}
# Models that encode their input, and then generate tokens. The first that takes a checkpoint reads it.
ENCODERS: list[EncoderFamily] = [whisper.encoder, moonshine.encoder, text_to_text.encoder, picture_to_text.encoder]
