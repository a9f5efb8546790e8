"""TrOCR, BLIP and their like: an encoder reads a picture, and a decoder attends to what it found."""

from __future__ import annotations

import inspect
from dataclasses import replace
from typing import Any

import torch
import transformers

from mil_lower.converters.checkpoint.facts import DEFAULT_ANSWER, token_count
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.loading import SMALL_FILES
from mil_lower.converters.hub.processor import PictureProcessor, load_image_processor
from mil_lower.converters.hub.recipe import Encoder
from mil_lower.converters.hub.wrapping import Wrapper
from mil_lower.converters.source import Request
from mil_lower.graph.types import FLOAT32
from mil_lower.workflow.sight import PIXELS


def encoder(files: Files, config: Any, request: Request) -> Encoder | None:
    model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    if model_class is None or model_class.main_input_name != PIXELS:
        return None
    files.fetch(SMALL_FILES)
    processor = PictureProcessor(load_image_processor(files), getattr(config, "encoder", config))
    shape, (picture, is_exact) = (1, *processor.flat(0).shape), processor.framing()
    text = config.get_text_config(decoder=True)
    found = Encoder(
        model_class,
        token_count(request.context, getattr(text, "max_position_embeddings", None), DEFAULT_ANSWER),
        lambda model: {PIXELS: picture},
        lambda graph: {"source": graph.input(PIXELS, FLOAT32, shape)},
        lambda inputs: {"source": torch.tensor(inputs[PIXELS])},
        f"a picture of {shape[3]}x{shape[2]} pixels",
    )
    found.presets.images[PIXELS] = processor.image_settings()
    found.presets.notes += [] if is_exact else [processor.warning]
    if config.is_encoder_decoder:
        return found
    ends: Any = {"start": [text.bos_token_id], "end_tokens": [getattr(text, "sep_token_id", None) or text.eos_token_id]}
    return replace(found, prepare=_Halves, stages=lambda encode, generate: [encode, replace(generate, **ends)])


def has_two_halves(config: Any) -> bool:
    """Whether the model is an encoder-decoder, although its config does not say so."""
    model_class = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
    if model_class.main_input_name != PIXELS:
        return False
    with torch.device("meta"):
        return _halves(model_class(config)) is not None


def _halves(model: Any) -> tuple[Any, Any] | None:
    match list(model.children()):
        case [tower, decoder] if "encoder_hidden_states" in inspect.signature(decoder.forward).parameters:
            return tower, decoder
    return None


class _Halves(Wrapper):
    """Such a model, called as transformers' encoder-decoders are."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        halves, self.config = _halves(model), model.config.get_text_config()
        assert halves is not None
        self.get_encoder, self._decoder = lambda: halves[0], halves[1:]  # Not as further parts.
        self.get_output_embeddings = halves[1].get_output_embeddings

    def forward(
        self,
        encoder_outputs: Any,
        decoder_input_ids: Any,
        attention_mask: None = None,
        decoder_attention_mask: Any = None,
        **options: Any,
    ) -> Any:
        return self._decoder[0](
            decoder_input_ids, decoder_attention_mask, encoder_hidden_states=encoder_outputs[0], **options
        )
