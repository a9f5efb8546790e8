"""A checkpoint's chat template. It is a stranger's code, so it runs in Jinja's sandbox and sees only plain data."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from mil_lower.graph.errors import InvalidError

Message = Mapping[str, Any]  # A "role" and its "content": a text, or a list of parts.


def in_parts(message: Message) -> Message:
    """As the template of a model that sees takes it. The template is told of a picture, and does not get it."""
    content = message.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(parts, list | tuple) or not all(isinstance(part, Mapping) for part in parts):
        raise InvalidError(f"a message's content is a text or a list of parts, not {content!r}")
    return {**message, "content": [part if part.get("type") == "text" else {"type": "image"} for part in parts]}


class ChatTemplate:
    """Gives a template the filters, functions and variables that transformers gives it."""

    def __init__(self, source: str, tokenizer_config: Mapping[str, Any]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlock]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_refuse,
            strftime_now=lambda form: datetime.now().strftime(form),
            dict=lambda *pairs, **items: dict(*pairs, **items),  # The class itself has methods that mutate.
            namespace=lambda *pairs, **items: _PublicNamespace(dict(*pairs, **items)),
        )
        with _blaming_the_template():
            self._template = environment.from_string(source, globals=_special_tokens(tokenizer_config))

    def render(self, messages: Sequence[Message], *, for_reply: bool = True, **others: Any) -> str:
        """With `for_reply`, the text ends where the assistant's next message starts."""
        with _blaming_the_template():
            return self._template.render(
                {"tools": None, "documents": None} | others, messages=list(messages), add_generation_prompt=for_reply
            )


def _special_tokens(config: Mapping[str, Any]) -> dict[str, Any]:
    """Such as bos_token. Each is a string, or an object whose content is one."""
    extra = config.get("extra_special_tokens")
    named = {**config, **(extra if isinstance(extra, dict) else {})}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}


class _GenerationBlock(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it only passes them on."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _PublicNamespace(Namespace):
    """Jinja itself calls an object's underscored methods, outside the sandbox, so a template may not set any."""

    def __init__(self, items: dict[str, Any]) -> None:
        super().__init__()
        for name, value in items.items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"setting the attribute {name!r} is unsafe")
        super().__setitem__(name, value)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Jinja's own filter escapes for HTML, and sorts keys."""
    layout = {key: options[key] for key in ("separators", "sort_keys") if key in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(reason)


@contextmanager
def _blaming_the_template() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A template can raise whatever Python's operators do.
        raise InvalidError(f"the model's chat template fails: {str(error) or type(error).__name__}") from None
