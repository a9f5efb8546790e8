"""Several models as the functions of one package."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import replace
from typing import Any

from mil_lower.converters.source import Source
from mil_lower.workflow.data import SOLE_FUNCTION
from mil_lower.workflow.stages import Call, Generate


def qualified(key: Any, names: Collection[str]) -> tuple[str | None, Any]:
    """ "encode:x" as the model that it is for and "x". A key that names none of the models is for all."""
    name, colon, rest = key.partition(":") if isinstance(key, str) else ("", "", "")
    return (name, rest) if colon and name in names else (None, key)


def share_of(given: Any, name: str, names: Collection[str]) -> Any:
    """One model's part of an argument: a mapping by the models' names, or files that may start with `NAME:`."""
    if isinstance(given, Mapping):
        return given.get(name) if given and set(given) <= set(names) else given
    files = [given] if isinstance(given, str | os.PathLike) else given
    if not isinstance(files, list | tuple) or not any(qualified(file, names)[0] for file in files):
        return given
    return [file for owner, file in (qualified(file, names) for file in files) if owner in (None, name)] or None


def as_member(name: str, source: Source) -> Source:
    """A model's only function is called `name`. Each of several starts with it, as in `french_decode`."""
    new = {own: name if own == SOLE_FUNCTION else f"{name}_{own}" for own in source.functions}

    def renamed(stage: Call | Generate) -> Call | Generate:
        if isinstance(stage, Call):
            return replace(stage, function=new[stage.function])
        sight = stage.sight and replace(stage.sight, encoder=new[stage.sight.encoder])
        return replace(stage, functions=[replace(one, name=new[one.name]) for one in stage.functions], sight=sight)

    graphs = {new[own]: copy(graph) for own, graph in source.functions.items()}
    for function, graph in graphs.items():
        graph.name = function
    return replace(source.adapted(graphs), workflow=source.workflow.with_stages(renamed))
