"""Running a list of passes, with two aids for developers that environment variables turn on.

`MIL_LOWER_DUMP=DIR` writes the graph to a numbered text file after each pass. `MIL_LOWER_VERIFY_PASSES=1` runs the
verifier after each pass, as the tests do.
"""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeAlias

from mil_lower.graph.errors import InvalidError
from mil_lower.graph.function import Graph
from mil_lower.graph.verifier import verify

Pass: TypeAlias = Callable[[Graph], Graph]
_dump_numbers = itertools.count(1)


def run_passes(graph: Graph, passes: Iterable[Pass]) -> Graph:
    for step in passes:
        graph = after_pass(getattr(step, "func", step).__name__, step(graph))  # `func` is the function of a partial.
    return graph


def after_pass(name: str, graph: Graph) -> Graph:
    """Returns `graph`. A pass that cannot stand in a list, because it takes or gives more than a graph, calls this."""
    if folder := os.environ.get("MIL_LOWER_DUMP"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        title = re.sub(r"\W+", "_", graph.name)[:40]
        (Path(folder) / f"{next(_dump_numbers):03}-{title}-{name}.txt").write_text(f"{graph}\n", encoding="utf-8")
    if os.environ.get("MIL_LOWER_VERIFY_PASSES"):
        try:
            verify(graph, needs_outputs=not graph.updates)
        except InvalidError as error:
            raise AssertionError(f"the pass {name} left a broken graph: {error}") from error
    return graph
