"""Writing beside a destination and renaming, so that it holds the old package or the new one at every moment."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from mil_lower.graph.errors import InvalidError
from mil_lower.package.parts import INDEX, folders_for, has_parts, parts_for, read_index

_PREFIX, _SUFFIX = ".mil-lower-", ".partial"
_PACKAGE_ENTRIES = {"Manifest.json", "Data", ".DS_Store"}
_AT_FDCWD, _SWAP = -100, 2  # The second is both Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP.


def check_destination(path: Path, force: bool) -> None:
    if path.suffix != ".mlpackage":
        raise InvalidError(f"{path}: Core ML wants a package's name to end in .mlpackage")
    if "\0" in str(path):
        raise InvalidError(f"{str(path)!r} is not a usable path")
    with _writing(path):
        home = next(folder for folder in path.absolute().parents if folder.exists())
        if not home.is_dir():
            raise InvalidError(f"{path} cannot be written: {home} is not a folder")
        if not os.access(home, os.W_OK | os.X_OK):
            raise InvalidError(f"{path} cannot be written: there is no permission to write in {home}")
        if path.exists() and not _is_package(path):
            raise InvalidError(f"{path} exists and is not a package, so not even --force will replace it")
        for earlier in _conversions(path):
            if not force:
                raise InvalidError(f"{earlier} exists: pass --force to replace it")
            if stray := next(_strays(earlier), None):
                raise InvalidError(
                    f"{earlier} holds {stray.relative_to(earlier)}, which is not part of a package: "
                    "move it out, or use another -o"
                )


def destination_of(written: Path, path: Path) -> Path:
    """Where what was written for the package `path` will be. Parts never replace a folder that holds anything else."""
    if not has_parts(written):
        return path
    folders = folders_for(path)
    if not (free := parts_for(path) or [folder for folder in folders if not os.path.lexists(folder)]):
        raise InvalidError(f"the model is in parts, whose folder would be {folders[0]}, which exists: use another -o")
    return free[0]


def _conversions(path: Path) -> list[Path]:
    """What earlier conversions to this destination have left."""
    return [*([path] if path.exists() else []), *parts_for(path)]


def _strays(folder: Path) -> Iterator[Path]:
    parts: list[str] = []
    with suppress(OSError, ValueError):
        parts, _ = read_index(folder)
    for entry in sorted(folder.iterdir()):
        if entry.name in parts and entry.is_dir():
            yield from _strays(entry)
        elif entry.name not in ({INDEX, ".DS_Store"} if parts else _PACKAGE_ENTRIES):
            yield entry


def _is_package(path: Path) -> bool:
    try:
        return path.is_dir() and (
            not any(path.iterdir()) or "rootModelIdentifier" in json.loads((path / "Manifest.json").read_bytes())
        )
    except (OSError, ValueError, TypeError, RecursionError):
        return False


@contextmanager
def staged(path: Path, force: bool) -> Iterator[Path]:
    """An empty folder that takes the place of all earlier conversions to `path` if the block ends well.

    A link at the destination is followed.
    """
    with scratch_beside(path) as scratch:
        (folder := scratch / "new.mlpackage").mkdir()
        yield folder
        destination = destination_of(folder, path)
        with scratch_beside(destination) as near:  # A link may lead to another disk.
            folder = Path(shutil.move(folder, near))
            for file in folder.rglob("*"):  # Some file systems report a full disk only now.
                with _opened(file) as descriptor:
                    if file.is_file():
                        os.fsync(descriptor)
            check_destination(path, force)
            outdated = [earlier for earlier in _conversions(path) if earlier != destination]
            _put_in_place(folder, Path(os.path.realpath(destination)))
        for earlier in outdated:  # It would be opened in place of the new one.
            earlier.unlink() if earlier.is_symlink() else shutil.move(earlier, scratch / f"outdated-{earlier.name}")


@contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A temporary folder on the file system of `path`. Those that killed processes left there are removed."""
    parent = Path(os.path.realpath(path)).parent
    with _writing(path):
        made = [folder for folder in (parent, *parent.parents) if not folder.exists()]
        parent.mkdir(parents=True, exist_ok=True)
        _remove_stale(parent)
        try:
            with ExitStack() as stack:
                yield _locked_scratch(parent, stack)
        finally:
            for folder in made:
                with suppress(OSError):  # It is not empty, so the work ended well.
                    folder.rmdir()


def _locked_scratch(parent: Path, stack: ExitStack) -> Path:
    """The lock tells other processes that the folder is in use. Until it is held, one may take the folder for stale."""
    while True:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(_SUFFIX, _PREFIX, parent)))
        with suppress(OSError):  # On a file system without locks, nothing is ever taken for stale.
            fcntl.flock(stack.enter_context(_opened(scratch)), fcntl.LOCK_EX)
        if scratch.exists():
            return scratch


def _remove_stale(parent: Path) -> None:
    for scratch in parent.glob(f"{_PREFIX}*{_SUFFIX}"):
        with suppress(OSError), _opened(scratch) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for old in scratch.glob("old/*"):  # The kill came between two renames.
                if not os.path.lexists(parent / old.name):
                    old.rename(parent / old.name)
            shutil.rmtree(scratch)


def _put_in_place(folder: Path, path: Path) -> None:
    if not path.exists():
        folder.rename(path)
    elif not _exchange(folder, path):
        (old := folder.parent / "old" / path.name).parent.mkdir()
        try:
            path.rename(old)
            folder.rename(path)
        finally:
            if not path.exists():
                old.rename(path)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders in one step, which Python has no call for. False if the file system cannot."""
    libc, a, b = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(libc, "renamex_np"):
        return bool(libc.renamex_np(a, b, _SWAP) == 0)
    return hasattr(libc, "renameat2") and libc.renameat2(_AT_FDCWD, a, _AT_FDCWD, b, _SWAP) == 0


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise InvalidError(
                f"{path} cannot be written: the disk is full. Free some space, or use another -o"
            ) from None
        raise InvalidError(f"{path} cannot be written: {error}") from None
