"""Where in the user's module and source an FX node comes from."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Sequence

import torch

from mil_lower.converters.torch_import.private import HigherOrderOperator, OpOverload
from mil_lower.graph.core import Origin

WRAPPED = "wrapped_module"  # The attribute under which a module is exported. Paths are shown without it.
GENERATED = "<TorchScript"  # Begins the name of code that we wrote. Each line's comment says where it is from.

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_TORCH, _OURS = (os.path.dirname(file) + os.sep for file in (torch.__file__, __file__))
_LAYERS = tuple(
    os.path.join(_TORCH, *folder.split("/"), "") for folder in ("nn/modules", "nn/utils", "distributions", "ao")
)


def op_name(target: object) -> str:
    """The op's name, such as "aten.add.Tensor", "higher_order.cond" or "python.mul"."""
    if isinstance(target, OpOverload):
        return str(target)
    namespace = "higher_order" if isinstance(target, HigherOrderOperator) else "python"
    return f"{namespace}.{getattr(target, '__name__', target)}"


def short_name(target: object) -> str:
    return ".".join(op_name(target).split(".")[:2])


def user_path(path: str) -> str:
    return path.removeprefix(WRAPPED).lstrip(".")


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_users(file: str) -> bool:
    return not file.startswith((_TORCH, _OURS, "<eval_with_key>"))


def is_model_code(file: str) -> bool:
    """Also true of PyTorch's layers and distributions, but not of the code behind its ops."""
    return is_users(file) or file.startswith(_LAYERS)


def user_frame(frames: Sequence[tuple[str, int]]) -> tuple[str, int] | None:
    """The innermost file and line that is neither PyTorch's nor this front end's."""
    return next(filter(None, (_original(*frame) for frame in reversed(frames) if is_users(frame[0]))), None)


def _original(file: str, line: int) -> tuple[str, int] | None:
    if not file.startswith(GENERATED):
        return file, line
    found = re.search(r"# (.+):(\d+)$", linecache.getline(file, line))
    return found and (found[1], int(found[2]))


def show_frame(frame: tuple[str, int] | None) -> str:
    """The file and line, without the folder, because a package may record them."""
    return f"{os.path.basename(frame[0])}:{frame[1]}" if frame else ""


def origin_of(node: torch.fx.Node, outer: Origin | None = None) -> Origin:
    """The node's origin. `outer` is that of the branch or loop that holds the node."""
    stack = node.meta.get("nn_module_stack")
    path = outer.name if outer else user_path(list(stack.values())[-1][0]) if stack else ""
    frames = [(file, int(line)) for file, line in _FRAME.findall(node.meta.get("stack_trace") or "")]
    line = show_frame(user_frame(frames)) or (outer.line if outer else "")
    return Origin(short_name(node.target), f"{path}/{node.name}" if path else node.name, line)


def brief(error: BaseException, most_lines: int = 3) -> str:
    """The start of one of PyTorch's messages, whose rest is advice on debugging PyTorch."""
    lines = [line.strip() for line in str(error).strip().split("\n\n")[0].splitlines()[:most_lines]]
    text = " ".join(lines).replace(f"{WRAPPED}.", "").rstrip(". ") or type(error).__name__
    return text if len(text) <= 400 else f"{text[:400]} ..."
