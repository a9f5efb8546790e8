"""Reading a .pt2 file without running anything in it.

`torch.export.load` unpickles the sample inputs and some weights, loads compiled libraries, gives size formulas to
`eval`, imports the modules that enums name, and pastes names into Python source. So only the program's description and
its raw tensors are read here, and the description is checked before PyTorch sees it.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram
from torch.export.pt2_archive import constants

from mil_lower.converters.torch_import import private
from mil_lower.converters.torch_import.failures import quietly
from mil_lower.converters.torch_import.formulas import is_formula
from mil_lower.converters.torch_import.origins import brief
from mil_lower.graph.errors import Error, InvalidError, UnsupportedError

_MODEL = "model"  # The name under which `torch.export.save` stores a program.
_NAME = re.compile(r"[\w.\-]*")
_OP = re.compile(r"torch\.ops\.(higher_order\.[a-z]\w*|(?!__)\w+\.\w+\.(?!__)\w+)")
_FILE_OPS = re.compile(r"torch\.ops\.aten\.(from_file|save)\b")
_SHOWN_METADATA = ("stack_trace", "nn_module_stack")
_TEXTS = ("as_string", "as_strings", "torch_version", "guards_code", *_SHOWN_METADATA)  # These never become code.


def load_program(path: Path) -> ExportedProgram:
    if not path.is_file():
        raise InvalidError("there is no such file")
    try:
        with quietly():
            return _load(private.open_archive(str(path)))
    except (Error, MemoryError):
        raise
    except Exception as error:  # PyTorch's errors have no common base.
        if missing := re.search(r"failed to resolve torch\.ops\.(\w+\.\w+)", str(error)):
            raise UnsupportedError(
                f"it uses the op {missing[1]}, which is not loaded: import the library that defines it, and convert "
                "from Python"
            ) from None
        raise InvalidError(
            f"it is not a file from torch.export.save in PyTorch 2.9 or later: {brief(error, 1)}"
        ) from None


def _load(reader: Any) -> ExportedProgram:
    files = reader.get_file_names()
    if constants.MODELS_FILENAME_FORMAT.format(_MODEL) not in files:
        raise InvalidError("it holds no exported program: save one with torch.export.save")
    if {f"{constants.WEIGHTS_DIR}{_MODEL}.pt", f"{constants.CONSTANTS_DIR}{_MODEL}.pt"} & set(files):
        raise _unsafe("its weights are pickled")
    for listing in (constants.WEIGHTS_CONFIG_FILENAME_FORMAT, constants.CONSTANTS_CONFIG_FILENAME_FORMAT):
        for name, payload in private.archive_payloads(reader, listing.format(_MODEL)).items():
            raw = (constants.WEIGHT_FILENAME_PREFIX, constants.TENSOR_CONSTANT_FILENAME_PREFIX)
            if payload.use_pickle or not payload.path_name.startswith(raw):
                raise _unsafe(f"{name!r} is a pickled object")
            _checked(name)
    description = _checked(json.loads(reader.read_bytes(constants.MODELS_FILENAME_FORMAT.format(_MODEL))))
    guards, description["guards_code"] = description.get("guards_code", []), []
    program = private.archive_program(reader, _MODEL, description)
    program.graph_module.meta["saved_guards"] = guards  # PyTorch would run them if they stayed in their place.
    return program


def _checked(item: Any, key: str = "") -> Any:
    """A part of the description, without the metadata that no message shows."""
    if isinstance(item, dict):
        kept = [name for name in item if key != "metadata" or name in _SHOWN_METADATA]
        if key != "range_constraints":  # Its keys are formulas, which are only looked up.
            _checked(kept)
        return {name: _checked(item[name], name) for name in kept}
    if isinstance(item, list):
        return [_checked(part, key) for part in item]
    if isinstance(item, str) and key not in _TEXTS and not _is_harmless(item, key):
        raise _unsafe(f"it holds {item[:60]!r}, which is not a plain name, op or size")
    return item


def _is_harmless(text: str, key: str) -> bool:
    if key == "expr_str":
        return is_formula(text)
    if key in ("target", "as_operator"):
        return text in private.SIZE_OPS or bool(_OP.fullmatch(text) and not _FILE_OPS.match(text))
    if key in ("in_spec", "out_spec"):
        return not text or _is_plain_tree(json.loads(text)[1], key == "in_spec")
    return bool(_NAME.fullmatch(text))


def _is_plain_tree(tree: dict[str, Any], names_arguments: bool) -> bool:
    """Whether the nesting of inputs or outputs can be read without importing a module."""
    context = tree["context"]
    if tree["type"] == "builtins.dict" or tree["type"] == "collections.OrderedDict":
        keys = json.loads(context)
        plain = all(
            isinstance(k, int) or (isinstance(k, str) and (not names_arguments or _NAME.fullmatch(k))) for k in keys
        )
    else:
        plain = tree["type"] != "collections.defaultdict" and not re.search(r"__enum__|\\", str(context))
    return plain and all(_is_plain_tree(child, names_arguments) for child in tree["children_spec"])


def _unsafe(reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"{reason}, so loading it could run code. If you trust the file, pass torch.export.load(path) to "
        "mil_lower.convert"
    )
