"""A checkpoint that generates tokens, through transformers: which of the families it is of."""

from __future__ import annotations

from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.hub.caching.checkpoint import Checkpoint
from mil_lower.converters.hub.encoding import read_encoder_decoder
from mil_lower.converters.hub.families.decoders import read_causal
from mil_lower.converters.hub.families.picture_to_text import has_two_halves
from mil_lower.converters.hub.families.vision_language import read_vision_language
from mil_lower.converters.hub.loading import quietly
from mil_lower.converters.source import Request, Source


def read_generator(files: Files, request: Request) -> Source:
    with quietly():
        checkpoint = Checkpoint(files, request)
        if not checkpoint.sees:
            return read_causal(checkpoint, request)
        if has_two_halves(checkpoint.config):
            return read_encoder_decoder(files, request)
        return read_vision_language(checkpoint, request)
