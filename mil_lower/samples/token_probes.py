"""Probes for a model that generates. Each is a recording of the interpreter as it reads a sequence of tokens."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from mil_lower.comparison.judging import Demand
from mil_lower.converters.recording import DECODED_TOKENS, Recorder, probe_length
from mil_lower.converters.reference import Step
from mil_lower.converters.source import Source
from mil_lower.graph.types import Array
from mil_lower.package.manifest import Signature
from mil_lower.samples import recordings
from mil_lower.samples.chain_probes import Probers
from mil_lower.samples.chats import chat_tokens
from mil_lower.samples.generating import Style, tokens
from mil_lower.samples.picture_prompts import picture_tensor, prompt_steps
from mil_lower.samples.probes import BUDGET, Draft, Prober
from mil_lower.samples.sizes import is_large
from mil_lower.samples.speech_probes import SpeechProber, has_speech_loop
from mil_lower.samples.stream_probes import StreamProber
from mil_lower.samples.tensor_probes import TensorProber
from mil_lower.workflow.audio import Audio
from mil_lower.workflow.picture import Picture
from mil_lower.workflow.rows import longest
from mil_lower.workflow.stages import Generate
from mil_lower.workflow.text import Text
from mil_lower.workflow.windows import opening, word_tokens

_END, _CHAT = "the end of the context", "a chat"
_PHOTO, _PRINT, _DARK = "a photo", "a line of print", "a black picture"
_LONG_TEXT, _SHORT_TEXT, _SHORT_SECONDS = 256, 16, 3
_LOUD, _QUIET = 0.9, 0.03
_BLACK = Image.new("RGB", (200, 300))


def prober_for(source: Source, signatures: Mapping[str, Signature]) -> Prober | Probers:
    if stage := source.workflow.generate:
        return TokenProber(source, stage, signatures)
    if source.workflow.stream:
        return StreamProber(source, signatures)
    if has_speech_loop(source):
        return SpeechProber(source)
    return Probers(source, signatures) if len(source.functions) > 1 else TensorProber(source, signatures)


def sequence_of(source: Source, stage: Generate, style: Style, count: int, seed: int = 0) -> Array:
    """The tokens that the model starts from, and then text."""
    workflow, rng = source.workflow, np.random.default_rng(seed)
    if not stage.start:
        return tokens(style, count, stage.vocab_size, source.tokenizer, rng)
    text = tokens(style, 2 * count, stage.vocab_size, source.tokenizer, rng)
    # No answer has padding inside it. Some models, such as NLLB, leave it out as they count positions.
    text = text[(text < word_tokens(workflow)) & ~np.isin(text, [one.pad for one in workflow.media(Text).values()])]
    language = stage.language or ("en" if "en" in stage.languages else next(iter(stage.languages), None))
    return np.resize([*opening(workflow, language), *text], count)


class TokenProber(Prober):
    def __init__(self, source: Source, stage: Generate, signatures: Mapping[str, Signature]) -> None:
        super().__init__(source)
        self._stage, self._signatures, workflow = stage, signatures, source.workflow
        self._input, self._medium = next(iter(workflow.inputs.items()))
        # The most tokens or samples that an encoder reads. 0 if there is none.
        self._length = sum(longest(source.functions[call.function].inputs[self._input].type) for call in workflow.calls)
        self._name = "speech" if workflow.media(Audio) else "text" if source.tokenizer else "frequent tokens"
        self._name = _PHOTO if isinstance(self._medium, Picture) else self._name

    def _generated(self, more: int) -> Iterator[Draft]:
        stage, name, length, medium = self._stage, self._name, self._length, self._medium
        usual = length - length // 4 if isinstance(medium, Audio) else min(length - length // 4, _LONG_TEXT)
        ids = self._ids(Style())
        # Each token that is decoded reads all weights. The probes of the other functions decode several in a row.
        is_brief = len(stage.functions) > 3 and is_large(self._source.functions[stage.functions[1].name])
        decoded = [stage.functions[1]] * (1 if is_brief else DECODED_TOKENS)
        count = len(ids) - DECODED_TOKENS + len(decoded)
        yield Draft(name, self._recorder(name, usual).sequence(ids[:count], decodes=decoded), Demand.FULL)
        if (chat := chat_tokens(self._source, "measured")) is not None:
            # The template's opening may take half of a chunk, and a compressed model is judged by a mean.
            row = chat[: min(count + (len(ids) - DECODED_TOKENS) * bool(more), stage.context)].tolist()
            yield Draft(_CHAT, self._recorder(_CHAT, 0).sequence(row, decodes=decoded), Demand.FULL, is_chat=True)
        if stage.sight:
            yield self._prompt(_PHOTO, _photo(Style()), Demand.FULL)
            yield self._prompt(_PRINT, recordings.printed(), Demand.FULL)
            yield self._prompt(_DARK, _BLACK, Demand.ROUGH)._replace(work=self._load(stage.sight.encoder, {}).work)
        if stage.context > len(ids) or length:
            each = self._load(stage.functions[0].name, {}).work
            skips = each * stage.context / stage.chunk > BUDGET and stage.context > 4 * stage.chunk
            whole = sequence_of(self._source, stage, Style(excerpt=(0, 1)), stage.context).tolist()
            yield Draft(_END, self._recorder(_END, length).closing(whole, skips, decoded), Demand.FULL, skips=skips)
        # Each of the other functions fills the memories, and the tokens that are then decoded show what it wrote.
        filled = stage.chunk - stage.chunk // 4 if stage.recurrent else stage.chunk  # Padding must not reach a sum.
        short = [function for function in stage.functions[2:] if function.logits]
        for fill in (function for function in stage.functions if not function.logits and not function.looks):
            decodes = [*(short if fill.reach else ()), stage.functions[1]]
            row = np.resize(ids[: stage.chunk], min(filled + len(decodes), stage.context)).tolist()
            yield Draft(name, self._recorder(name, usual).sequence(row, fill, decodes), Demand.FULL, repeats=True)
        if isinstance(medium, Audio):
            quiet = self._recorder(label := "a short and quiet clip", _SHORT_SECONDS * medium.rate, gain=_QUIET)
            yield self._optional(label, quiet.sequence(ids), Demand.FULL)
            yield self._optional("silence", self._recorder("silence", medium.least, gain=0).sequence(ids), Demand.ROUGH)
            return
        if isinstance(medium, Picture):
            yield Draft(_PRINT, self._looking(_PRINT, recordings.printed()).sequence(ids), Demand.FULL)
            yield self._optional(_DARK, self._looking(_DARK, _BLACK).sequence(ids), Demand.ROUGH)
            return
        if length:
            yield self._optional(
                label := f"{name}, short", self._recorder(label, _SHORT_TEXT).sequence(ids), Demand.FULL
            )
        if is_brief and chat is not None:  # That has them.
            return
        label, special = "special tokens", Style(tokens="special")
        yield self._optional(label, self._recorder(label, length, special).sequence(self._ids(special)), Demand.ROUGH)

    def _prompt(self, label: str, image: Image.Image, demand: Demand, seed: int = 0) -> Draft:
        def steps() -> Iterator[Step]:
            chat = chat_tokens(self._source, "calibrated" if seed else "measured", seed % 4)
            text = self._ids(Style(), seed) if chat is None else chat[: probe_length(self._stage)].tolist()
            yield from prompt_steps(image, text, label, self._source, self._signatures)

        return Draft(label, steps(), demand)

    def _looking(self, label: str, image: Image.Image) -> Recorder:
        given = {self._input: picture_tensor(image, self._source, self._signatures)}
        return Recorder(self._source.workflow, self._source.functions, label, given)

    def _excerpt(self, style: Style, seed: int) -> Draft:
        if self._stage.sight:
            return self._prompt(_PHOTO, _photo(style), Demand.FULL, seed)
        medium, times = self._medium, seed % 4
        length = _SHORT_SECONDS * medium.rate * (1 + times) if isinstance(medium, Audio) else _SHORT_TEXT << times
        steps = self._recorder(self._name, length, style, seed=seed).sequence(self._ids(style, seed))
        return Draft(self._name, steps, Demand.FULL)

    def _optional(self, label: str, steps: list[Step], demand: Demand) -> Draft:
        return Draft(label, steps, demand, sum(self._load(step.function, {}).work for step in steps))

    def _ids(self, style: Style, seed: int = 0) -> list[int]:
        return [int(token) for token in sequence_of(self._source, self._stage, style, probe_length(self._stage), seed)]

    def _recorder(
        self, label: str, length: int, style: Style | None = None, gain: float = _LOUD, seed: int = 0
    ) -> Recorder:
        """Any encoder has read this many tokens or samples, or as many as it takes."""
        source, medium, style, given = self._source, self._medium, style or Style(), dict[str, Any]()
        if isinstance(medium, Picture):
            return self._looking(label, _photo(style))
        if (length := min(length, self._length)) and isinstance(medium, Audio):
            given[self._input] = gain * recordings.speech(length, medium.rate, style.excerpt)
        elif length and isinstance(medium, Text) and medium.vocab_size:
            rng = np.random.default_rng(seed)
            given[self._input] = tokens(style, length, medium.vocab_size, source.tokenizer, rng)
        return Recorder(source.workflow, source.functions, label, given)


def _photo(style: Style) -> Image.Image:
    pixels = recordings.photo(*((900, 600) if style.mirrors else (768, 1024)), 3, style.excerpt)
    return Image.fromarray(pixels[:, ::-1] if style.mirrors else pixels)
