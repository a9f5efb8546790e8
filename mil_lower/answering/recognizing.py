"""The task that hears subwords frame by frame, as Parakeet and Nemotron do."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from mil_lower.answering.listening import pieces_of
from mil_lower.answering.recordings import FrameReader
from mil_lower.answering.transcribing import transcript_lines
from mil_lower.generation.text import TextStream
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.workflow.audio import Subwords
from mil_lower.workflow.stages import Transduce
from mil_lower.workflow.transducing import Heard, collapsed, transduced

_SPACES = ("▁", "Ġ", " ")  # How vocabularies mark a word's start.
_PUNCTUATION = frozenset("?'¡¿-:,%/.!")  # It is often written long after the word, and takes no time.
_CONTEXT = 8  # Tokens before one that can change its text.


class Recognizer(FrameReader[Subwords]):
    def answer(
        self, audio: Any, *, return_timestamps: Any = None, chunk_length_s: Any = None, stride_length_s: Any = None
    ) -> dict[str, Any]:
        if return_timestamps not in (None, False, True, "word"):
            raise InvalidError(f"return_timestamps is {return_timestamps!r}, but for this model it is 'word'")
        frames = self.stream_of_frames(chunk_length_s, stride_length_s)
        heard = list(self._tokens(frames.of(pieces_of(audio, self.medium.rate))))
        answer: dict[str, Any] = {"text": self._text(heard)}
        if return_timestamps:
            answer["chunks"] = list(self._words(heard, frames.samples))
        return answer

    def stream(self, audio: Any) -> Iterator[str]:
        """The text as it is heard. `audio` is a recording, or an iterable of its pieces, of any sizes."""
        text = TextStream(self.tokenizer, [], self._transducer is not None)
        for heard in self._tokens(self.stream_of_frames().of(pieces_of(audio, self.medium.rate))):
            text.forget(_CONTEXT)
            yield from filter(None, [text.add(heard.token)])
        yield from filter(None, [text.finish()])

    def lines(self, answer: Any) -> list[str]:
        return transcript_lines(answer)

    @property
    def _transducer(self) -> Transduce | None:
        return next((call for call in self.workflow.calls if isinstance(call, Transduce)), None)

    def _tokens(self, frames: Iterable[Array]) -> Iterator[Heard]:
        stage, blank = self._transducer, self.meaning.blank
        return transduced(self.interpreter, stage, blank, frames) if stage else collapsed(blank, frames)

    def _text(self, heard: Sequence[Heard]) -> str:
        """transformers keeps the special tokens of CTC, such as <unk>."""
        return self.tokenizer.decode([one.token for one in heard], skip_special_tokens=self._transducer is not None)

    def _words(self, heard: Sequence[Heard], samples: int) -> Iterator[dict[str, Any]]:
        words: list[list[Heard]] = []
        for one in heard:
            spelling = self.tokenizer.spelling(one.token)
            if not words or spelling.startswith(_SPACES):
                words.append([one])
            else:
                words[-1].append(one._replace(end=words[-1][-1].end) if spelling in _PUNCTUATION else one)
        for word in words:
            if text := self._text(word).strip():
                edges = (min(frame * self.frames.step, samples) for frame in (word[0].start, word[-1].end))
                yield {"text": text, "timestamp": tuple(edge / self.medium.rate for edge in edges)}
