"""Einstein summation, as transposes, sums and matrix products."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mil_lower.graph import dims
from mil_lower.graph.core import Value
from mil_lower.graph.dims import Dim
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.ops.elementwise import unify
from mil_lower.graph.ops.indexing import take
from mil_lower.graph.ops.linalg import matmul
from mil_lower.graph.ops.shapes import arange, narrow, reshape, squeeze, transpose

_TERM = r"[A-Za-z]*(\.\.\.)?[A-Za-z]*"


class _Term(NamedTuple):
    value: Value
    labels: list[str]  # One for each axis. Those that an ellipsis stands for are "-1", "-2" and so on.

    def ordered(self, labels: Sequence[str]) -> Value:
        return transpose(self.value, [self.labels.index(label) for label in labels])


def einsum(equation: str, *operands: Value) -> Value:
    """As NumPy's."""
    terms, wanted = _parse(equation, unify(*operands))
    sizes: dict[str, Dim] = {}
    for value, labels in terms:
        for label, size in zip(labels, value.shape, strict=True):
            (sizes[label],) = dims.broadcast((sizes.get(label, 1),), (size,))
    terms = [_without_repeats(_without_broadcasts(term, sizes)) for term in terms]
    while len(terms) > 1:
        i, j = min(itertools.combinations(range(len(terms)), 2), key=lambda pair: _cost(terms, pair, sizes))
        others = [term for k, term in enumerate(terms) if k not in (i, j)]
        needed = [*wanted, *(label for term in others for label in term.labels)]
        terms = [_contract(terms[i], terms[j], needed, sizes), *others]
    return _summed(terms[0], wanted).ordered(wanted)


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[_Term], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands) or not all(re.fullmatch(_TERM, text) for text in (*texts, right)):
        raise InvalidError(f"'{equation}' is not an equation for {len(operands)} operands")

    def labels_of(text: str, spare: int) -> list[str]:
        head, dots, tail = text.partition("...")
        return [*head, *map(str, range(-spare if dots else 0, 0)), *tail]

    terms = [_Term(x, labels_of(text, x.ndim - len(text) + 3)) for x, text in zip(operands, texts, strict=True)]
    every = [label for term in terms for label in term.labels]
    if not arrow:
        right = "..." + "".join(sorted(label for label in every if label.isalpha() and every.count(label) == 1))
    wanted = labels_of(right, len({label for label in every if not label.isalpha()}))
    if any(x.ndim != len(labels) for x, labels in terms) or len(set(wanted) & set(every)) != len(wanted):
        raise InvalidError(f"'{equation}' does not suit {', '.join(str(x.type) for x in operands)}")
    return terms, wanted


def _without_broadcasts(term: _Term, sizes: Mapping[str, Dim]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if term.value.shape[axis] == 1 and sizes[label] != 1]
    return _Term(squeeze(term.value, axes), [label for axis, label in enumerate(term.labels) if axis not in axes])


def _without_repeats(term: _Term) -> _Term:
    """A label that comes twice picks the diagonal."""
    for pair in itertools.combinations(range(len(term.labels)), 2):
        if term.labels[pair[0]] == term.labels[pair[1]]:
            order = [*(axis for axis in range(len(term.labels)) if axis not in pair), *pair]
            square = transpose(term.value, order)
            size = square.shape[-1]
            flat = reshape(square, (*square.shape[:-2], size * size))
            if isinstance(size, int):
                diagonal = narrow(flat, -1, 0, size, size + 1)
            else:
                diagonal = take(flat, arange(size) * (size + 1), -1, wraps=False)
            return _without_repeats(_Term(diagonal, [term.labels[axis] for axis in order[:-1]]))
    return term


def _cost(terms: Sequence[_Term], pair: Sequence[int], sizes: Mapping[str, Dim]) -> int:
    return math.prod(dims.bounds(sizes[label])[1] for label in {label for i in pair for label in terms[i].labels})


def _summed(term: _Term, needed: Sequence[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return _Term(term.value.sum(axes).astype(term.value.dtype), [label for label in term.labels if label in needed])


def _contract(a: _Term, b: _Term, needed: Sequence[str], sizes: Mapping[str, Dim]) -> _Term:
    a, b = _summed(a, [*needed, *b.labels]), _summed(b, [*needed, *a.labels])
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))

    def matrices(term: _Term, *sides: list[str]) -> Value:
        shape = [*(sizes[label] for label in batch), *(dims.product(sizes[label] for label in side) for side in sides)]
        return reshape(term.ordered([*batch, *sides[0], *sides[1]]), shape)

    left, right = matrices(a, rows, inner), matrices(b, inner, columns)
    labels = [*batch, *rows, *columns]
    return _Term(reshape(matmul(left, right) if inner else left * right, [sizes[label] for label in labels]), labels)
