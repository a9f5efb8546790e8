"""Whisper: an encoder that reads 30 seconds at a time, and a decoder that is told the language and the task."""

from __future__ import annotations

import math
from dataclasses import fields, replace
from functools import partial
from typing import Any

import torch
import transformers
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from mil_lower.converters.checkpoint.facts import DEFAULT_ANSWER, token_count
from mil_lower.converters.checkpoint.files import TOKENIZER, Files
from mil_lower.converters.checkpoint.generation import generation_settings
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.converters.checkpoint.tokenizer_files import parse_tokenizer
from mil_lower.converters.hub.filter_banks import FEATURES, LogMel
from mil_lower.converters.hub.loading import load_processor, refuse_own_code
from mil_lower.converters.hub.recipe import Encoder
from mil_lower.converters.source import Request
from mil_lower.converters.torch_import.tracer import Tracer
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT32
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.doubts import Thresholds
from mil_lower.workflow.stages import Call, Generate, Stage, Timestamps, Windows

_EXTRACTOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_SHORTEST_TRANSCRIPT = 8  # Tokens: the prompt, and a word between two timestamps.
_NO_TIMESTAMPS, _ADDED_TOKENS = "<|notimestamps|>", "added_tokens.json"
_MULTILINGUAL_TOKENS = 51865  # Whisper's vocabulary for English alone is smaller.


def encoder(files: Files, config: Any, request: Request) -> Encoder | None:
    if config.model_type != "whisper":
        return None
    extractor, settings = _load_extractor(files, config), generation_settings(files)
    rate, length = int(extractor.sampling_rate), int(extractor.n_samples)
    most = config.max_target_positions
    context = token_count(request.context, most, DEFAULT_ANSWER, least=_SHORTEST_TRANSCRIPT)

    def declare(graph: Graph) -> dict[str, Any]:
        return {"source": Tracer(LogMel(extractor))({"audio": graph.input("audio", FLOAT32, (1, length))})[FEATURES]}

    def process(inputs: Any) -> dict[str, torch.Tensor]:
        return {"source": torch.as_tensor(extractor(inputs["audio"][0], sampling_rate=rate)["input_features"])}

    return Encoder(
        transformers.WhisperForConditionalGeneration,
        context,
        lambda model: {"audio": Audio(rate)},
        declare,
        process,
        f"{length / rate:g} seconds of one channel, in -1..1 and padded with zeros",
        partial(_stages, files, settings, config, length),
        not_applied=_not_applied(settings, context),
    )


def _load_extractor(files: Files, config: Any) -> Any:
    """Tuned checkpoints often leave its file out, and Whisper's own settings then hold."""
    files.fetch(_EXTRACTOR_FILES)
    refuse_own_code(files, _EXTRACTOR_FILES[0])
    if any((files.folder / name).is_file() for name in _EXTRACTOR_FILES):
        extractor = load_processor("WhisperFeatureExtractor", files.folder, "feature extractor")
    else:
        extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins)
    given = extractor.feature_size, extractor.nb_max_frames
    if given != (taken := (config.num_mel_bins, 2 * config.max_source_positions)):
        raise InvalidError(
            "its feature extractor gives {} bands of {} frames, but the model takes {} of {}".format(*given, *taken)
        )
    extractor.dither = 0  # Random noise, which no package could repeat.
    return extractor


def _not_applied(settings: Settings, context: int) -> list[str]:
    """Each window is decoded by itself, to its end."""
    short = [name for name in ("max_length", "max_new_tokens") if settings.count(name, context, least=0) < context]
    others = ("stop_strings", "return_timestamps", "condition_on_prev_tokens")
    return short + [name for name in others if settings.get(name)]


def _stages(files: Files, settings: Settings, config: Any, length: int, encode: Call, stage: Generate) -> list[Stage]:
    """Many tuned checkpoints leave the prompt's tokens out of their settings, so the tokenizer's fill in."""
    vocabulary = _added_tokens(files)
    if (no_timestamps := settings.get("no_timestamps_token_id", vocabulary.get(_NO_TIMESTAMPS))) is None:
        raise InvalidError(f"neither {settings.where} nor a tokenizer says which token is {_NO_TIMESTAMPS}")
    if no_timestamps not in range(stage.vocab_size):
        raise InvalidError(
            f"{settings.where} names the token {no_timestamps!r}, but ids are 0 to {stage.vocab_size - 1}"
        )
    latest = "max_initial_timestamp_index"
    first = None if settings.get(latest) is None else settings.count(latest, least=0)
    if settings.flag("is_multilingual", config.vocab_size >= _MULTILINGUAL_TOKENS):
        stage = _with_languages(stage, settings, vocabulary)
    marks = Timestamps(no_timestamps, length // config.max_source_positions, first)
    names = {name: code for name, code in TO_LANGUAGE_CODE.items() if code in (stage.languages or ["en"])}
    return [Windows([encode, stage], marks, thresholds=_thresholds(settings), language_names=names)]


def _thresholds(settings: Settings) -> Thresholds:
    given = {one.name: value for one in fields(Thresholds) if (value := settings.get(one.name)) is not None}
    for name, value in given.items():
        if type(value) not in (int, float) or not math.isfinite(value):
            raise settings.invalid(name, "a number")
    return Thresholds(**{name: float(value) for name, value in given.items()})


def _with_languages(stage: Generate, settings: Settings, vocabulary: dict[str, int]) -> Generate:
    known = {code: vocabulary[f"<|{code}|>"] for code in LANGUAGES if f"<|{code}|>" in vocabulary}
    languages = {name.strip("<|>"): token for name, token in _table(settings, "lang_to_id").items()} or known
    tasks = _table(settings, "task_to_id") or {
        name: vocabulary.get(f"<|{name}|>") for name in ("transcribe", "translate")
    }
    if not languages:
        raise InvalidError(f"neither {settings.where} nor a tokenizer says which tokens are the languages")
    if (asked := settings.get("task")) not in (None, *tasks):
        raise settings.invalid("task", " or ".join(tasks))
    if (language := settings.get("language")) is not None:
        spelled = str(language).lower().strip("<|>")
        if (language := TO_LANGUAGE_CODE.get(spelled, spelled)) not in languages:
            raise settings.invalid("language", "one of the model's languages")
    # An older way to say the same, as pairs of a position and a token.
    pairs = settings.get("forced_decoder_ids", []) if asked is None and language is None else []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise settings.invalid("forced_decoder_ids", "a list of pairs")
    forced = [token for _, token in pairs if token is not None]
    language = next((code for code, token in languages.items() if token in forced), language)
    task = next((token for token in tasks.values() if token in forced), tasks.get(asked or "transcribe"))
    start = stage.start if task is None else [*stage.start, task]
    return replace(stage, start=start, languages=languages, language=language)


def _added_tokens(files: Files) -> dict[str, int]:
    files.fetch([TOKENIZER, _ADDED_TOKENS])
    if not (path := files.folder / TOKENIZER).is_file():
        return files.read_json(_ADDED_TOKENS) or {}
    added = parse_tokenizer(path.read_bytes()).get_added_tokens_decoder()
    return {token.content: number for number, token in added.items()}


def _table(settings: Settings, name: str) -> dict[str, Any]:
    if not isinstance(table := settings.get(name, {}), dict):
        raise settings.invalid(name, "a table of token ids")
    return table
