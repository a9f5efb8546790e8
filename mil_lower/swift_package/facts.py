"""Facts.swift: the constants by which the Swift sources, which are the same for every model, know this one."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any, NamedTuple

from mil_lower.converters.decoder import PADDING, Decoder, DecoderFunction
from mil_lower.converters.encoder_decoder import EncoderDecoder
from mil_lower.converters.token_rules import TokenRules
from mil_lower.generation.sampling import Sampling
from mil_lower.package.swift import literal


class Fact(NamedTuple):
    name: str
    type: str
    value: Any


class _Choice(NamedTuple):
    """Swift's struct of this name."""

    function: str
    lastPosition: int
    slots: int


def facts_source(facts: Iterable[Fact]) -> str:
    lines = [f"    static let {fact.name}: {fact.type} = {_spelled(fact.value)}" for fact in facts]
    return "\n".join(["/// What mil-lower recorded of the model.", "enum Facts {", *lines, "}", ""])


def sampling_fact(stored: Mapping[str, Any]) -> Fact:
    """`stored` is the checkpoint's generation_config.json."""
    sampling = Sampling.of(stored) if stored.get("do_sample") else Sampling(temperature=0)
    return Fact("recommended", "Sampling", sampling)


def decoder_facts(decoder: Decoder, chat_end_tokens: list[int]) -> list[Fact]:
    def choices(functions: list[DecoderFunction]) -> list[_Choice]:
        return [_Choice(f.name, decoder.last_position(f), f.reach or decoder.context) for f in functions]

    return [
        *_model_facts(decoder),
        Fact("chatEndTokens", "[Int]", chat_end_tokens),
        Fact("chunk", "Int", decoder.chunk),
        Fact("isRecurrent", "Bool", decoder.recurrent),
        Fact("padding", "Int", PADDING if decoder.recurrent else 0),
        Fact("fillFunctions", "[Choice]", choices(decoder.by_cost(decoder.chunk, logits=False))),
        Fact("decodeFunctions", "[Choice]", choices(decoder.by_cost(1, logits=True))),
    ]


def encoder_decoder_facts(model: EncoderDecoder) -> list[Fact]:
    facts = [
        *_model_facts(model),
        Fact("sourceLength", "Int", model.source_length),
        Fact("startToken", "Int", model.start_token),
    ]
    if (speech := model.speech) is None:
        return [
            *facts,
            Fact("padding", "Int", model.pad_token),
            Fact("sourceVocabularySize", "Int", model.source_vocab_size),
        ]
    return [
        *facts,
        Fact("sampleRate", "Int", speech.rate),
        Fact("wordTokens", "Int", model.word_tokens),
        Fact("noTimestampsToken", "Int", speech.no_timestamps),
        Fact("timestampSamples", "Int", speech.timestamp_samples),
        Fact("latestStart", "Int?", speech.latest_start),
        Fact("taskToken", "Int?", speech.task),
        Fact("language", "String?", speech.language),
        Fact("languages", "[String: Int]", speech.languages),
    ]


def _model_facts(model: Decoder | EncoderDecoder) -> list[Fact]:
    return [
        Fact("vocabularySize", "Int", model.vocab_size),
        Fact("context", "Int", model.context),
        Fact("endTokens", "[Int]", model.end_tokens),
        Fact("rules", "TokenRules", model.rules),
        Fact("hasState", "Bool", model.cache == "state"),
        Fact("cacheShape", "[Int]", model.cache_shape or []),
    ]


def _spelled(value: Any) -> str:
    """The values come from a package's metadata, so whatever is not a number is written as a string literal."""
    if value is None:
        return "nil"
    if isinstance(value, bool | int | float):
        return repr(value).lower()
    if isinstance(value, _Choice):
        return f"Choice({', '.join(f'{name}: {_spelled(item)}' for name, item in value._asdict().items())})"
    if isinstance(value, TokenRules):
        pairs = {
            "sequence_bias": list(map(tuple, value.sequence_bias)),
            "exponential_decay_length_penalty": tuple(value.exponential_decay_length_penalty) or None,
        }
        return _made("TokenRules", asdict(value) | pairs)
    if isinstance(value, Sampling):
        return _made("Sampling", asdict(value) | {"seed": None})
    if isinstance(value, tuple):
        return f"({', '.join(map(_spelled, value))})"
    if isinstance(value, dict):
        return _listed([f"{_spelled(key)}: {_spelled(item)}" for key, item in value.items()]) if value else "[:]"
    return _listed(list(map(_spelled, value))) if isinstance(value, list) else literal(str(value))


def _made(struct: str, fields: Mapping[str, Any]) -> str:
    """Swift's struct has the fields of Python's class, in camel case."""
    labels = [re.sub("_(.)", lambda found: found[1].upper(), name) for name in fields]
    lines = [f"        {label}: {_spelled(item)}" for label, item in zip(labels, fields.values(), strict=True)]
    return f"{struct}(\n" + ",\n".join(lines) + "\n    )"


def _listed(items: list[str], width: int = 70) -> str:
    if len(line := ", ".join(items)) <= width:
        return f"[{line}]"
    count = max(1, 110 // (max(map(len, items)) + 2))
    rows = [", ".join(items[at : at + count]) for at in range(0, len(items), count)]
    return "[\n" + "".join(f"        {row},\n" for row in rows) + "    ]"
