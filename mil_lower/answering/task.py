"""What `mil_lower.pipeline` returns. A subclass reads one medium, and makes an answer of one meaning."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from mil_lower.generation.text import Tokenizer, find_tokenizer
from mil_lower.graph.errors import InvalidError, about
from mil_lower.package.signatures import signature_of
from mil_lower.runtime.model import Model, interpreter_for
from mil_lower.samples.files import read_text

In = TypeVar("In")
Out = TypeVar("Out")

_WITHOUT_EFFECT = ("batch_size", "num_workers")  # Options of transformers that change no answer.


class Task(Generic[In, Out]):
    def __init__(self, model: Model, function: str | None = None) -> None:
        self.model, self.function, self.interpreter = model, function, interpreter_for(model, function)
        self.workflow, self.signature = self.interpreter.workflow, signature_of(model.package, function)
        self.input, self.output = next(iter(self.workflow.inputs)), next(iter(self.workflow.outputs))
        self.medium = cast(In, self.workflow.inputs[self.input])
        self.meaning = cast(Out, self.workflow.outputs[self.output])
        self.first_outputs: Mapping[str, Any] = {}  # Of the first call, which `mil-lower run` can save.

    @property
    def applies(self) -> bool:
        """False if the meaning was a guess, and the output's shape does not bear it out."""
        return True

    def __repr__(self) -> str:
        return f"<mil_lower {type(self).__name__} of {str(self.model.package.path)!r}, runtime {self.model.runtime!r}>"

    def __call__(self, inputs: Any, **options: Any) -> Any:
        """The answer, or for a list of inputs a list of answers."""
        options = self.checked(options)
        if isinstance(inputs, list | tuple | Iterator):
            return [self.answer(item, **options) for item in inputs]
        return self.answer(inputs, **options)

    answer: Any  # A method from one input and keyword options. Its signature says which options there are.

    def from_command(self, texts: Sequence[str], file: str | None, **options: Any) -> Any:
        """The answer for the arguments of `mil-lower run`."""
        if texts or file is None:
            raise InvalidError(
                f"this package reads no text: give it its {type(self.medium).__name__.lower()} as --inputs FILE"
            )
        return self(file, **options)

    def lines(self, answer: Any) -> list[str]:
        """An answer as `mil-lower run` prints it."""
        raise NotImplementedError

    def brief(self, answer: Any) -> Any:
        """An answer for `mil-lower run --json`, without what has a number for each pixel."""
        return answer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return find_tokenizer(self.model.package, function=self.function, advice="convert the model again, with one")

    def run(self, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """The outputs for what `Interpreter.run` takes."""
        outputs = self.interpreter.run(given)
        self.first_outputs = self.first_outputs or outputs
        return outputs

    def checked(self, options: Mapping[str, Any], method: Any = None) -> dict[str, Any]:
        """The options that have an effect. Raises for one that `method`, by default `answer`, does not take."""
        parameters = inspect.signature(method or self.answer).parameters.values()
        known = [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]
        is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        found = {name: value for name, value in options.items() if name not in _WITHOUT_EFFECT}
        if not is_open and (unknown := [name for name in found if name not in known]):
            raise InvalidError(f"this pipeline has no option '{unknown[0]}'. It has {', '.join(known) or 'none'}")
        return found


def text_of(texts: Sequence[str], file: str | None, most: int) -> list[str]:
    """The texts of `mil-lower run`: those of --text, and then a file's."""
    with about(file):
        found = [*texts, *([read_text(Path(file).expanduser(), most=None)] if file else [])]
    if not 0 < len(found) <= most:
        raise InvalidError(f"this package reads {'one text' if most == 1 else 'one text or two'}, not {len(found)}")
    return found
