"""The tasks that generate: continuing a text, chatting and answering a text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from mil_lower.answering.options import count
from mil_lower.answering.task import Task, text_of
from mil_lower.converters.checkpoint.generation import read_rules
from mil_lower.converters.checkpoint.settings import Settings
from mil_lower.generation.chat import Conversation, continued
from mil_lower.generation.sampling import Sampler, Sampling, stored_settings
from mil_lower.generation.writer import Answer, Writer
from mil_lower.graph.errors import InvalidError
from mil_lower.package.stored_json import plain, to_data
from mil_lower.workflow.interpreter import likeliest
from mil_lower.workflow.meanings import TokenScores
from mil_lower.workflow.rules import TokenRules
from mil_lower.workflow.text import Text

_MOST_NEW_TOKENS = 256  # As in transformers' pipeline, unless the checkpoint has a limit.
_RULES, _SAMPLING = ([each.name for each in fields(kind)] for kind in (TokenRules, Sampling))
_ONLY = {"num_beams": 1, "num_return_sequences": 1}  # One sequence is followed.
_WITHOUT_EFFECT = ("pad_token_id", "use_cache")


def writer_for(task: Task[Any, TokenScores], given: Mapping[str, Any]) -> Writer:
    """For options that have the names of generation_config.json."""
    stage = task.interpreter.stage
    options = {name: plain(value) for name, value in given.items() if value is not None}
    for name, value in options.items():
        if value != _ONLY.get(name, value):
            raise InvalidError(f"{name} is {value!r}, but only one sequence is followed: leave it out")
        if name not in (*_RULES, *_SAMPLING, *_ONLY, *_WITHOUT_EFFECT, "do_sample", "eos_token_id"):
            raise InvalidError(f"this pipeline has no option '{name}'. docs/run.md lists those that it has")
    most = count("max_new_tokens", options.pop("max_new_tokens"), 0) if "max_new_tokens" in options else None
    ends = options.get("eos_token_id", stage.end_tokens)
    ends = [count("eos_token_id", token, 0) for token in (ends if isinstance(ends, list) else [ends])]
    own = to_data(stage.rules) | ({"max_new_tokens": None} if "max_length" in options else {})
    rules = read_rules(Settings(own | options, "the call"), ends, stage.vocab_size)
    sampling = {name: options[name] for name in _SAMPLING if name in options}
    if options.get("do_sample", bool(sampling)):
        seed = count("seed", sampling.pop("seed"), 0) if "seed" in sampling else None
        choose: Any = Sampler(Sampling.of(stored_settings(task.model.package, task.function), seed, **sampling))
    else:
        choose = likeliest
    return Writer(task.interpreter, task.tokenizer, choose, rules, most, end_tokens=ends)


class TextWriter(Task[Text, TokenScores]):
    """The memories last from call to call, so the next turn of a chat costs only its new tokens."""

    def __call__(self, inputs: Any, **options: Any) -> Any:
        return self.answer(inputs, **self.checked(options)) if is_chat(inputs) else super().__call__(inputs, **options)

    def answer(
        self, prompt: Any, *, return_full_text: bool = True, streamer: Any = None, **options: Any
    ) -> list[dict[str, Any]]:
        writer, pieces = self._start(prompt, **options)
        text, sent = "", 0
        for piece in pieces:
            written = writer.last
            assert isinstance(written, Answer)
            if streamer is not None and not sent:
                streamer.put(np.array([written.prompt_ids]))
            if streamer is not None and written.ids[sent:]:
                streamer.put(np.array(written.ids[sent:]))
            text, sent = text + piece, len(written.ids)
        if streamer is not None:
            streamer.end()
        if not return_full_text or self.workflow.calls:
            return [{"generated_text": text}]
        if not is_chat(prompt):
            return [{"generated_text": prompt + text}]
        if _continues(prompt, options.get("continue_final_message")):
            return [{"generated_text": [*prompt[:-1], continued(prompt[-1], text)]}]
        return [{"generated_text": [*prompt, {"role": "assistant", "content": text}]}]

    def stream(self, prompt: Any, **options: Any) -> Iterator[str]:
        """The new text, piece by piece as it is computed. To cancel, stop asking for pieces."""
        return filter(None, self._start(prompt, **options)[1])

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        return self(text_of(texts, file, most=1)[0], **options)

    def lines(self, answer: Any) -> list[str]:
        return str(answer[0]["generated_text"]).splitlines()

    def _start(self, prompt: Any, **options: Any) -> tuple[Writer, Iterator[str]]:
        return self._start_with(self.tokenizer.encode, prompt, **options)

    def _start_with(
        self,
        ids_of: Callable[[str, bool], list[int]],
        prompt: Any,
        /,
        *,
        language: str | None = None,
        stop_sequence: Any = None,
        continue_final_message: bool | None = None,
        add_special_tokens: bool | None = None,
        tools: Any = None,
        documents: Any = None,
        **options: Any,
    ) -> tuple[Writer, Iterator[str]]:
        writer = writer_for(self, {"stop_strings": stop_sequence} | options)
        sight = self.workflow.sight
        if language is not None and not self.workflow.calls:
            raise InvalidError("language is for translators such as NLLB, and this model continues its prompt")
        if isinstance(prompt, str):
            usual = sight.text_gets_special_tokens if sight else True
            ids = ids_of(prompt, usual if add_special_tokens is None else add_special_tokens)
            self._check_room(ids, options)
            return writer, writer.reply(ids, language, _MOST_NEW_TOKENS)
        if not is_chat(prompt) or self.workflow.calls:
            chat = "" if self.workflow.calls else ", or a list of messages that each have a role and a content"
            raise InvalidError(f"the prompt must be a text{chat}, not {type(prompt).__name__}")
        conversation, continues = Conversation(self.tokenizer, sight=sight), _continues(prompt, continue_final_message)
        text = conversation.text_of(prompt, continues, tools=tools, documents=documents)
        ids = ids_of(text, conversation.gets_special_tokens)
        self._check_room(ids, options)
        return writer, writer.message(ids, conversation.end_tokens, _MOST_NEW_TOKENS, continues)

    def _check_room(self, prompt: Sequence[int], options: Mapping[str, Any]) -> None:
        """The call's `max_length` counts the tokens that the answer starts from."""
        most, start = options.get("max_length"), self.interpreter.stage.start or prompt
        if most is not None and options.get("max_new_tokens") is None and most <= len(start):
            raise InvalidError(f"max_length is {most}, which the first {len(start)} tokens fill: pass max_new_tokens")


def is_chat(inputs: Any) -> bool:
    return isinstance(inputs, list | tuple) and bool(inputs) and all(isinstance(one, Mapping) for one in inputs)


def _continues(messages: Sequence[Mapping[str, Any]], asked: bool | None) -> bool:
    return messages[-1].get("role") == "assistant" if asked is None else asked
