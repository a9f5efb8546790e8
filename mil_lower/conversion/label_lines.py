"""Labels as lines of text or rows of a table, which may carry their classes' numbers."""

from __future__ import annotations

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mil_lower.graph.errors import InvalidError

_NUMBER = r"(?P<number>[0-9]{1,9})"
_MARK = r"\s*[:,;=|\t]\s*|\s+[-–]\s+"
_NUMBERED = (
    re.compile(rf"""["']?{_NUMBER}["']?(?:(?P<mark>{_MARK}|[.)]\s+|[.)](?=\D))|\s+)(?P<name>.+)"""),  # 2 cat
    re.compile(rf"(?P<name>.*?\S)(?:(?P<mark>{_MARK})|\s+){_NUMBER},?"),  # cat 2
)
_MAP_MARK = re.compile(r"[:,;=|\t]")  # The other marks are common in the names of folders.
_NAME_FIELDS = ("displayname", "name", "classname", "labelname", "label", "labels", "class", "classes", "category")
_VERBATIM = "If the numbers are part of the names, give the labels as a JSON list"
_log = logging.getLogger("mil_lower")


def in_class_order(numbered: Sequence[tuple[int, Any]]) -> list[Any]:
    """The numbers may start at 0 or 1. Should class 0 be missing, the model will have one score too many."""
    if fault := _numbering_fault([number for number, _ in numbered]):
        raise InvalidError(f"the classes must be numbered 0, 1, 2, ..., but {fault}")
    return [name for _, name in sorted(numbered, key=lambda pair: pair[0])]


def name_field(fields: Sequence[str]) -> int | None:
    """Which of a record's fields holds the label."""
    plain = [re.sub("[^a-z]", "", field.lower()) for field in fields]
    return next((plain.index(name) for name in _NAME_FIELDS if name in plain), None)


def labels_in_lines(text: str) -> list[str]:
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if len(lines) == 1:  # No model has a use for one label with commas in it.
        return [cell.strip() for cell in next(csv.reader(lines, skipinitialspace=True)) if cell.strip()]
    for pattern in _NUMBERED:
        found = [match for line in lines if (match := pattern.fullmatch(line))]
        if len(found) < max(2, len(lines) / 2):
            continue
        marked = all(match["mark"] for match in found)
        # Lines such as "3 stars" or "class 0" have little but their numbers to tell them apart.
        if not marked and len({match["name"].rstrip("s") for match in found}) <= 2 * len(found) / 3:
            return lines
        if not (fault := _numbering_fault([int(match["number"]) for match in found])):
            others = [line for line in lines if not pattern.fullmatch(line)]
            numbered = [(int(match["number"]), _unquoted(match["name"])) for match in found]
            return _by_number(numbered, others, is_map=all(_MAP_MARK.search(match["mark"] or "") for match in found))
        if marked or (pattern is _NUMBERED[0] and len(found) == len(lines)):  # "Boeing 747" is only a name.
            raise InvalidError(
                f"lines such as {found[0].string!r} seem to number the classes, but {fault}. {_VERBATIM}"
            )
    return lines


def labels_in_table(text: str) -> list[str]:
    """A spreadsheet's export: perhaps a title and a header, then rows with a name and perhaps the class's number."""
    delimiter = max(",;\t|", key=lambda mark: sum(mark in line for line in text.split("\n")))
    rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=delimiter)]
    rows = [row for row in rows if any(row)]
    width = max(map(len, rows), default=0)
    columns = [column for column in range(width) if sum(bool(_cell(row, column)) for row in rows) >= len(rows) / 2]
    if len(rows) == 1:
        return list(filter(None, rows[0]))
    if len(columns) == 1:
        cells = [_cell(row, columns[0]) for row in rows]
        return labels_in_lines("\n".join(cells[name_field(cells[:1]) is not None :]))
    numeric = [c for c in columns if sum(_cell(row, c).isdecimal() for row in rows) >= len(rows) / 2]
    first = next((at for at, row in enumerate(rows) if numeric and _cell(row, numeric[0]).isdecimal()), 1)
    named = [column for column in columns if column not in numeric]
    chosen = name_field([_cell(rows[first - 1], column) for column in named]) if first else None
    if chosen is None and not numeric:
        return labels_in_lines(text)  # Such as "tench, Tinca tinca".
    if chosen is None and len(named) != 1:
        raise InvalidError("it is not clear which column holds the labels: give it the header `name`")
    names = named[chosen or 0]
    if not numeric:
        return [_cell(row, names) for row in rows[first:]]
    body = [row for row in rows if _cell(row, numeric[0]).isdecimal()]
    tables = [[(int(_cell(row, c)), _cell(row, names)) for row in body if _cell(row, c).isdecimal()] for c in numeric]
    whole = [table for table in tables if not _numbering_fault([number for number, _ in table])]
    if len({tuple(in_class_order(table)) for table in whole}) > 1:
        raise InvalidError("two columns number the classes, in different orders: delete one of them")
    skipped = [delimiter.join(row) for row in rows[first:] if row not in body]
    return _by_number((whole or tables)[0], skipped, is_map=True)


def _by_number(numbered: list[tuple[int, str]], skipped: list[str], is_map: bool) -> list[str]:
    """Training code counts a dataset's folders as it lists them, whatever numbers their names hold.

    So only a map from numbers to names may be out of order, and not in the order that sorting as text gives.
    """
    labels, numbers = in_class_order(numbered), [number for number, _ in numbered]
    # "10" sorts after "1." but before "1:".
    as_text = numbers in (sorted(numbers, key=str), sorted(numbers, key="{}:".format))
    if numbers != sorted(numbers) and (as_text or not is_map):
        index = next(at for at, number in enumerate(sorted(numbers)) if number != numbers[at])
        raise InvalidError(
            f"class {index} is {numbered[index][1]!r} by the order of the lines, but {labels[index]!r} by their "
            "numbers. If the lines are in the model's order, as ImageFolder's classes are, remove the numbers or give "
            "the labels as a JSON list. If the numbers give the order, sort the lines by number"
        )
    without = f", and lines without one, such as {skipped[0]!r}, are left out" if skipped else ""
    _log.warning("the labels are ordered by their numbers, so class 0 is %r%s", labels[0], without)
    return labels


def _numbering_fault(numbers: list[int]) -> str | None:
    counts, first = Counter(numbers), int(0 not in numbers)
    if repeated := [number for number, count in counts.items() if count > 1]:
        return f"{repeated[0]} comes twice"
    missing = [number for number in range(first, first + len(numbers)) if number not in counts]
    return f"{missing[0]} is missing" if missing else None


def _unquoted(name: str) -> str:
    quoted = re.fullmatch(r"""(["'])(.*)\1,?""", name)
    return quoted[2] if quoted else name


def _cell(row: list[str], column: int) -> str:
    return row[column] if column < len(row) else ""
