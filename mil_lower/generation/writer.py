"""Text from a decoder's package: the continuation of a prompt, or the next answer in a conversation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from mil_lower.converters.decoder import Decoder
from mil_lower.generation.answering import Answer, collect
from mil_lower.generation.chat import Conversation
from mil_lower.generation.decoding import Session, check_prompt
from mil_lower.generation.sampling import Choose
from mil_lower.generation.text import TextStream, Tokenizer, stop_strings

MAX_TOKENS = 64  # For a continuation, which may never end by itself.


@dataclass
class Writer:
    session: Session
    decoder: Decoder
    tokenizer: Tokenizer | None
    as_text: bool  # Otherwise ids are shown.
    choose: Choose
    max_tokens: int | None  # The user's.
    show: Callable[[str], None]  # Takes the text, piece by piece.
    remark: Callable[[str], None]  # Takes a line that is not the model's.

    def continuation(self, prompt: list[int]) -> Answer:
        return self._write(prompt, shown_after=prompt, fallback=MAX_TOKENS)

    def answer(self, conversation: Conversation, question: str) -> Answer:
        """A conversation that nears the end of the context forgets its oldest turns."""
        check_prompt(self.decoder, conversation.first_prompt(question))
        context = self.decoder.context
        room = min(context // 4, context if self.max_tokens is None else self.max_tokens)
        if forgotten := conversation.make_room(question, context - room):
            turns = "turn" if forgotten == 1 else f"{forgotten} turns"
            self.remark(f"Forgot the oldest {turns}, to stay within the context of {context} tokens.")
        # An answer is a text of its own, which does not start with the space that its first token may carry.
        answer = self._write(conversation.prompt(question), shown_after=[], end_tokens=conversation.end_tokens)
        conversation.add(question, answer.text or "")
        return answer

    def _write(
        self, prompt: list[int], shown_after: list[int], end_tokens: Sequence[int] = (), fallback: int | None = None
    ) -> Answer:
        """`fallback` is the most tokens if neither the user nor the checkpoint says."""
        check_prompt(self.decoder, prompt)
        rules, ends = self.decoder.rules, [*self.decoder.end_tokens, *end_tokens]
        most = (rules.most_new_tokens(len(prompt)) or fallback) if self.max_tokens is None else self.max_tokens
        stream = TextStream(self.tokenizer, shown_after) if self.tokenizer and self.as_text else None
        tokens = self.session.tokens(prompt, self.choose, end_tokens, most)
        stops = stop_strings(rules.stop_strings, self.tokenizer, prompt)
        answer = collect(tokens, prompt, stream, ends, stops, most, self.show)
        if answer.stopped == "context":
            self.remark(f"\nStopped: the context of {self.decoder.context} tokens is full.")
        return answer
