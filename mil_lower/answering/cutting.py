"""Making a tokenized text or pair fit a length. The tokens that the tokenizer adds around the texts always stay."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mil_lower.generation.text import Token
from mil_lower.graph.errors import InvalidError


def length_of(tokens: Sequence[Token], text: int | None) -> int:
    return sum(token.text == text for token in tokens)


def excerpt(tokens: Sequence[Token], text: int, start: int, count: int) -> list[Token]:
    """With only `count` tokens of one of the texts, from its token number `start`."""
    own = [at for at, token in enumerate(tokens) if token.text == text]
    dropped = {*own[:start], *own[start + count :]}
    return [token for at, token in enumerate(tokens) if at not in dropped]


def cut(tokens: Sequence[Token], most: int, keeps_end: bool = False, only: int | None = None) -> list[Token]:
    """A pair loses tokens from its longer text first, or from the text `only` if some of that would be left."""
    if len(tokens) <= most:
        return list(tokens)
    lengths, room = [length_of(tokens, text) for text in (0, 1)], most - length_of(tokens, None)
    if room < 1:
        raise InvalidError(f"{most} tokens leave no room for a text, as the tokenizer adds {most - room} of its own")
    if only is not None and lengths[1 - only] < room:
        spared, share = 1 - only, room
    else:
        spared, share = int(lengths[1] < lengths[0]), room // 2
    kept = min(lengths[spared], share)
    for text, count in ((spared, kept), (1 - spared, room - kept)):
        tokens = excerpt(tokens, text, lengths[text] - count if keeps_end else 0, count)
    return list(tokens)


def room_for(tokens: Sequence[Token], text: int, most: int) -> int:
    """How many tokens of one text fit beside all the others."""
    return most - len(tokens) + length_of(tokens, text)


def windows(tokens: Sequence[Token], text: int, most: int, overlap: int) -> Iterator[list[Token]]:
    """Rows that between them hold all of one text. Each repeats the last `overlap` of its tokens in the one before."""
    length, room = length_of(tokens, text), room_for(tokens, text, most)
    if length > room and overlap >= room:
        raise InvalidError(f"the stride is {overlap}, but must be less than the {room} tokens of text in a window")
    for start in range(0, length - overlap, room - overlap) if length > room else [0]:
        yield excerpt(tokens, text, start, room)
