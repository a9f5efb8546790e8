"""CTC's decoding: from the best class of each frame to letters, words and a text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from mil_lower.workflow.audio import Letters

# What a tokenizer's `clean_up_tokenization_spaces` takes the spaces from, in its order.
_TIDIED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class Piece(NamedTuple):
    text: str
    start: int  # In frames.
    end: int


def letters_of(classes: Iterable[int], meaning: Letters) -> list[Piece]:
    found, end = [], 0
    for letter, run in groupby(meaning.letters[best] for best in classes):
        start, end = end, end + len(list(run))
        if letter:
            found.append(Piece(letter, start, end))
    return found


def words_of(letters: Sequence[Piece], meaning: Letters) -> list[Piece]:
    runs = [list(run) for is_space, run in groupby(letters, lambda one: one.text == meaning.space) if not is_space]
    return [Piece(meaning.separator.join(one.text for one in run), run[0].start, run[-1].end) for run in runs]


def text_of_letters(letters: Sequence[Piece], meaning: Letters) -> str:
    text = meaning.separator.join(letter.text for letter in letters).strip()
    text = text.lower() if meaning.lower else text
    return tidied(text) if meaning.tidies else text


def tidied(text: str) -> str:
    """Without the spaces before punctuation and English contractions."""
    for spaced in _TIDIED:
        text = text.replace(spaced, spaced.strip())
    return text
