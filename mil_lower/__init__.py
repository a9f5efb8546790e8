"""Lower a model to Core ML's MIL, write an .mlpackage, and check it without a Mac."""

from pathlib import Path as _Path

# Python started inside a checkout finds this folder before any installed copy. There `graph/` and `converters/`
# lie beside it, not inside it.
if (_Path(__file__).parent.parent / "graph" / "core.py").is_file():
    __path__.append(str(_Path(__file__).parent.parent))
