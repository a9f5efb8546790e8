"""Built-in chats, in a model's own template. Compression can spare plain text and ruin a chat (rule N31)."""

from __future__ import annotations

from functools import cache
from typing import Literal

import numpy as np
import yaml

from mil_lower.converters.checkpoint.files import parse_json
from mil_lower.converters.checkpoint.tokenizer_files import CHAT_TEMPLATE, TOKENIZER_CONFIG
from mil_lower.converters.source import Source
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import Array
from mil_lower.samples import recordings
from mil_lower.workflow.template import ChatTemplate, Message, in_parts

Purpose = Literal["calibrated", "measured"]


@cache
def chats(purpose: Purpose) -> list[list[str]]:
    """The messages of each chat. No chat serves both purposes."""
    found: list[list[str]] = yaml.safe_load(recordings.read("chats.yaml"))[purpose]
    return found


def chat_tokens(source: Source, purpose: Purpose, first: int = 0) -> Array | None:
    """All the chats as one conversation, which opens with number `first`. None if the model does not chat."""
    files, stage, own = source.tokenizer_files, source.workflow.generate, chats(purpose)
    if CHAT_TEMPLATE not in files or source.tokenizer is None or stage is None or source.workflow.calls:
        return None
    said = [message for chat in own[first:] + own[:first] for message in chat]
    messages: list[Message] = [
        {"role": "assistant" if n % 2 else "user", "content": content} for n, content in enumerate(said)
    ]
    messages = list(map(in_parts, messages)) if stage.sight else messages
    try:
        config = parse_json(files.get(TOKENIZER_CONFIG, b"{}"), TOKENIZER_CONFIG)
        text = ChatTemplate(files[CHAT_TEMPLATE].decode(errors="replace"), config).render(messages, for_reply=False)
    except InvalidError:  # `generate --chat` gives the reason.
        return None
    adds = bool(stage.sight and stage.sight.chat_gets_special_tokens)  # Most templates write those themselves.
    found = recordings.encoded(source.tokenizer, text, adds_special_tokens=adds)
    return np.array(found.ids) if found and len(found.ids) > 1 and max(found.ids) < stage.vocab_size else None
