"""Cutting and windowing, against the tokenizers library."""

from itertools import product

import pytest
from tokenizers import Tokenizer as Backend
from tokenizers import models, pre_tokenizers, processors

from mil_lower import InvalidError
from mil_lower.answering.cutting import cut, windows
from mil_lower.generation.text import Tokenizer

LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.fixture
def both():
    theirs = Backend(models.WordLevel({word: n for n, word in enumerate(["<s>", "</s>", *LETTERS])}))
    theirs.pre_tokenizer = pre_tokenizers.Whitespace()
    theirs.post_processor = processors.BertProcessing(("</s>", 1), ("<s>", 0))
    return Tokenizer({"tokenizer.json": theirs.to_str().encode()}), theirs


def rows(tokens):
    return [token.id for token in tokens], [token.type for token in tokens]


@pytest.mark.parametrize("direction", ["right", "left"])
def test_the_longer_text_is_cut_first(both, direction):
    ours, theirs = both
    for first, second, most in product(range(1, 10), range(10), (7, 8, 11)):
        texts = " ".join(LETTERS[:first]), " ".join(LETTERS[12 : 12 + second]) or None
        theirs.enable_truncation(most, direction=direction)
        want = theirs.encode(*texts)
        assert rows(cut(ours.tokens(*texts), most, direction == "left")) == (want.ids, want.type_ids)


def test_only_one_text_is_cut_if_that_is_enough(both):
    ours, theirs = both
    theirs.enable_truncation(9, strategy="only_first")
    tokens = ours.tokens("a b c", "v w x y z")
    assert rows(cut(tokens, 9, only=0))[0] == theirs.encode("a b c", "v w x y z").ids
    assert ours.decode(rows(cut(tokens, 7, only=0))[0]) == "<s> a b </s> v w </s>"


def test_windows_overlap(both):
    ours, _ = both
    found = [ours.decode(rows(row)[0]) for row in windows(ours.tokens("q", "a b c d e f g"), 1, 8, 2)]
    assert found == [f"<s> q </s> {part} </s>" for part in ("a b c d", "c d e f", "e f g")]
    with pytest.raises(InvalidError, match="less than the 4 tokens"):
        list(windows(ours.tokens("q", "a b c d e"), 1, 8, 4))
    with pytest.raises(InvalidError, match="no room"):
        cut(ours.tokens("a"), 2)
