"""A TorchScript graph as a Python function, which can be exported like any other code.

TorchScript's own interpreter would fix every flexible size. The source that is written here holds only numbered
variables, and nothing of the graph's own text but a comment with the line that each node came from.
"""

from __future__ import annotations

import itertools
import linecache
import math
import operator
import re
from collections import namedtuple
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn import functional as F

from mil_lower.converters.torch_import.origins import GENERATED
from mil_lower.converters.torch_import.plain_numbers import STAND_INS
from mil_lower.converters.torch_import.private import PACK, PAD, parse_schema
from mil_lower.converters.torch_import.transformer_layers import KERNELS
from mil_lower.graph.errors import UnsupportedError

_FILES = itertools.count()
_ORIGIN = re.compile(r'File "([^"\n]+)", line (\d+)|^([^\n]+\.py)\((\d+)\)', re.MULTILINE)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
_TYPE_NAMES = ((torch.Tensor, "Tensor"), (torch.SymInt, "int"), (torch.SymFloat, "float"), (tuple, "("), (dict, "Dict"))
_int, _float, _len, _sqrt = (STAND_INS[id(function)] for function in (int, float, len, math.sqrt))


def _divide(a: Any, b: Any, rounding: str | None = None) -> Any:
    return a // b if rounding == "floor" else _int(a / b) if rounding else a / b


def _number(item: Any) -> Any:
    return item.item() if isinstance(item, torch.Tensor) else item


def _same(item: Any) -> Any:
    return item


def _from_numbers(data: Any, dtype: int | None, *storage: Any) -> Any:
    tensor = data if isinstance(data, torch.Tensor) else torch.tensor(data)
    return tensor if dtype is None else torch.ops.aten.to.dtype(tensor, dtype)


def _is_instance(types: str, item: Any) -> bool:
    """`types` is a list in TorchScript's own notation, such as "Tensor, int[]"."""
    if isinstance(item, list):
        return "[]" in types and (not item or _is_instance(types.replace("[]", ""), item[0]))
    name = next((name for kind, name in _TYPE_NAMES if isinstance(item, kind)), type(item).__name__)
    return bool(re.search(rf"(^|, ){re.escape(name)}(?!\w*\[)", types))


_ALWAYS: dict[str, Callable[..., Any]] = {
    "aten::_convolution": lambda *given: torch.convolution(*given[:9]),  # The rest only choose a kernel.
    **KERNELS,
    "prim::GetAttr": getattr,
    "prim::SetAttr": lambda owner, item, name: setattr(owner, name, item),
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem,
    "prim::ConstantChunk": torch.chunk,
    "prim::CreateObject": SimpleNamespace,  # Its methods are inlined.
    "prim::data": torch.detach,
    "prim::tolist": lambda x, *_: x.tolist(),
    "aten::size": lambda x, dim=None: list(x.shape) if dim is None else x.shape[dim],
    "aten::dim": lambda x: x.dim(),
    "aten::numel": lambda x: x.numel(),
    "aten::len": _len,
    **dict.fromkeys(["aten::tensor", "aten::as_tensor"], _from_numbers),
    "aten::Int": _int,
    "aten::Float": _float,
    "aten::Bool": bool,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::__getitem__": operator.getitem,
    "aten::_set_item": operator.setitem,
    "aten::append": lambda items, item: items.append(item),
    "aten::format": lambda text, *items: text.format(*items),
    "aten::__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "aten::__derive_index": lambda index, start, step: start + index * step,
    **dict.fromkeys(["aten::item", "aten::ScalarImplicit", "aten::IntImplicit", "aten::FloatImplicit"], _number),
    # A traced graph computes with sizes as tensors. Here they stay numbers until an op needs a tensor.
    **dict.fromkeys(["prim::NumToTensor", "prim::unchecked_cast", "aten::_unwrap_optional"], _same),
    **dict.fromkeys(["prim::ListUnpack", "prim::TupleUnpack"], lambda items: items[0] if len(items) == 1 else items),
    **dict.fromkeys(["prim::Uninitialized", "prim::Print", "aten::warn"], lambda *_: None),
}
_WITHOUT_TENSORS: dict[str, Callable[..., Any]] = {  # On numbers and lists.
    **{name: getattr(operator, name) for name in ("mul", "floordiv", "neg", "pow", "eq", "ne", "lt", "le", "gt", "ge")},
    **dict.fromkeys(["add", "add_"], lambda a, b, alpha=1: a + b * alpha),
    **dict.fromkeys(["sub", "sub_"], lambda a, b, alpha=1: a - b * alpha),
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul_": operator.mul,
    "div": _divide,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "floor": math.floor,
    "ceil": math.ceil,
    "sqrt": _sqrt,
    "detach": _same,
    "min": lambda *items: min(*items),  # An export replaces these two built-ins.
    "max": lambda *items: max(*items),
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__contains__": operator.contains,
    "list": list,
    "slice": lambda items, *limits: items[slice(*limits)],
    **{name: getattr(list, name) for name in ("extend", "insert", "reverse")},
    **{name: lambda items, *rest, name=name: getattr(items, name)(*rest) for name in ("pop", "clear", "update")},
    **{name: lambda items, name=name: list(getattr(items, name)()) for name in ("keys", "values", "items")},
}
_WITH_STAND_INS = {  # These are called by the names that `stand_ins.py` knows.
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu", "istft", "equal", "allclose"), torch),
    **dict.fromkeys(("fused_moving_avg_obs_fake_quant", PACK.__name__, PAD.__name__), torch),
    **{f"max_pool{rank}d": torch for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": F for rank in (1, 2, 3)},
}


def _op(schema: Any, *given: Any) -> Any:
    namespace, name = schema.name.split("::")
    if name in _WITHOUT_TENSORS and not any(isinstance(item, torch.Tensor) for item in given):
        return _WITHOUT_TENSORS[name](*given)
    by_position, by_name = [], {}
    for argument, item in zip(schema.arguments, given, strict=True):
        if "Tensor" in str(argument.type):
            item = [_tensor(part) for part in item] if isinstance(item, list) else _tensor(item)
        if argument.kwarg_only:
            by_name[argument.name] = item
        else:
            by_position.append(item)
    if namespace == "aten" and name in _WITH_STAND_INS:
        return getattr(_WITH_STAND_INS[name], name)(*by_position, **by_name)
    overloads = getattr(getattr(torch.ops, namespace), name)
    return getattr(overloads, schema.overload_name or "default")(*by_position, **by_name)


def _tensor(item: Any) -> Any:
    if not isinstance(item, _NUMBERS):
        return item
    return torch.scalar_tensor(item, dtype=torch.int64 if isinstance(item, int | torch.SymInt) else torch.float32)


def _constant(value: Any) -> Any:
    item: Any = None if value.type().kind() == "FunctionType" else value.toIValue()
    is_number = isinstance(item, torch.Tensor) and not item.ndim and item.dtype in (torch.int64, torch.float64)
    return item.item() if is_number else item


def _python_op(function: Any, order: str, constants: list[Any], *given: Any) -> Any:
    """An `autograd.Function` or an ignored function. In `order`, each constant argument is a "c"."""
    supplies = {"c": iter(constants), "d": iter(given)}
    return function(*(next(supplies[letter]) for letter in order))


def _field_names(kind: Any) -> list[str]:
    """Those of a named tuple, without those of its elements."""
    text = str(kind.str())
    for element in kind.elements():
        text = text.replace(element.str(), "", 1) if " : " in element.str() else text
    return re.findall(r"(\w+) :", text)


def _function(node: Any) -> Callable[..., Any] | None:
    kind = node.kind()
    if kind == "prim::Constant":
        item = _constant(node.output())
        return lambda: list(item) if isinstance(item, list) else item
    if kind == "prim::TupleConstruct" and (fields := _field_names(node.output().type())):
        return namedtuple("Fields", fields)
    if kind == "prim::isinstance":
        return partial(_is_instance, re.findall(r"types=\[(.*)\]\]", str(node))[0])
    if kind in ("prim::Enter", "prim::Exit") and str(node.inputsAt(0).type()).endswith(".no_grad"):
        return lambda _: None
    if kind == "prim::PythonOp":
        is_method = any(value.type().kind() == "ClassType" for value in node.inputs())
        return None if is_method else partial(_python_op, node.pyobj(), node.cconv(), list(node.scalar_args()))
    if kind == "aten::Bool" and "== causal_comparison" in str(node.sourceRange()):
        return lambda _: False  # `nn.Transformer` asks this only to choose a kernel. Applying the mask is always right.
    if kind in _ALWAYS:
        settings = {name: getattr(node, node.kindOf(name))(name) for name in node.attributeNames()}
        if kind == "prim::GetAttr":
            return operator.attrgetter(settings["name"])
        return partial(_ALWAYS[kind], **settings) if kind in ("prim::SetAttr", "prim::ConstantChunk") else _ALWAYS[kind]
    return partial(_op, parse_schema(node.schema())) if "::" in node.schema() else None


def _origin(node: Any) -> str:
    found = (f"{a or c}:{b or d}" for a, b, c, d in _ORIGIN.findall(str(node.sourceRange())))
    return next((place for place in found if not place.startswith(torch.__path__[0])), "").replace("\r", "")


def _names(values: Iterable[Any]) -> str:
    return "".join(f"v{value.unique()}, " for value in values)


def _block(block: Any, targets: str, functions: list[Any]) -> list[str]:
    """The lines of a block, which leave its results in the `targets`."""
    lines = [line for node in block.nodes() for line in _statement(node, functions)]
    return [f"    {line}" for line in (*lines, f"({targets}) = ({_names(block.outputs())})")]


def _statement(node: Any, functions: list[Any]) -> Iterator[str]:
    kind, comment = node.kind(), f"  # {_origin(node)}"
    inputs, outputs = [f"v{value.unique()}" for value in node.inputs()], _names(node.outputs())
    if kind == "prim::If":
        then, otherwise = (_block(block, outputs, functions) for block in node.blocks())
        yield from (f"if {inputs[0]}:{comment}", *then, "else:", *otherwise)
    elif kind == "prim::Loop":
        (body,), (count, first, *initial) = node.blocks(), inputs
        index, *carried = (f"v{value.unique()}" for value in body.inputs())
        state = "".join(f"{name}, " for name in carried)
        yield f"(go{index}, {state}) = ({first}, {', '.join(initial)})"
        yield from (f"for {index} in range({count}):{comment}", f"    if not go{index}: break{comment}")
        yield from _block(body, f"go{index}, {state}", functions)
        yield f"({outputs}) = ({state})"
    elif kind == "prim::RaiseException":
        yield f"raise RuntimeError({inputs[0]}){comment}"
    else:
        functions.append(_function(node) or partial(_refuse, kind, _origin(node)))
        targets = outputs if node.outputsSize() > 1 else outputs.rstrip(", ") or "_"
        yield f"{targets} = functions[{len(functions) - 1}]({', '.join(inputs)}){comment}"


def _refuse(kind: str, origin: str, *_: Any) -> None:
    place = f" ({origin})" if origin else ""
    raise UnsupportedError(f"TorchScript's {kind}{place} is not supported: pass the module that it was made from")


def as_function(graph: Any) -> Callable[..., Any]:
    """`graph` is inlined. The function takes all its inputs by position, and for a method the first is the module."""
    functions: list[Any] = []
    lines = [f"def run({_names(graph.inputs())}):", *_block(graph, "result, ", functions), "    return result"]
    file, source = f"{GENERATED} {next(_FILES)}>", "\n".join(lines)
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    names: dict[str, Any] = {"functions": functions}
    exec(compile(source, file, "exec"), names)
    return names["run"]
