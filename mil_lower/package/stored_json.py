"""Dataclasses as JSON data, and back. Fields that have their default are left out."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

import cattrs
import numpy as np
from cattrs.strategies import configure_tagged_union, configure_union_passthrough

from mil_lower.graph.errors import InvalidError
from mil_lower.workflow.data import Meaning, Medium
from mil_lower.workflow.stages import Inner, Stage

T = TypeVar("T")


def to_data(item: Any) -> Any:
    return plain(_converter().unstructure(item))


def from_data(data: Any, kind: type[T], what: str) -> T:
    try:
        return _converter().structure(data, kind)
    except Exception as error:  # A class's own checks may raise anything for a value that makes no sense.
        raise damaged(what, "; ".join(cattrs.transform_error(error, format_exception=lambda e, _: repr(e)))) from None


def damaged(what: str, cause: object) -> InvalidError:
    return InvalidError(f"the package's {what} is damaged: {cause}")


def plain(item: Any) -> Any:
    """A user's argument as JSON data."""
    if isinstance(item, Mapping):
        return {key: plain(value) for key, value in item.items()}
    if isinstance(item, np.ndarray | np.generic):
        return plain(item.tolist())
    if isinstance(item, list | tuple | range):
        return [plain(part) for part in item]
    return str(item) if isinstance(item, complex) else item


@cache
def _converter() -> cattrs.Converter:
    converter = cattrs.Converter(omit_if_default=True, forbid_extra_keys=True)
    for kind in (int, float, str, bool):  # cattrs would make a number of "5", and a text of anything.
        converter.register_structure_hook(kind, _exactly)
    configure_union_passthrough(int | str, converter)
    for union in (Medium, Meaning, Inner, Stage):
        configure_tagged_union(union, converter, tag_name="kind")
    return converter


def _exactly(value: Any, kind: type) -> Any:
    if type(value) is not kind and (kind, type(value)) != (float, int):
        raise TypeError(f"{value!r} is not of type {kind.__name__}")
    return value
