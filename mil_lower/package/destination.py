"""Writing beside a destination and renaming, so that a failure leaves it untouched."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mil_lower.graph.errors import InvalidError


def check_destination(path: Path, force: bool) -> None:
    if path.suffix != ".mlpackage":
        raise InvalidError(f"{path}: Core ML wants a package's name to end in .mlpackage")
    if path.exists() and not force:
        raise InvalidError(f"{path} exists: pass --force to replace it")
    if path.exists() and not (path / "Manifest.json").is_file():
        raise InvalidError(f"{path} is not a package, so --force will not replace it")


@contextmanager
def staged(path: Path, force: bool) -> Iterator[Path]:
    """An empty folder that takes the place of `path` if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".mil-lower-", dir=path.parent) as scratch:
        folder = Path(scratch) / path.name
        folder.mkdir()
        yield folder
        check_destination(path, force)
        if path.exists():
            path.rename(Path(scratch) / "old")
        folder.rename(path)
