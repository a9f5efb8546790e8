"""The names of a model's classes, from the files in which they are published."""

from __future__ import annotations

import ast
import csv
import json
import os
import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from mil_lower.conversion.label_lines import in_class_order, labels_in_lines, labels_in_table, name_field
from mil_lower.graph.errors import InvalidError, about
from mil_lower.package.description import require_text

_HOMES = ("id2label", "names", "labels", "classes", "categories", "label2id")  # In a file that holds more than labels.
_EXPECTED = "the labels must be a name for each class: one a line, a list, or a map from 0, 1, ..."


def read_labels(given: Iterable[str] | str | os.PathLike[str] | None) -> list[str] | None:
    """From a list, a map by class number, or a file. docs/ship.md lists the kinds of file."""
    if given is None:
        return None
    with about(given):
        labels = _as_list(_read_file(Path(given)) if isinstance(given, str | os.PathLike) else given)
        if not labels or not all(isinstance(label, str) and label and "\0" not in label for label in labels):
            raise InvalidError(_EXPECTED)
    return [require_text(label, "a label") for label in labels]


def _read_file(path: Path) -> Any:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InvalidError(f"the labels cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise InvalidError("it is not UTF-8 text: save it as UTF-8") from None
    suffix = path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return _yaml(text)
    # A label such as [PAD] closes its bracket before the next line starts with another label.
    code = re.sub(r"\A(\s*#.*\n)*\s*(\w+\s*=\s*(?=[\[{(]))?", "", text)
    if suffix in (".json", ".py") or re.match(r"""[\[{(]\s*([\[{"'#]|\d+\s*:|\n)""", code):
        return _literal(code)
    try:
        return labels_in_table(text) if suffix in (".csv", ".tsv") else labels_in_lines(text)
    except csv.Error as error:
        raise InvalidError(f"it is not a valid table: {error}") from None


def _literal(code: str) -> Any:
    """JSON, or a Python list or dict, which is parsed and never run."""
    try:
        return json.loads(code)
    except (ValueError, RecursionError) as error:
        try:
            return ast.literal_eval(code.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise InvalidError(f"it is not valid JSON ({error}), nor a Python list or dict") from None


def _yaml(text: str) -> Any:
    import yaml

    try:
        return yaml.load(text, yaml.BaseLoader)  # It makes only strings, where other loaders read `no` as False.
    except (yaml.YAMLError, RecursionError) as error:
        raise InvalidError(f"it is not valid YAML: {' '.join(str(error).split())}") from None


def _as_list(data: Any) -> list[Any]:
    if isinstance(data, Mapping):
        data = next((data[key] for key in _HOMES if isinstance(data.get(key), Mapping | list)), data)
    if isinstance(data, set | frozenset):
        raise InvalidError("the labels are a set, which has no order: give a list")
    if isinstance(data, Mapping):
        if all(map(_is_number, data)) and not all(isinstance(entry, Integral) for entry in data.values()):
            return in_class_order([(int(number), _name(entry)) for number, entry in data.items()])
        if all(map(_is_number, data.values())):
            return in_class_order([(int(number), name) for name, number in data.items()])
        raise InvalidError(_EXPECTED)
    entries = list(data) if isinstance(data, Iterable) and not isinstance(data, str) else []
    if entries and all(_is_number(_class_number(entry)) for entry in entries):
        return in_class_order([(int(_class_number(entry)), _name(entry)) for entry in entries])
    return [_name(entry) for entry in entries]


def _class_number(entry: Any) -> Any:
    if isinstance(entry, Mapping):
        return entry.get("index", entry.get("id"))
    return entry[0] if isinstance(entry, list | tuple) and len(entry) == 2 else None


def _name(entry: Any) -> Any:
    """An entry may be a record, or a pair of an id and a name, as Keras' ["n01440764", "tench"] is."""
    if isinstance(entry, Mapping):
        field = name_field(list(map(str, entry)))
        return None if field is None else list(entry.values())[field]
    return entry[1] if isinstance(entry, list | tuple) and len(entry) == 2 else entry


def _is_number(item: Any) -> bool:
    return isinstance(item, Integral | str) and bool(re.fullmatch(r"[0-9]{1,9}", str(item).strip()))
