"""Text from a model that generates: a continuation, an answer, a turn of a conversation, or a transcript."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from mil_lower.generation.chat import Conversation
from mil_lower.generation.text import StopStrings, TextStream, Tokenizer
from mil_lower.graph.errors import InvalidError
from mil_lower.workflow.interpreter import Choose, Interpreter
from mil_lower.workflow.rows import check_tokens
from mil_lower.workflow.rules import TokenRules
from mil_lower.workflow.windows import opening

MAX_TOKENS = 64  # For a continuation, which may never end by itself.


@dataclass
class Answer:
    prompt_ids: list[int]
    ids: list[int] = field(default_factory=list)  # The new tokens, with the end token.
    text: str | None = None  # None without a tokenizer.
    stopped: str = "context"  # Or "end_token", "stop_string" or "max_tokens".


@dataclass
class Transcript:
    ids: list[int] = field(default_factory=list)  # Of the words alone.
    text: str = ""
    language: str = "en"
    segments: list[dict[str, float | str]] = field(default_factory=list)
    stopped: str = "end_token"


@dataclass
class Writer:
    """Each method yields the text piece by piece, as it is computed. Once it has ended, `last` holds the result."""

    interpreter: Interpreter
    tokenizer: Tokenizer | None
    choose: Choose
    rules: TokenRules
    max_tokens: int | None = None  # The user's.
    as_text: bool = True  # Otherwise the pieces are ids.
    end_tokens: Sequence[int] | None = None  # In place of the model's own.
    remark: Callable[[str], None] = lambda line: None  # Takes a line that is not the model's.
    last: Answer | Transcript = field(default_factory=Transcript)

    def reply(self, ids: list[int], language: str | None = None, fallback: int = MAX_TOKENS) -> Iterator[str]:
        """The text that follows a prompt, or that answers it if an encoder reads it.

        `fallback` is the most tokens that follow, if neither the user nor the checkpoint says.
        """
        workflow = self.interpreter.workflow
        if not workflow.calls:
            yield from self._write(Answer(ids), ids, ids, self.rules, fallback)
            return
        rules = self.rules if language is None else replace(self.rules, forced_bos_token_id=self._token_for(language))
        self.interpreter.run(dict.fromkeys(workflow.inputs, ids))
        yield from self._write(Answer(ids), opening(workflow, None), [], rules)

    def continuation(self, ids: list[int]) -> Iterator[str]:
        """The text that follows these first tokens of an answer, once the encoder has run."""
        return self._write(Answer(ids), ids, ids, self.rules)

    def turn(self, conversation: Conversation, question: str) -> Iterator[str]:
        """A conversation that nears the end of the context forgets its oldest turns."""
        stage = self.interpreter.stage
        stage.check_prompt(conversation.first_prompt(question))
        room = min(stage.context // 4, stage.context if self.max_tokens is None else self.max_tokens)
        if forgotten := conversation.make_room(question, stage.context - room):
            turns = "turn" if forgotten == 1 else f"{forgotten} turns"
            self.remark(f"Forgot the oldest {turns}, to stay within the context of {stage.context} tokens.")
        yield from self.message(conversation.prompt(question), conversation.end_tokens)
        conversation.add(question, self.last.text or "")

    def message(
        self, prompt: list[int], closing: Sequence[int], fallback: int | None = None, continues: bool = False
    ) -> Iterator[str]:
        """A new one is a text of its own, which does not start with the space that its first token may carry."""
        return self._write(Answer(prompt), prompt, prompt if continues else [], self.rules, fallback, closing)

    def _write(
        self,
        answer: Answer,
        prompt: list[int],
        shown_after: list[int],
        rules: TokenRules,
        fallback: int | None = None,
        closing: Sequence[int] = (),
    ) -> Iterator[str]:
        stage, tokenizer, pieces = self.interpreter.stage, self.tokenizer, []
        stage.check_prompt(prompt)
        ends, self.last = [*(stage.end_tokens if self.end_tokens is None else self.end_tokens), *closing], answer
        most = (rules.most_new_tokens(len(prompt)) or fallback) if self.max_tokens is None else self.max_tokens
        stream = TextStream(tokenizer, shown_after) if tokenizer and self.as_text else None
        stops = StopStrings(rules.stop_strings, tokenizer, prompt) if rules.stop_strings and tokenizer else None
        for token in self.interpreter.tokens(prompt, self.choose, most, ends, rules):
            pieces.append(stream.add(token) if stream else f",{token}" if answer.ids else str(token))
            answer.ids.append(token)
            yield pieces[-1]
            if token in ends or (stops and stops(token)):
                answer.stopped = "end_token" if token in ends else "stop_string"
                break
        if stream:
            yield (rest := stream.finish())
            answer.text = "".join(pieces) + rest
        if answer.stopped == "context" and len(answer.ids) == most:
            answer.stopped = "max_tokens"
        elif answer.stopped == "context":
            self.remark(f"\nStopped: the context of {stage.context} tokens is full.")

    def _token_for(self, language: str) -> int:
        """A model for many languages is told which to write by the first token of its answer."""
        if self.tokenizer is None:
            raise InvalidError("--language needs a tokenizer: give the prompt as --prompt TEXT, or pass --tokenizer")
        for spelling in (language, f"__{language}__"):
            if (token := self.tokenizer.special_token(spelling)) is not None:
                check_tokens([token], self.interpreter.stage.vocab_size)
                return token
        raise InvalidError(
            f"the tokenizer has no token for the language '{language}'. Among text models, --language is for those "
            "that have such tokens, as NLLB has fra_Latn, mBART fr_XX and M2M100 fr"
        )
