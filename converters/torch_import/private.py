"""Every name that we use and that PyTorch does not promise to keep."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, lru_cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch import fx
from torch._decomp import _core_aten_decompositions_post_autograd, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._export.non_strict_utils import _override_builtin_ops
from torch._export.serde import schema, serialize
from torch._guards import detect_fake_mode
from torch._higher_order_ops import associative_scan, scan
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import extract_shape_from_varargs
from torch._subclasses.fake_impls import get_fast_op_impls
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.export import _trace
from torch.export.pt2_archive import _package
from torch.fx.experimental import proxy_tensor, sym_node
from torch.fx.experimental.symbolic_shapes import (
    SYMPY_INTERP,
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    StatelessSymbolicContext,
)
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy import functions
from torch.utils._sympy.printers import PythonPrinter

__all__ = ["GuardOnDataDependentSymNode", "HigherOrderOperator", "OpOverload", "TorchDispatchMode", "pytree"]

# Ops and tensors

NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl
TO_COPY = torch.ops.aten._to_copy.default
wrapper_tensor = torch.Tensor._make_wrapper_subclass
assume, ASSERT = torch._check, torch._assert


def schema_of(op: OpOverload) -> Any:
    return op._schema


def memory_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def registers(module: torch.nn.Module) -> dict[str, Any]:
    """The dicts in which a module keeps its parts, weights and buffers."""
    return {name: getattr(module, name) for name in REGISTERS}


def hooks_of(module: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """Those that run before `forward`, and those that run after it."""
    return list(module._forward_pre_hooks.values()), list(module._forward_hooks.values())


REGISTERS = PARTS, WEIGHTS, BUFFERS = "_modules", "_parameters", "_buffers"

# Decompositions


@cache
def _core_table() -> dict[Any, Callable[..., Any]]:
    return _core_aten_decompositions_post_autograd()


def formulas_of(op: OpOverload) -> Iterator[Callable[..., Any]]:
    """PyTorch's formulas for the op. Those that lead to its core set of ops come first."""
    if op in _core_table():
        yield _core_table()[op]
    if op._can_decompose():
        yield op.decompose
    if op in decomposition_table:
        yield decomposition_table[op]


def functional_graph(function: Callable[..., Any], examples: list[Any], result: Any) -> fx.GraphModule:
    """The function's ops on fake tensors, without mutation."""
    with detect_fake_mode([examples, result]) or FakeTensorMode(), enable_python_dispatcher(), torch.no_grad():
        inputs = [item.detach() if isinstance(item, torch.Tensor) else item for item in examples]
        return proxy_tensor.make_fx(dispatch_functionalize(function, FunctionalTensorMode()))(*inputs)


# Symbolic numbers

MAX = functions.Max
QUOTIENTS = (functions.FloorDiv, functions.Mod, functions.PythonMod)
SIZE_FUNCTIONS = frozenset(functions.__all__)
GUARD_NAMES = SYMPY_INTERP  # What the source of a guard may call.
ASKING_FILES = (torch.__file__, torch.overrides.__file__, sym_node.__file__)  # Between `if n > 8:` and the answer.


def formula_of(number: Any) -> Any:
    """A symbolic number in SymPy, in its simplest form."""
    return number.node.expr


def first_formula_of(number: Any) -> Any:
    """The same before any guard has replaced its symbols."""
    return number.node._expr


def fixed_size(size: Any) -> int | None:
    return size if isinstance(size, int) else size.node.maybe_as_int()


def stated_bounds(size: Any, formula: Any) -> Any:
    """What the trace that `size` is from knows of a formula: an object with `lower` and `upper`."""
    return size.node.shape_env.bound_sympy(formula)


def as_python(formula: Any) -> str:
    return str(PythonPrinter().doprint(formula))


def guards_of(tensor: Any) -> list[tuple[Any, str]]:
    """The guards of the trace that made this fake tensor, each with PyTorch's words for where it arose."""
    sizes = getattr(getattr(tensor, "fake_mode", None), "shape_env", None)
    return [(guard.expr, str(guard.sloc)) for guard in sizes.guards] if sizes else []


def saved_guards(program: Any) -> list[str]:
    return program._guards_code


# While a module is exported


class Sizes:
    """What the running export knows of sizes, and of the numbers that it takes from tensors."""

    def __init__(self) -> None:
        self._env = detect_fake_mode().shape_env
        self._asked: Any = None

    def guards(self, since: int = 0) -> list[Any]:
        return [guard.expr for guard in self._env.guards[since:]]

    def guard_count(self) -> int:
        return len(self._env.guards)

    @staticmethod
    @lru_cache(maxsize=4096)
    def from_data(formula: Any) -> list[Any]:
        return sorted((symbol for symbol in formula.free_symbols if symbol.name.startswith(("u", "zuf"))), key=str)

    def asked(self) -> torch.SymBool:
        """The condition that is being answered."""
        return torch.SymBool(self._asked)

    def traced_answer(self) -> Any:
        """Its answer at the traced sizes, or None if it depends on data."""
        return self._asked.hint

    def answering(self, answer: Callable[[Any, type, Callable[[], Any]], Any]) -> AbstractContextManager[object]:
        """Whenever Python needs a symbolic number's value, `answer` gets its formula, its type and PyTorch's answer."""
        ask = self._env.evaluate_sym_node

        def evaluate(node: Any, *args: Any, **kwargs: Any) -> Any:
            self._asked = node
            return answer(node.expr, node.pytype, lambda: ask(node, *args, **kwargs))

        return patch.object(self._env, "evaluate_sym_node", evaluate)


@contextmanager
def sparing_layouts(rules: Mapping[OpOverload, Callable[..., Any]], view: Callable[..., Any]) -> Iterator[None]:
    """The `rules` make their ops' fake results. `view` makes those of a view, unless it returns None."""
    usual = torch._refs._reshape_view_helper

    def any_view(x: torch.Tensor, *shape: Any, **options: Any) -> Any:
        found = None if proxy_tensor.get_proxy_mode() else view(x, [*extract_shape_from_varargs(shape, validate=False)])
        return usual(x, *shape, **options) if found is None else found

    with (
        patch.dict(
            get_fast_op_impls(), {op: lambda _, *a, rule=rule, **k: rule(*a, **k) for op, rule in rules.items()}
        ),
        patch.object(torch._refs, "_reshape_view_helper", any_view),
        patch.object(proxy_tensor, "_extract_tensor_metadata", lambda *_: None, create=True),  # Nothing reads it.
        patch.object(detect_fake_mode(), "cache_enabled", False),  # With flexible sizes it costs more than it saves.
    ):
        yield


@contextmanager
def faking() -> Iterator[Callable[[torch.Tensor, Sequence[bool]], torch.Tensor]]:
    """Ops only work out their results' shapes. Gives a function that fakes a tensor, with these axes flexible."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)

    def faked(tensor: torch.Tensor, flexible: Sequence[bool]) -> torch.Tensor:
        axes = [DimDynamic.DYNAMIC if is_flexible else DimDynamic.STATIC for is_flexible in flexible]
        return mode.from_tensor(tensor, static_shapes=False, symbolic_context=StatelessSymbolicContext(axes))

    with mode, enable_python_dispatcher(), _override_builtin_ops():  # As in an export, `max` of sizes is no branch.
        yield faked


class Recorder:
    """The graph that the running export has made so far."""

    def __init__(self) -> None:
        self._tracer = proxy_tensor.get_proxy_mode().tracer
        self.graph: fx.Graph = self._tracer.graph

    def is_current(self) -> bool:
        """False in the body of a `torch.cond`, which has a graph of its own."""
        return getattr(proxy_tensor.get_proxy_mode(), "tracer", self._tracer) is self._tracer

    def node_of(self, tensor: torch.Tensor) -> fx.Node | None:
        slot = proxy_tensor.get_proxy_slot(tensor, self._tracer, None)
        return slot and slot.proxy.node

    def attribute(self, node: fx.Node) -> Any:
        return getattr(self._tracer.root, str(node.target), None)


def new_symbols(node: fx.Node) -> list[Any]:
    """The numbers from data that first appear in this node's result."""
    return list(node.meta.get("unbacked_bindings") or ())


@contextmanager
def really_computing() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _scan_in_order(combine: Any, xs: list[torch.Tensor], **_: Any) -> list[torch.Tensor]:
    """`associative_scan` as a loop. Its own way needs `vmap`, and fixes the length."""
    combine = partial(combine, combine_fn=inspect.getclosurevars(combine.keywords["combine_fn"]).nonlocals["func"])

    def step(carried: list[torch.Tensor], rows: list[torch.Tensor]) -> tuple[Any, Any]:
        is_first, *rows = rows
        pairs = zip(rows, pytree.tree_leaves(combine(*carried, *rows)), strict=True)
        found = [torch.where(is_first, row, combined).contiguous() for row, combined in pairs]
        return found, [x.clone() for x in found]

    return scan(step, [x.new_zeros(x.shape[1:]) for x in xs], [torch.arange(xs[0].shape[0]) == 0, *xs])[1]


@contextmanager
def export_patches() -> Iterator[None]:
    def is_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
        """`nn.Transformer` looks at a mask's numbers only to choose a kernel. Applying the mask is always right."""
        return is_causal is True

    with (
        # PyTorch solves its guards only to word advice. That is slow, and trips on an equality that always holds.
        patch.object(_trace, "produce_guards_and_solve_constraints", lambda **_: None),
        patch.object(torch.SymFloat, "__format__", lambda number, _: str(number), create=True),  # For messages.
        patch.object(torch.nn.modules.transformer, "_detect_is_causal_mask", is_causal),
        patch.object(sys.modules[associative_scan.__module__], "generic_associative_scan", _scan_in_order),
    ):
        yield


# TorchScript

parse_schema = torch._C.parse_schema
PACK, PAD = torch._pack_padded_sequence, torch._pad_packed_sequence


def graph_of(code: Any) -> Any:
    """A copy of a method's or a function's graph, with all calls and forks inlined."""
    graph = code.inlined_graph.copy()
    torch._C._jit_pass_inline_fork_wait(graph)
    torch._C._jit_pass_inline(graph)
    return graph


def is_constant_of(script: torch.jit.ScriptModule, name: str) -> bool:
    return name in torch._C.ConcreteModuleType.from_jit_type(script._c._type()).get_constants()


def methods_of(script: torch.jit.ScriptModule) -> dict[str, Any]:
    return {name: script._c._get_method(name) for name in script._c._method_names()}


# .pt2 files

SIZE_OPS = frozenset(f"{op.__module__}.{op.__name__}" for op in serialize._SYM_OPS)
open_archive = _package.PT2ArchiveReader


def archive_payloads(reader: Any, listing: str) -> dict[str, Any]:
    return _package._load_payload_config(reader, listing).config


def archive_program(reader: Any, name: str, description: dict[str, Any]) -> Any:
    return serialize.ExportedProgramDeserializer().deserialize(
        serialize._dict_to_dataclass(schema.ExportedProgram, description),
        _package._load_state_dict(reader, name),
        _package._load_constants(reader, name),
    )
