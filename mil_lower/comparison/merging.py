"""One result for a package of several models, from the result for each. Names are marked with their function."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from mil_lower.comparison.results import Coverage, Verification

T = TypeVar("T")


def merge_verifications(found: Mapping[str, Verification], functions: int) -> Verification:
    """One result from that of each model. If the package has only one of these `functions`, it stays as it is."""
    first = next(iter(found.values()))
    if functions == 1:
        return first
    outputs = _marked_keys({name: one.outputs for name, one in found.items()})
    return replace(
        first,
        passed=all(found.values()),
        reference=" and ".join(dict.fromkeys(one.reference for one in found.values())),
        goal=" and ".join(dict.fromkeys(one.goal for one in found.values())),
        cases=_marked({name: one.cases for name, one in found.items()}),
        outputs={name: replace(figures, name=name) for name, figures in outputs.items()},
        first_bad_node=next((one.first_bad_node for one in found.values() if one.first_bad_node), None),
        notes=_marked({name: one.notes for name, one in found.items()}),
        coverage=_coverage({name: one.coverage for name, one in found.items()}),
        unstirred=_marked({name: one.unstirred for name, one in found.items()}),
    )


def _marked(texts: Mapping[str, Iterable[str]]) -> list[str]:
    return [f"{function}: {text}" for function, own in texts.items() for text in own]


def _marked_keys(tables: Mapping[str, Mapping[str, T]]) -> dict[str, T]:
    return {f"{function}: {key}": item for function, table in tables.items() for key, item in table.items()}


def _coverage(found: Mapping[str, Coverage]) -> Coverage:
    """The models' coverages as one. The limits on the inputs' magnitude are the lowest of any model."""
    return Coverage(
        "yours" if any(one.inputs == "yours" for one in found.values()) else "generated",
        list(dict.fromkeys(kind for one in found.values() for kind in one.kinds)),
        _marked_keys({name: one.sizes for name, one in found.items()}),
        _marked_keys({name: one.allowed_sizes for name, one in found.items()}),
        min((one.largest_input for one in found.values() if one.largest_input), default=None),
        min((one.failing_input for one in found.values() if one.failing_input), default=None),
    )
