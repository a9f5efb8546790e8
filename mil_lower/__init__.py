"""Lower a model to Core ML's MIL, write an .mlpackage, and check it without a Mac."""

from __future__ import annotations

import os

# The command cannot catch Ctrl-C until this file has run, so it loads no module that takes time, not even typing.
TYPE_CHECKING = False

# Python started inside a checkout finds this folder before any installed copy. There `graph/` and `converters/`
# lie beside it, not inside it.
_checkout = os.path.dirname(os.path.dirname(__file__))
if os.path.isfile(os.path.join(_checkout, "graph", "core.py")):
    __path__.append(_checkout)

if TYPE_CHECKING:
    from typing import Any

    from mil_lower.answering.opening import pipeline
    from mil_lower.conversion.convert import convert
    from mil_lower.converters.custom_ops import register_importer
    from mil_lower.converters.graph_io import load_graph, save_graph
    from mil_lower.graph.errors import Error, GoalError, InvalidError, UnsupportedError
    from mil_lower.runtime.model import load
    from mil_lower.verification.verify import verify

# Loaded on first use, so that `import mil_lower` costs neither coremltools nor onnx.
_HOMES = {
    "Error": "graph.errors",
    "GoalError": "graph.errors",
    "InvalidError": "graph.errors",
    "UnsupportedError": "graph.errors",
    "convert": "conversion.convert",
    "load": "runtime.model",
    "load_graph": "converters.graph_io",
    "pipeline": "answering.opening",
    "register_importer": "converters.custom_ops",
    "save_graph": "converters.graph_io",
    "verify": "verification.verify",
}
__all__ = [
    "Error",
    "GoalError",
    "InvalidError",
    "UnsupportedError",
    "convert",
    "load",
    "load_graph",
    "pipeline",
    "register_importer",
    "save_graph",
    "verify",
]


def __getattr__(name: str) -> Any:
    import importlib

    if name == "graph":
        return importlib.import_module("mil_lower.graph")
    if name not in _HOMES:
        raise AttributeError(f"module 'mil_lower' has no attribute '{name}'")
    return getattr(importlib.import_module(f"mil_lower.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "graph"])
