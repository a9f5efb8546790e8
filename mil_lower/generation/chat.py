"""A conversation, as the prompts that its chat template makes of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mil_lower.generation.text import Tokenizer
from mil_lower.graph.errors import InvalidError
from mil_lower.workflow.sight import Sight
from mil_lower.workflow.template import ChatTemplate, Message, in_parts

_MARK = "mil-lower's reply"


class Conversation:
    def __init__(self, tokenizer: Tokenizer, system: str | None = None, sight: Sight | None = None) -> None:
        if tokenizer.chat_template is None:
            raise InvalidError(
                "the model's tokenizer has no chat template, as is usual for a base model: leave out --chat, "
                "convert the model's instruction-tuned form, or pass --tokenizer with a folder or id that has one"
            )
        self._tokenizer, self._template = tokenizer, ChatTemplate(tokenizer.chat_template, tokenizer.config)
        self._has_parts = sight is not None
        self.gets_special_tokens = bool(sight and sight.chat_gets_special_tokens)  # Most templates write them.
        self._system = [] if system is None else [_message("system", system)]
        self._turns: list[Message] = []
        self.end_tokens = self._end_tokens()

    def prompt(self, question: str) -> list[int]:
        """The whole conversation, up to where the answer to `question` starts."""
        return self._prompt([*self._turns, _message("user", question)])

    def make_room(self, question: str, most_tokens: int) -> int:
        """Forget the oldest turns until the prompt has at most this many tokens, or none is left. Returns how many."""
        count = len(self._turns)
        while self._turns and len(self.prompt(question)) > most_tokens:
            del self._turns[:2]
        return (count - len(self._turns)) // 2

    def first_prompt(self, question: str) -> list[int]:
        """The shortest that the prompt can be made."""
        return self._prompt([_message("user", question)])

    def add(self, question: str, answer: str) -> None:
        self._turns += [_message("user", question), _message("assistant", answer)]

    def text_of(self, messages: Sequence[Message], continues: bool = False, **variables: Any) -> str:
        """Up to where the next message starts, or if the last one `continues`, to the end of what it says so far."""
        if odd := [one for one in messages if "role" not in one or not ("content" in one or "tool_calls" in one)]:
            raise InvalidError(f"a message has a role and a content, but one is {odd[0]!r}")
        if not continues:
            return self._render(messages, **variables)
        marked = [*messages[:-1], continued(messages[-1], _MARK)]
        text, found, _ = self._render(marked, for_reply=False, **variables).rpartition(_MARK)
        if not found:
            raise InvalidError("the model's chat template leaves out the last message, so it cannot be continued")
        return text

    def _render(self, messages: Sequence[Message], **variables: Any) -> str:
        return self._template.render(list(map(in_parts, messages)) if self._has_parts else messages, **variables)

    def _prompt(self, turns: list[Message]) -> list[int]:
        return self._tokenizer.encode(self.text_of([*self._system, *turns]), self.gets_special_tokens)

    def _end_tokens(self) -> list[int]:
        """The special token with which the template closes an answer. Some checkpoints' settings do not list it."""
        turn = [*self._system, _message("user", "Hello"), _message("assistant", _MARK)]
        closing = self._render(turn, for_reply=False).partition(_MARK)[2]
        for token in self._tokenizer.encode(closing, add_special_tokens=False):
            if self._tokenizer.is_special(token):
                return [token]
            if self._tokenizer.decode([token]).strip():
                break
        return []


def continued(message: Message, text: str) -> Message:
    match message.get("content"):
        case str() as said:
            return {**message, "content": said + text}
        case [*others, {"text": str() as said} as last]:
            return {**message, "content": [*others, {**last, "text": said + text}]}
    raise InvalidError("only a message that ends with a text can be continued")


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}
