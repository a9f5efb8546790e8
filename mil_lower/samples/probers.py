"""Which probes suit a model."""

from __future__ import annotations

from collections.abc import Mapping

from mil_lower.converters.source import Source
from mil_lower.package.manifest import Signature
from mil_lower.samples.probes import Prober
from mil_lower.samples.tensor_probes import TensorProber
from mil_lower.samples.token_probes import DecoderProber, EncoderDecoderProber


def prober_for(source: Source, signatures: Mapping[str, Signature]) -> Prober:
    if source.decoder:
        return DecoderProber(source, source.decoder)
    if source.encoder_decoder:
        return EncoderDecoderProber(source, source.encoder_decoder)
    return TensorProber(source, signatures)
