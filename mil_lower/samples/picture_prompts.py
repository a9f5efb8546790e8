"""The calls for a prompt that has a picture. One call of the encoder shows what it does for any number of tiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from mil_lower.converters.recording import Recorder
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.package.manifest import Signature
from mil_lower.workflow.picture import Picture
from mil_lower.workflow.sight import FEATURES, LEFT, PIXELS, Shown

_BEFORE = 3  # Tokens of text that come before the picture.


def picture_tensor(image: Image.Image, source: Source, signatures: Mapping[str, Signature]) -> Array:
    """As the source's input takes it."""
    graph = next(graph for graph in source.functions.values() if PIXELS in graph.inputs)
    framing = source.workflow.media(Picture)[PIXELS]
    size = framing.input_size(image.size, graph.inputs[PIXELS].type)
    return _tensor(framing.frame(image.convert("RGB"), size), signatures)


def _tensor(framed: Image.Image, signatures: Mapping[str, Signature]) -> Array:
    pixels = next(port.image for one in signatures.values() for port in one.inputs if port.name == PIXELS)
    assert pixels is not None
    return pixels.tensor(pixels.planes(framed.convert(pixels.mode), PIXELS), FLOAT32)


def prompt_steps(
    image: Image.Image, text: Sequence[int], label: str, source: Source, signatures: Mapping[str, Signature]
) -> list[Step]:
    """The picture stands near the start of the text."""
    stage, sight, framing = source.workflow.generate, source.workflow.sight, source.workflow.media(Picture)[PIXELS]
    assert stage is not None and sight is not None
    size = framing.input_size(image.size, source.functions[sight.encoder].inputs[PIXELS].type)
    sight = sight if sight.has_sheet else replace(sight, texts={"": ""}, tiling=None)
    (inputs, *_), grid = sight.calls(image.convert("RGB"), framing, size)
    inputs[PIXELS] = _tensor(inputs[PIXELS], signatures)
    encode = Step(f"{label}, {sight.encoder}", sight.encoder, inputs)
    picture = sight.encoded([next(source.open_reference().run([encode]))[FEATURES]], grid, image.size)
    end = _BEFORE + len(picture.features)
    if end >= stage.context:
        raise InvalidError(f"a picture leaves no room in the context of {stage.context} tokens")
    ids = [*text[:_BEFORE], *[sight.token] * len(picture.features), *text[_BEFORE:]][: stage.context]
    recorder = Recorder(source.workflow, source.functions, label)
    recorder.steps.append(encode)
    recorder.interpreter.show([Shown(picture, range(_BEFORE, end))])
    recorder.interpreter.read(ids, end)
    return [
        replace(step, picks={FEATURES: np.where(left[0] > 0, len(picture.features) - left[0], -1)})
        if (left := step.inputs.get(LEFT)) is not None
        else step
        for step in recorder.sequence(ids)
    ]
