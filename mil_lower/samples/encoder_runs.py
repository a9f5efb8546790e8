"""Samples for an encoder-decoder: a source for the encoder, and the tokens of an answer for the decoder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mil_lower.comparison.judging import Demand
from mil_lower.converters.encoder_decoder import EncoderDecoder
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph.errors import InvalidError, about
from mil_lower.graph.types import Array
from mil_lower.samples import recordings
from mil_lower.samples.files import read_inputs
from mil_lower.samples.generating import Style, tokens
from mil_lower.samples.media import AUDIO_SUFFIXES, read_recording

_ANSWER = "decoder_input_ids"
_LONG_TEXT, _SHORT_TEXT, _SHORT_SECONDS = 256, 16, 3
_LOUD, _QUIET = 0.9, 0.03


def generated_runs(model: Source, facts: EncoderDecoder) -> Iterator[tuple[str, list[Step], Demand]]:
    """The most telling come first, each with its label."""
    length, answer = facts.source_length, _answer(model, facts, Style())
    if facts.speech:
        short = min(_SHORT_SECONDS * facts.speech.rate, length)
        cases = [
            ("speech", _LOUD * recordings.speech(length - length // 4), answer, Demand.FULL),
            ("a short and quiet clip", _QUIET * recordings.speech(short), answer, Demand.FULL),
            ("silence", np.zeros(1), answer, Demand.ROUGH),
        ]
    else:
        name, special = "text" if model.hints.tokenizer else "frequent tokens", Style(tokens="special")
        size, long, short = facts.source_vocab_size, min(length - length // 4, _LONG_TEXT), min(length, _SHORT_TEXT)
        cases = [
            (name, _tokens(model, size, Style(), long), answer, Demand.FULL),
            (f"{name}, short", _tokens(model, size, Style(), short), answer, Demand.FULL),
            ("special tokens", _tokens(model, size, special, length), _answer(model, facts, special), Demand.ROUGH),
        ]
    for label, source, ids, demand in cases:
        yield label, list(facts.steps(label, source, ids, model.functions)), demand


def closing_run(model: Source, facts: EncoderDecoder, label: str) -> Iterator[Step]:
    """The longest source, and an answer at the end of the context."""
    length, style = facts.source_length, Style()
    source = (
        _LOUD * recordings.speech(length) if facts.speech else _tokens(model, facts.source_vocab_size, style, length)
    )
    return facts.steps(label, source, _answer(model, facts, style), model.functions, skips=True)


def excerpt_run(model: Source, facts: EncoderDecoder, style: Style, seed: int) -> tuple[str, list[Step]]:
    """An ordinary run on the style's excerpt of the speech or the text, with its label."""
    if facts.speech:
        length = min(_SHORT_SECONDS * facts.speech.rate * (1 + seed % 4), facts.source_length)
        label, source = "speech", _LOUD * recordings.speech(length, excerpt=style.excerpt)
    else:
        label = "text" if model.hints.tokenizer else "frequent tokens"
        source = _tokens(model, facts.source_vocab_size, style, min(facts.source_length, _SHORT_TEXT << seed % 4), seed)
    return label, list(facts.steps(label, source, _answer(model, facts, style, seed), model.functions))


def given_run(sample: Any, label: str, model: Source, facts: EncoderDecoder) -> list[Step]:
    """A sample has `input_ids` or `audio`. It may also have `attention_mask`, and `decoder_input_ids`."""
    name = "audio" if facts.speech else "input_ids"
    arrays = read_inputs(_with_audio(sample, facts.speech.rate) if facts.speech else sample)
    optional = (_ANSWER,) if facts.speech else ("attention_mask", _ANSWER)
    if name not in arrays or arrays.keys() - {name, *optional}:
        given = ", ".join(arrays) or "nothing"
        raise InvalidError(f"a sample of this model has {name}, and may have {' and '.join(optional)}. It has {given}")
    rows = {key: _row(key, array) for key, array in arrays.items()}
    source, mask = rows[name], rows.get("attention_mask")
    if mask is not None:
        if mask.shape != source.shape:
            raise InvalidError(f"attention_mask has {mask.size} entries, and input_ids {source.size}")
        source = source[mask != 0]
    source = source[: facts.source_length] if facts.speech else source
    answer = rows[_ANSWER] if _ANSWER in rows else _answer(model, facts, Style())
    return list(facts.steps(label, source, answer, model.functions))


def _with_audio(sample: Any, rate: int) -> Any:
    """With the samples of the audio file that it names, if it names one."""
    if isinstance(sample, list | tuple) and len(sample) == 1:
        (sample,) = sample
    file = sample.get("audio") if isinstance(sample, Mapping) else sample
    if not isinstance(file, str | os.PathLike) or Path(file).suffix.lower() not in AUDIO_SUFFIXES:
        return sample
    path = Path(os.fspath(file).removeprefix("audio=")).expanduser()
    with about(path):
        return {**(sample if isinstance(sample, Mapping) else {}), "audio": read_recording(path, rate)}


def _row(name: str, array: Array) -> Array:
    kinds, what = ("f", "floats") if name == "audio" else ("iub" if name == "attention_mask" else "iu", "integers")
    if array.dtype.kind not in kinds or not array.ndim or not 0 < array.size == array.shape[-1]:
        raise InvalidError(f"{name} is {array.dtype}{list(array.shape)}, but must be one row of {what}")
    return array.ravel()


def _tokens(model: Source, vocabulary: int, style: Style, count: int, seed: int = 0) -> Array:
    return tokens(style, count, vocabulary, model.hints.tokenizer, np.random.default_rng(seed))


def _answer(model: Source, facts: EncoderDecoder, style: Style, seed: int = 0) -> Array:
    """The decoder's prompt, and then text."""
    speech, text = facts.speech, _tokens(model, facts.vocab_size, style, 2 * facts.probe_length, seed)
    if speech is None:
        # No answer has padding inside it. Some models, such as NLLB, leave it out as they count positions.
        return np.array([*facts.prompt(), *text[text != facts.pad_token]])
    language = speech.language or ("en" if "en" in speech.languages else next(iter(speech.languages), None))
    return np.array([*facts.prompt(language), *text[text < facts.word_tokens]])
