"""`mil-lower generate` for an encoder-decoder: the answer to a prompt, or the transcript of a recording."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import click

from mil_lower.converters.encoder_decoder import EncoderDecoder
from mil_lower.generation.answering import collect
from mil_lower.generation.encoding import Encoded
from mil_lower.generation.sampling import Choose, Sampler, Sampling, likeliest
from mil_lower.generation.text import TextStream, Tokenizer, stop_strings
from mil_lower.generation.transcribing import Transcription, choose_language
from mil_lower.graph.errors import InvalidError, about
from mil_lower.runtime.model import Model
from mil_lower.samples.media import read_recording


class Source(NamedTuple):
    """The flags that say what the encoder reads."""

    prompt: str | None
    ids: list[int] | None
    audio: str | None
    language: str | None
    chat: bool

    def check(self, facts: EncoderDecoder) -> None:
        prompts = (self.prompt is not None) + (self.ids is not None)
        if self.chat:
            wanted = "--audio FILE" if facts.speech else "--prompt TEXT"
            raise InvalidError(f"this package is an encoder-decoder, which cannot chat: give it just {wanted}")
        if facts.speech and (self.audio is None or prompts):
            raise InvalidError("this package transcribes speech, and takes no prompt: give it --audio FILE")
        if not facts.speech and self.audio is not None:
            raise InvalidError("--audio is for Whisper, and this package reads text: give it --prompt TEXT")
        if not facts.speech and prompts != 1:
            raise InvalidError("give the prompt either as --prompt TEXT or as --ids 1,2,3")


@dataclass
class Generation:
    model: Model
    facts: EncoderDecoder
    tokenizer: Tokenizer | None
    as_text: bool  # Otherwise ids are shown.
    sampling: Sampling | None
    max_tokens: int | None
    as_json: bool

    def run(self, source: Source) -> dict[str, Any]:
        """Shows the text as it comes, and returns the data for --json."""
        if source.audio is not None:
            return self._transcript(source.audio, source.language)
        ids = self.tokenizer.encode(source.prompt) if self.tokenizer and source.prompt is not None else source.ids
        return self._answer(ids or [], source.language)

    def _answer(self, prompt: list[int], language: str | None) -> dict[str, Any]:
        facts = self.facts
        if language is not None:
            facts = replace(facts, rules=replace(facts.rules, forced_bos_token_id=self._token_for(language)))
        start = facts.prompt()
        most = facts.rules.most_new_tokens(len(start)) if self.max_tokens is None else self.max_tokens
        tokens = Encoded(self.model, facts, prompt).tokens(start, self._chooser(), most)
        stream = TextStream(self.tokenizer, []) if self.tokenizer and self.as_text else None
        stops = stop_strings(facts.rules.stop_strings, self.tokenizer, start)
        answer = collect(tokens, prompt, stream, facts.end_tokens, stops, most, self._show)
        if answer.stopped == "context":
            click.echo(f"\nStopped: the context of {facts.context} tokens is full.", err=True)
        return asdict(answer)

    def _transcript(self, file: str, language: str | None) -> dict[str, Any]:
        assert self.facts.speech is not None and self.tokenizer is not None
        work = Transcription(self.model, self.facts, choose_language(self.facts.speech, language), self._chooser())
        with about(file):
            audio = read_recording(Path(file), self.facts.speech.rate)
        stream, ids, segments = TextStream(self.tokenizer, []), list[int](), []
        for segment in work.segments(audio, self.max_tokens):
            piece = "".join(map(stream.add, segment.ids))
            self._show(piece if ids else piece.lstrip())
            ids += segment.ids
            segments.append({"start": segment.start, "end": segment.end, "text": piece.strip()})
        self._show(stream.finish())
        if work.stopped == "context":
            click.echo(f"\nWords are missing: a window filled the context of {self.facts.context} tokens.", err=True)
        text = self.tokenizer.decode(ids).strip()
        return {
            "ids": ids,
            "text": text,
            "language": work.language or "en",
            "segments": segments,
            "stopped": work.stopped,
        }

    def _show(self, piece: str) -> None:
        if not self.as_json:
            click.echo(piece, nl=False)

    def _chooser(self) -> Choose:
        return Sampler(self.sampling) if self.sampling else likeliest

    def _token_for(self, language: str) -> int:
        """A model for many languages is told which to write by the first token of its answer."""
        if self.tokenizer is None:
            raise InvalidError("--language needs a tokenizer: give the prompt as --prompt TEXT, or pass --tokenizer")
        for spelling in (language, f"__{language}__"):
            if (token := self.tokenizer.special_token(spelling)) is not None:
                self.facts.check_tokens([token])
                return token
        raise InvalidError(
            f"the tokenizer has no token for the language '{language}'. Among text models, --language is for those "
            "that have such tokens, as NLLB has fra_Latn, mBART fr_XX and M2M100 fr"
        )
