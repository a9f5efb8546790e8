"""What each output of a model holds, as far as its name and its last op tell. That chooses how it is judged."""

from __future__ import annotations

import re
from collections.abc import Mapping

from mil_lower.comparison.judging import Kind
from mil_lower.converters.source import Source
from mil_lower.graph import ops
from mil_lower.package.manifest import Signature

_SCORES = re.compile(r"logit|prob|score|class", re.IGNORECASE)
_EMBEDDING = re.compile(r"embed|hidden_state|pooler", re.IGNORECASE)


def output_kind(name: str, source: Source, signatures: Mapping[str, Signature]) -> Kind:
    if not (values := [graph.outputs[name] for graph in source.functions.values() if name in graph.outputs]):
        return "values"
    if name == "logits" and (source.decoder or source.encoder_decoder):
        return "tokens"
    is_named = any(signature.classifier and signature.classifier.scores == name for signature in signatures.values())
    if is_named or _SCORES.search(name) or any(value.made_by(ops.softmax) for value in values):
        return "classes"
    return "embedding" if _EMBEDDING.search(name) else "values"
