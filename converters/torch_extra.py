"""Telling PyTorch's kinds of model from the others, and loading PyTorch only for those."""

from __future__ import annotations

import importlib
import sys
import zipfile
import zlib
from pathlib import Path

from mil_lower.graph.errors import InvalidError, UnsupportedError

_SCRIPTS = (".pt", ".pth", ".ts", ".jit", ".torchscript")


def is_torch_model(model: object) -> bool:
    """A module, an exported program, or the path of a file that holds one."""
    if isinstance(model, str | Path):
        suffix = Path(model).suffix.lower()
        return (suffix == ".pt2" and not Path(model).is_dir()) or (
            suffix in _SCRIPTS and bool(script_code(Path(model)))
        )
    torch = sys.modules.get("torch")  # Whoever holds a module has loaded it.
    return torch is not None and isinstance(
        model, torch.nn.Module | torch.export.ExportedProgram | torch.jit.ScriptFunction
    )


def script_code(path: Path) -> list[bytes]:
    """The source files in a file from torch.jit.save. Any other, such as one from torch.save, has none."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        return []
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            return [archive.read(name) for name in names if "/code/" in name and not name.endswith(".debug_pkl")]
    except (zipfile.BadZipFile, zlib.error) as error:
        raise InvalidError(f"it is damaged: {error}") from None


def require_extra(purpose: str, *packages: str) -> None:
    """Import packages of the `torch` extra, or say how to install it."""
    for package in packages:
        if package in sys.modules and sys.modules[package] is None:  # The command hides it from coremltools.
            del sys.modules[package]
        if package == "transformers":
            _admit_torchvision()
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise UnsupportedError(f"{purpose} needs {package} ({error}): pip install 'mil-lower[torch]'") from None


def _admit_torchvision() -> None:
    """timm and some image processors need it. One that is for another PyTorch stays hidden, or transformers breaks."""
    if sys.modules.get("torchvision") is None:
        sys.modules.pop("torchvision", None)
        try:
            importlib.import_module("torchvision")
        except Exception:
            sys.modules["torchvision"] = None  # type: ignore[assignment]
