"""Refusing a module that remembers its calls in a plain attribute, which an export does not follow.

An attribute that a call changes is harmless if it is a cache, which settles and leaves the results as they were, or a
log, which no result depends on.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np
import torch

from mil_lower.converters.torch_import.conditions import Sizes, declared_ranges
from mil_lower.converters.torch_import.exporting import Flat
from mil_lower.converters.torch_import.failures import quietly, reported
from mil_lower.converters.torch_import.opaque import Opaque
from mil_lower.converters.torch_import.origins import user_path
from mil_lower.converters.torch_import.private import memory_of, pytree
from mil_lower.converters.torch_import.snapshot import ABSENT, Change, Snapshot
from mil_lower.converters.torch_import.tensors import array_of, tensor_of
from mil_lower.converters.torch_import.trials import STYLES, Trials, is_close
from mil_lower.converters.torch_import.writes import is_dense, undoing_writes
from mil_lower.graph.errors import Error, UnsupportedError
from mil_lower.graph.types import Array

Arrays = Mapping[str, Array]


def check_writes(flat: Flat, arrays: Arrays) -> set[str]:
    """Refuse a write into a plain tensor. Returns the paths of the buffers and weights that a call changes."""
    return _effects(flat, arrays)[0]


def _effects(flat: Flat, arrays: Arrays) -> tuple[set[str], list[str]]:
    """Also the paths of the attributes that the call assigns."""
    mode = flat.mode
    with _sandbox(flat) as written:
        _call(flat, arrays)
        counters, changes = mode.written_counters(), mode.held.changes()
    paths = {key: path for key, (path, _) in mode.held.arrays.items()}
    own = {memory_of(tensor) for key in mode.registered if is_dense(tensor := mode.held.arrays[key][1])}
    if plain := counters + [paths[key] for key in written if memory_of(mode.held.arrays[key][1]) not in own]:
        _refuse(plain[:1])
    assigned = {change.path for change in changes if mode.held.is_buffer_write(change)}
    attributes = [change.path for change in changes if change.path not in assigned]
    return assigned | {paths[key] for key in written if key in mode.registered}, attributes


def check_weights(flat: Flat, paths: Sequence[str], arrays: Arrays) -> None:
    """Refuse writes into these weights, unless a second call leaves them and the results as the first did."""
    with _sandbox(flat):
        first, second = (
            (_call(flat, arrays) or {}) | {path: array_of(flat.get_parameter(path)).copy() for path in paths}
            for _ in range(2)
        )
    if not all(is_close(first[name], second[name], tolerance=1e-6) for name in first):
        raise UnsupportedError(f"it changes '{user_path(paths[0])}' in each call: register that tensor as a buffer")


def check_attributes(flat: Flat, trials: Trials, sizes: Sizes) -> set[str]:
    """Refuse the module if what calls at these sizes leave in its attributes can change a later result.

    Returns what `check_writes` does.
    """
    written, changed = _effects(flat, first := trials.arrays(sizes, None))
    if not changed:
        return written
    calls = _that_run(flat, [first, *(trials.arrays(sizes, style, seed) for seed, style in enumerate(STYLES[:5]))])
    if calls and not _are_write_only(flat, calls, moving := _still_changing(flat, calls)):
        _refuse([path for path in moving if not _are_write_only(flat, calls, [path])][:1] or moving)
    for symbol, allowed in declared_ranges(trials.shapes.values()).items():  # It may remember a size.
        larger = [size for size in allowed[: 4 * sizes[symbol]] if size > sizes[symbol]][-1:]
        calls += _that_run(flat, [trials.arrays(sizes | {symbol: size}, STYLES[0]) for size in (*larger, allowed[0])])
    calls += calls[:1]
    for kept, fresh in zip(_results(flat, calls, forget=False), _results(flat, calls, forget=True), strict=True):
        if kept is not None and fresh is not None and not _are_same(kept, fresh):
            _refuse(changed)
    return written


def check_untraced(flat: Flat, changes: Sequence[Change], arrays: Arrays) -> None:
    """Refuse the module if a result depends on an attribute that only a branch which was left out assigns.

    A flag gets its new value, since one such as `has_warned` is read and changes nothing. Any other is made unreadable.
    """
    changes = [change for change in changes if not (_resizes(change) or isinstance(change.container, set))]
    if not changes or (usual := _results(flat, [arrays], forget=False)[0]) is None:
        return
    for change in changes:
        with _sandbox(flat):
            change.container[change.key] = change.new if isinstance(change.new, bool | None) else Opaque()
            found = _call(flat, arrays)
        if found is None or not _are_same(found, usual):
            _refuse([change.path])


def _refuse(paths: Sequence[str]) -> NoReturn:
    names = " or ".join(map(repr, list(dict.fromkeys(paths))[:3]))
    raise UnsupportedError(
        f"it keeps state in the attribute {names}, which an export does not follow: make that a buffer that keeps its "
        "shape, with register_buffer. If the first call only sets it up, call the module once before converting"
    )


@contextmanager
def _sandbox(flat: Flat) -> Iterator[dict[int, torch.Tensor]]:
    with flat.mode.entered(), torch.random.fork_rng(devices=[]), quietly(), undoing_writes(flat.mode.held) as written:
        yield written


def _call(flat: Flat, arrays: Arrays, seed: int = 0) -> dict[str, Array] | None:
    """The module's outputs, or None if it fails."""
    tensors = [tensor_of(arrays[name], like.dtype).to(like.device) for name, like in flat.call.tensors.items()]
    torch.default_generator.manual_seed(seed)
    try:
        with reported("the module fails"):
            return {name: array_of(tensor).copy() for name, tensor in flat.forward(*tensors).items()}
    except Error:
        return None


def _that_run(flat: Flat, calls: Sequence[Arrays]) -> list[Arrays]:
    return [call for call, found in zip(calls, _results(flat, calls, forget=True), strict=True) if found is not None]


def _results(flat: Flat, calls: Sequence[Arrays], forget: bool) -> list[dict[str, Array] | None]:
    """The outputs of calls in a row. With `forget` only buffers outlast a call, as in a package."""
    held, found = flat.mode.held, []
    with _sandbox(flat):
        for seed, call in enumerate(calls):  # Noise that is drawn once and kept is no cache.
            found.append(_call(flat, call, seed))
            if forget:
                writes = list(filter(held.is_buffer_write, held.changes()))
                held.restore()
                for write in writes:
                    write.container[write.key] = write.new
    return found


def _are_same(a: Arrays, b: Arrays) -> bool:
    return list(a) == list(b) and all(is_close(a[name], b[name], tolerance=1e-5) for name in a)


def _assignments(before: Snapshot) -> list[Change]:
    return [change for change in before.changes() if not before.is_buffer_write(change)]


def _repeated_changes(flat: Flat, calls: Sequence[Arrays]) -> list[Change]:
    """Makes the calls, and then the first again. Returns the attributes whose values that last call changed."""
    for call in calls:
        _call(flat, call)
    before = Snapshot(flat.mode.module)
    _call(flat, calls[0])
    return [change for change in _assignments(before) if not _are_equal(change.old, change.new)]


def _still_changing(flat: Flat, calls: Sequence[Arrays]) -> list[str]:
    with _sandbox(flat):
        return list(dict.fromkeys(map(_whole_path, _repeated_changes(flat, calls))))


def _whole_path(change: Change) -> str:
    """The changed attribute's path. A list that grows or shrinks counts as one, since its length is state too."""
    return change.path.removesuffix(f".{change.key}") if _resizes(change) else change.path


def _resizes(change: Change) -> bool:
    return change.old is ABSENT or change.new is ABSENT


def _are_write_only(flat: Flat, calls: Sequence[Arrays], paths: Sequence[str]) -> bool:
    """Whether the module only writes these attributes, as logs: it still runs when they are made unreadable."""
    if not paths:
        return True
    with _sandbox(flat):
        for change in _repeated_changes(flat, calls):
            if _whole_path(change) in paths and _resizes(change):
                for container, key, _ in Snapshot(flat.mode.module).places({id(change.container)}):
                    container[key] = Opaque()
            elif _whole_path(change) in paths and not isinstance(change.container, set):
                change.container[change.key] = Opaque()
        return all(_call(flat, calls[0]) is not None for _ in range(2))


def _are_equal(old: Any, new: Any) -> bool:
    (olds, old_tree), (news, new_tree) = pytree.tree_flatten(old), pytree.tree_flatten(new)
    return old_tree == new_tree and all(map(_are_equal_leaves, olds, news))


def _are_equal_leaves(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, torch.Tensor):
        return bool(torch.equal(a, b))
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    return isinstance(a, int | float | str | torch.Size | torch.dtype | torch.device) and a == b
