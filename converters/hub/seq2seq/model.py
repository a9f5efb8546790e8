"""An encoder-decoder checkpoint as a `Source`. Nothing here knows the model's layers, so each is checked."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import transformers

from mil_lower.converters.checkpoint.facts import choose_cache
from mil_lower.converters.checkpoint.files import Files
from mil_lower.converters.checkpoint.generation import generation_notes, generation_settings, read_rules
from mil_lower.converters.encoder_decoder import ENCODE, EncoderDecoder
from mil_lower.converters.hub.loading import blaming, load_config, load_processor, quietly, refuse_own_code
from mil_lower.converters.hub.senses import refuse_other_senses
from mil_lower.converters.hub.seq2seq.functions import build_functions
from mil_lower.converters.hub.seq2seq.generation import read_speech, special_tokens, speech_settings_not_applied
from mil_lower.converters.hub.seq2seq.reference import TransformersReference
from mil_lower.converters.hub.streaming import stream_model
from mil_lower.converters.hub.tasks import GENERATION
from mil_lower.converters.reference import GraphReference
from mil_lower.converters.source import Hints, Presets, Request, Source
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError
from mil_lower.graph.function import Graph
from mil_lower.graph.types import Array

_EXTRACTOR_FILES = ["preprocessor_config.json", "processor_config.json"]
_BY_HAND = "load it yourself and give its parts to mil_lower.convert as modules"
_DEFAULT_TOKENS, _CHUNK = 512, 32
_SHORTEST_TRANSCRIPT = 8  # Tokens: Whisper's prompt, and a word between two timestamps.
_LARGEST_ERROR = 0.02  # Relative. Rounding the caches to fp16 gives far less.


def read_encoder_decoder(files: Files, request: Request) -> Source:
    with quietly():
        config = load_config(files)
        config._attn_implementation = "eager"  # Every model has it, and the graph's passes recognise it.
        is_speech = config.model_type == "whisper"
        model_class = _model_class(config, is_speech)
        refuse_other_senses(config, request, GENERATION)
        _check_flags(request, is_speech)
        extractor = _load_extractor(files, config) if is_speech else None
        lengths = _lengths(request, config, extractor)
        model, _ = stream_model(files, config, model_class, GENERATION)
        facts = _facts(files, model, extractor, lengths, choose_cache(request))
        try:
            graphs, facts = build_functions(model, facts, extractor)
            reference = TransformersReference(model, extractor, graphs)
            _check(facts, graphs, reference)
        except Error as error:
            raise UnsupportedError(
                f"{model_class.__name__} cannot be converted with a cache: {error}\nTo do without one, {_BY_HAND}"
            ) from error

    settings = generation_settings(files)
    notes = generation_notes(settings, speech_settings_not_applied(settings, facts.context) if is_speech else ())
    presets = Presets(notes=[_note(facts), *notes], sample_rate=facts.speech.rate if facts.speech else None)
    return Source(graphs, lambda: reference, encoder_decoder=facts, hints=Hints(private_state=True), presets=presets)


def _model_class(config: Any, is_speech: bool) -> Any:
    if is_speech:
        return transformers.WhisperForConditionalGeneration
    classes = transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    if type(config) not in classes:
        raise UnsupportedError(
            f"the encoder-decoders that convert are Whisper and those from text to text, and '{config.model_type}' "
            f"is neither: {_BY_HAND}"
        )
    return classes[type(config)]


def _check_flags(request: Request, is_speech: bool) -> None:
    bindings = request.bindings
    other_dims = [name for name in bindings.dims if is_speech or name != "sequence"]
    flags = {"--shape": bindings.shapes, "--fix": bindings.fix, "--state": request.state}
    if given := [flag for flag, value in flags.items() if value] + [f"--dim {name}" for name in other_dims]:
        sizes = "--context" if is_speech else "--context and --dim sequence=N"
        raise InvalidError(f"{given[0]} does not apply to this checkpoint, whose inputs and state follow from {sizes}")


def _load_extractor(files: Files, config: Any) -> Any:
    """Tuned checkpoints often leave its file out, and Whisper's own settings then hold."""
    files.fetch(_EXTRACTOR_FILES)
    refuse_own_code(files, _EXTRACTOR_FILES[0])
    if any((files.folder / name).is_file() for name in _EXTRACTOR_FILES):
        extractor = load_processor("WhisperFeatureExtractor", files.folder, "feature extractor")
    else:
        extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins)
    given, taken = (
        (extractor.feature_size, extractor.nb_max_frames),
        (config.num_mel_bins, 2 * config.max_source_positions),
    )
    if given != taken:
        raise InvalidError(
            "its feature extractor gives {} bands of {} frames, but the model takes {} of {}".format(*given, *taken)
        )
    extractor.dither = 0  # Random noise, which no package could repeat.
    return extractor


def _lengths(request: Request, config: Any, extractor: Any) -> tuple[int, int]:
    """Of the source, and of the context."""
    if extractor:
        most = config.max_target_positions
        return int(extractor.n_samples), _length(
            "--context", request.context, _DEFAULT_TOKENS, most, _SHORTEST_TRANSCRIPT
        )
    context = _length("--context", request.context, _DEFAULT_TOKENS, _positions(config, "decoder"))
    asked = request.bindings.dims.get("sequence")
    asked = int(asked) if isinstance(asked, str) and asked.isdecimal() else asked
    return _length("--dim sequence", asked, context, _positions(config, "encoder")), context


def _facts(files: Files, model: Any, extractor: Any, lengths: tuple[int, int], cache: str) -> EncoderDecoder:
    settings, config, (length, context) = generation_settings(files), model.config, lengths
    with blaming("transformers cannot tell its vocabularies"):
        read, written = len(model.get_input_embeddings().weight), len(model.get_output_embeddings().weight)
    start_token, end_tokens, pad_token = special_tokens(settings, config)
    facts = EncoderDecoder(
        architecture=config.model_type,
        vocab_size=written,
        source_vocab_size=read,
        source_length=length,
        context=context,
        chunk=min(_CHUNK, context),
        start_token=start_token,
        end_tokens=end_tokens,
        pad_token=pad_token,
        rules=read_rules(settings, end_tokens, written),
        speech=read_speech(files, settings, config, extractor) if extractor else None,
        cache=cache,
    )
    if stray := facts.stray_tokens():
        raise InvalidError(f"{settings.where} names the token {stray[0]!r}, but ids are 0 to {facts.vocab_size - 1}")
    return facts


def _positions(config: Any, part: str) -> int | None:
    config = getattr(config, part, config)
    return getattr(config, f"max_{part}_position_embeddings", None) or getattr(config, "max_position_embeddings", None)


def _length(flag: str, asked: Any, default: int, most: int | None, least: int = 1) -> int:
    if asked is None:
        return min(default, most or default)
    if isinstance(asked, bool) or not isinstance(asked, Integral) or int(asked) < least:
        raise InvalidError(f"{flag} must be one whole number of tokens, from {least}, not {asked!r}")
    if most and int(asked) > most:
        raise InvalidError(f"{flag} is {asked}, but the model was made for at most {most} positions")
    return int(asked)


def _check(facts: EncoderDecoder, graphs: Mapping[str, Graph], reference: TransformersReference) -> None:
    """A model can be traced and still be wrong, say if it takes its newest keys to be in the last slots."""
    rng, length = np.random.default_rng(0), facts.source_length - facts.source_length // 2

    def ids(size: int, count: int) -> Array:
        return rng.integers(size // 16, size // 2 + 1, count)

    source = rng.uniform(-0.1, 0.1, length) if facts.speech else ids(facts.source_vocab_size, length)
    answer = ids(facts.vocab_size, facts.probe_length - 1)
    steps = list(facts.steps("", source, np.array([facts.start_token, *answer]), graphs))
    with np.errstate(all="ignore"):
        for step, ours, theirs in zip(steps, GraphReference(graphs).run(steps), reference.outputs(steps), strict=True):
            if step.function != ENCODE:
                got, want = ours["logits"], theirs["logits"]
                error = np.linalg.norm(got - want) / (np.linalg.norm(want - want.mean()) + 1e-30)
                if not error <= _LARGEST_ERROR:
                    raise UnsupportedError(
                        f"with a cache of fixed size, its logits are off by {error:.0%} in {step.function}"
                    )


def _note(facts: EncoderDecoder) -> str:
    if speech := facts.speech:
        seconds = facts.source_length / speech.rate
        source = f"{seconds:g} seconds of one channel, in -1..1 and padded with zeros"
    else:
        source = f"up to {facts.source_length} tokens (--dim sequence=N), padded with token {facts.pad_token}"
    answer = f"up to {facts.context} tokens (--context), starting with token {facts.start_token}"
    return f"Call encode on {source}. Then decode {answer}."
