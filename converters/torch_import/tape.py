"""Looking back through the graph of a running export, to learn where a number that Python asks for comes from."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from mil_lower.converters.torch_import import private
from mil_lower.converters.torch_import.mutation import storages, writes
from mil_lower.converters.torch_import.origins import short_name
from mil_lower.converters.torch_import.private import OpOverload, pytree, schema_of

ALL = 2**31  # A count that stands for every element of a mask.

_COMPARISONS = {f"aten.{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_CASTS = ("aten.to", "aten._to_copy", "aten.detach", "aten.alias", "aten.clone", "aten.contiguous")
_PICKS = ("aten.item", "aten._local_scalar_dense", "aten.select", "aten.unbind", "python.getitem", "aten.squeeze")
_OF_MASK: dict[str, Callable[[int], Any]] = {
    "aten.any": lambda count: count > 0,
    "aten.all": lambda count: count == ALL,
    "aten._is_any_true": lambda count: count > 0,
    "aten._is_all_true": lambda count: count == ALL,
    "aten.sum": lambda count: count,
    "aten.count_nonzero": lambda count: count,
}
_INDEX_OPS = ("aten.argmax", "aten.argmin", "aten.argsort", "aten.max", "aten.min", "aten.sort", "aten.topk")
_NAN_TESTS = ("aten.isnan", "aten.isinf", "aten.isfinite", "aten.isposinf", "aten.isneginf")
_SELECTIONS = ("aten.nonzero", "aten.nonzero_numpy", "aten.where", "aten.argwhere")


class Count(NamedTuple):
    """A number as a function of how many elements some masks select."""

    at: Callable[[int], Any]
    masks: tuple[fx.Node, ...] = ()
    earlier: tuple[fx.Node, ...] = ()  # The masks that chose what those choose from.
    limits: tuple[int, ...] = ()  # Numbers that it is compared with.

    def telling(self) -> set[int]:
        """The counts near which it may change."""
        return {0, 1, 2, ALL} | {max(limit + step, 0) for limit in self.limits for step in (-1, 0, 1)}


class Tape:
    """`stored` has the real tensor for each fake one whose numbers are settled before the call."""

    def __init__(self, stored: Iterable[tuple[str, torch.Tensor, torch.Tensor]]) -> None:
        self.recorder, self.sizes = private.Recorder(), private.Sizes()
        self._stored = {self.recorder.node_of(fake): (path, real) for path, fake, real in stored}
        self._read: set[fx.Node] = set()

    def known(self, formula: Any, changing: Collection[str]) -> Any:
        """The formula with the numbers that follow from weights, and from buffers other than the `changing` ones."""
        for symbol in self.sizes.from_data(formula):
            origin = self._origin(symbol)
            for node, value in (self._computed(origin, changing) or self._cut(origin, changing)).items():
                for fake, real in zip(_scalars(node.meta.get("val")), _scalars(value), strict=False):
                    if isinstance(fake, torch.SymInt | torch.SymFloat | torch.SymBool) and _is_symbol(fake, symbol):
                        formula = formula.xreplace({symbol: sympy.sympify(real + 0)})
                        if isinstance(fake, torch.SymInt):  # It may be the length of a tensor.
                            private.assume(fake == real)
        return formula

    def _cut(self, origin: Collection[fx.Node], changing: Collection[str]) -> dict[fx.Node, Any]:
        """For `x[mask]` with a settled mask, a result of the right shape."""
        for node in origin:
            x, *indices = node.all_input_nodes
            if short_name(node.target) == "aten.index" and (values := self._computed(indices, changing)):
                with private.really_computing():
                    sizes = [private.fixed_size(size) or 1 for size in x.meta["val"].shape]
                    values[x] = torch.zeros((), dtype=torch.bool).expand(sizes)
                    return {node: node.target(*fx.node.map_arg(node.args, values.__getitem__))}
        return {}

    def settled(self, tensor: torch.Tensor, changing: Collection[str]) -> torch.Tensor | None:
        """The tensor's numbers, if they follow from those."""
        node = self.recorder.node_of(tensor)
        return node and self._computed([node], changing).get(node)

    def compared_size(self, tensor: torch.Tensor, changing: Collection[str]) -> Any:
        """`self.limit < x.shape[1]` as a condition on the flexible size, if the limit is settled. Otherwise None."""
        node = self.recorder.node_of(tensor)
        if not (node and (compare := _COMPARISONS.get(short_name(node.target))) and tensor.ndim <= 1):
            return None
        limit, size = node.args
        if not (isinstance(size, fx.Node) and isinstance(size := size.meta.get("val"), torch.SymInt)):
            return None
        real = self._computed([limit], changing).get(limit)
        with private.really_computing():
            number = None if real is None or real.numel() != 1 else real.item()
        return None if number is None else compare(number, size)

    def index_bound(self, tensor: torch.Tensor) -> int | None:
        """The length of the axis that the tensor's numbers are places on, if they come from `topk` or its like."""
        node = self.recorder.node_of(tensor)
        while node and not self.is_overwritten(node) and node.all_input_nodes and not tensor.is_floating_point():
            name, source = short_name(node.target), node.all_input_nodes[0]
            if name in _INDEX_OPS and source.meta["val"].is_floating_point():
                axis = _argument(node, "dim")
                return None if axis is None else private.fixed_size(source.meta["val"].shape[axis])
            if not (name in (*_CASTS, "python.getitem") or getattr(node.target, "is_view", False)):
                break
            node = source if name != "python.getitem" or node.args[1] == 1 else None
        return None

    def is_overwritten(self, node: fx.Node) -> bool:
        memory, later = set(storages(node)), itertools.takewhile(node.__ne__, reversed(self.recorder.graph.nodes))
        return any(memory.intersection(_written(other)) for other in later)

    def behind(self, results: Iterable[torch.Tensor]) -> list[fx.Node]:
        """What these results and the buffers' new contents are computed from."""
        nodes = filter(None, map(self.recorder.node_of, results))
        return self._needed([*self.recorder.graph.find_nodes(op="placeholder"), *nodes], at_end=True)

    def sources(self, masks: Collection[fx.Node], needed: Collection[fx.Node]) -> tuple[list[fx.Node], bool]:
        """The nearest `needed` tensors that the masks are made from, and whether they only look for NaN or inf."""
        varying: set[fx.Node] = set()
        for node in self.recorder.graph.nodes:
            is_input = node.op == "placeholder" and node not in self._stored
            if any(storages(node)) and (is_input or not varying.isdisjoint(node.all_input_nodes)):
                varying.add(node)
        found, readers, waiting = [mask for mask in masks if mask.op == "placeholder"], set(), set(masks)
        for node in reversed(self.recorder.graph.nodes):
            for source in filter(varying.__contains__, node.all_input_nodes) if node in waiting else ():
                if source in needed:
                    found.append(source)
                    readers.add(short_name(node.target))
                else:
                    waiting.add(source)
        return found, bool(readers) and readers.issubset(_NAN_TESTS)

    def paths_behind(self, formula: Any) -> set[str]:
        sources = [node for symbol in self.sizes.from_data(formula) for node in self._origin(symbol)]
        return {self._stored[node][0] for node in self._needed(sources) if node in self._stored}

    def paths_read(self) -> set[str]:
        return {self._stored[node][0] for node in self._read}

    def paths_written(self) -> set[str]:
        written = {memory for node in self.recorder.graph.nodes for memory in _written(node)}
        return {path for node, (path, _) in self._stored.items() if node and written & set(storages(node))}

    def outline(self, outputs: Mapping[str, torch.Tensor]) -> list[Any]:
        """Equal for two exports that compute the same results in the same way."""
        results = [self.recorder.node_of(tensor) for tensor in outputs.values()]
        nodes = self.behind(outputs.values())
        numbers = {node: sympy.Symbol(f"%{index}") for index, node in enumerate(nodes)}
        steps = [
            _described(self.recorder.attribute(node))
            if node.op == "get_attr"
            else repr((node.target, fx.node.map_arg((node.args, node.kwargs), numbers.__getitem__)))
            for node in nodes
        ]
        named = zip(outputs.items(), results, strict=True)
        return [*steps, *((name, numbers[node] if node else _described(tensor)) for (name, tensor), node in named)]

    def twins(self, masks: Collection[fx.Node], among: Iterable[fx.Node | None]) -> list[fx.Node]:
        """The other nodes that compute one of the masks again, as in `if (ids == 0).any(): x[ids == 0] = 0`."""
        forms = set(map(_form, masks))
        return [node for node in among if node and _is_mask(node) and node not in masks and _form(node) in forms]

    def as_count(self, formula: Any) -> Count | None:
        """A condition as a function of a count, if it asks only how much has been selected."""
        counts: dict[Any, Count] = {}
        for symbol in formula.free_symbols:
            if (count := next(map(self._count, self._origin(symbol)), None)) is None:
                return None
            counts[symbol] = count

        def at(count: int) -> bool:
            return bool(formula.xreplace({symbol: sympy.Integer(int(c.at(count))) for symbol, c in counts.items()}))

        numbers = [abs(int(number)) for number in formula.atoms(sympy.Integer)]
        limits = [a // b for a in numbers for b in (1, *numbers) if b] + [n for c in counts.values() for n in c.limits]
        masks = tuple(mask for count in counts.values() for mask in count.masks)
        return Count(at, masks, tuple(self._earlier(masks)), tuple(limits))

    def for_any_length(self, formula: Any) -> bool | None:
        """The answer, if the condition is about a selection's length and has the same one for all lengths but 0."""
        origins = [node for symbol in formula.free_symbols for node in self._origin(symbol)]
        if not (all(any(storages(node)) for node in origins) and (count := self.as_count(formula))):
            return None
        answers = set(map(count.at, count.telling() - {0}))
        return answers.pop() if len(answers) == 1 else None

    def _count(self, node: fx.Node) -> Count | None:
        name, first = short_name(node.target), next(iter(node.all_input_nodes), None)
        if first is None:
            return None
        if name in _OF_MASK:
            mask = _before_casts(first)
            return Count(_OF_MASK[name], (mask,)) if _is_mask(mask) else None
        if name == "aten.histc":
            return Count(lambda count: count)
        if name in (*_CASTS, *_PICKS):
            return self._count(first)
        if name in ("aten.logical_not", "aten.bitwise_not") and (inner := self._count(first)):
            at = inner.at
            return inner._replace(at=lambda count: not at(count))
        if name in _COMPARISONS and isinstance(limit := node.args[1], int) and (inner := self._count(first)):
            compare, at = _COMPARISONS[name], inner.at
            return inner._replace(at=lambda count: compare(at(count), limit), limits=(*inner.limits, limit))
        masks = tuple(self._masks(node)) if private.new_symbols(node) else ()
        return Count(lambda count: count, masks) if masks else None

    def _masks(self, node: fx.Node) -> Iterator[fx.Node]:
        """The masks that decide the length of the node's result."""
        name, operands = short_name(node.target), node.all_input_nodes
        if name in _SELECTIONS:
            yield from filter(_is_mask, [_before_casts(operands[0])])
        elif name in ("aten.index", "aten.masked_select"):
            yield from (_before_casts(mask) for mask in operands[1:] if mask.meta["val"].dtype == torch.bool)
        else:
            yield from self._masks_of_shapes(operands)

    def _masks_of_shapes(self, nodes: Iterable[fx.Node]) -> Iterator[fx.Node]:
        sizes = [size for node in nodes for size in getattr(node.meta.get("val"), "shape", ())]
        formulas = [private.formula_of(size) for size in sizes if isinstance(size, torch.SymInt)]
        for symbol in dict.fromkeys(symbol for formula in formulas for symbol in self.sizes.from_data(formula)):
            for source in self._origin(symbol):
                yield from self._masks(source)

    def _earlier(self, masks: Iterable[fx.Node]) -> Iterator[fx.Node]:
        while masks := list(dict.fromkeys(self._masks_of_shapes(masks))):
            yield from masks

    def _origin(self, symbol: Any) -> list[fx.Node]:
        """The node in which the symbol first appears, if there is one."""
        return next(([node] for node in reversed(self.recorder.graph.nodes) if symbol in private.new_symbols(node)), [])

    def _needed(self, results: Collection[fx.Node], at_end: bool = False) -> list[fx.Node]:
        """What the results are computed from, with the writes into any of that."""
        needed, found = set(results), []
        memory = {key for node in results for key in storages(node)} if at_end else set()
        for node in reversed(self.recorder.graph.nodes):
            if node in needed or not memory.isdisjoint(_written(node)):
                found.append(node)
                needed.update(node.all_input_nodes)
                memory.update(key for operand in node.all_input_nodes for key in storages(operand))
        return found[::-1]

    def _is_open(self, node: fx.Node, changing: Collection[str]) -> bool:
        """Whether its result may differ from call to call, or computing it would change the module."""
        if node.op == "placeholder":
            return node not in self._stored or self._stored[node][0] in changing
        if isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags:
            return True
        held = (other for other in self.recorder.graph.nodes if other.op != "call_function")
        return bool(written := set(_written(node))) and any(written & set(storages(other)) for other in held)

    def _computed(self, results: Collection[fx.Node], changing: Collection[str]) -> dict[fx.Node, Any]:
        """The real results of these nodes and of those behind them. Empty unless all are settled."""
        values: dict[fx.Node, Any] = {}
        nodes = self._needed(results)
        if any(self._is_open(node, changing) for node in nodes):
            return values
        with private.really_computing():
            for node in nodes:
                if node.op == "call_function":
                    args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
                    values[node] = node.target(*args, **kwargs)
                else:
                    values[node] = self._stored[node][1] if node in self._stored else self.recorder.attribute(node)
        self._read.update(self._stored.keys() & values.keys())
        return values


def _form(node: fx.Node, depth: int = 3) -> str:
    if not depth or node.op != "call_function":
        return node.name
    return repr((node.target, fx.node.map_arg((node.args, node.kwargs), lambda source: _form(source, depth - 1))))


def _argument(node: fx.Node, name: str) -> Any:
    for index, argument in enumerate(schema_of(node.target).arguments):
        if argument.name == name:
            return node.args[index] if index < len(node.args) else node.kwargs.get(name, argument.default_value)
    return None


def _written(node: fx.Node) -> Iterator[int]:
    for argument in schema_of(node.target).arguments if writes(node.target) else ():
        for operand in pytree.tree_leaves(_argument(node, argument.name)) if argument.is_write else ():
            yield from storages(operand) if isinstance(operand, fx.Node) else ()


def _scalars(result: Any) -> list[Any]:
    return [n for leaf in pytree.tree_leaves(result) for n in (leaf.shape if torch.is_tensor(leaf) else [leaf])]


def _is_symbol(number: Any, symbol: Any) -> bool:
    """A bool from a tensor is `symbol == 1`."""
    formula = private.first_formula_of(number)
    return bool((formula.lhs if isinstance(formula, sympy.Eq) and formula.rhs == 1 else formula) == symbol)


def _before_casts(node: fx.Node) -> fx.Node:
    while short_name(node.target) in _CASTS and _is_mask(node.all_input_nodes[0]):
        node = node.all_input_nodes[0]
    return node


def _is_mask(node: fx.Node) -> bool:
    item = node.meta.get("val")
    return isinstance(item, torch.Tensor) and item.ndim > 0 and not (item.is_floating_point() or item.is_complex())


def _described(constant: Any) -> Any:
    if isinstance(constant, fx.GraphModule):
        return constant.print_readable(print_output=False)
    if type(constant) is not torch.Tensor or constant.numel() > 4096:
        return id(constant)
    with private.really_computing():
        return repr((constant.dtype, constant.tolist()))
