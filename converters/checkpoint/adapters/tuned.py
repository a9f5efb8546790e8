"""The layers of a Llama-family model, as an adapter changes them."""

from __future__ import annotations

from mil_lower.converters.checkpoint.adapters.changes import Branch, TokenRows, lost_rows, misfit, no_place
from mil_lower.converters.checkpoint.adapters.folder import TunedFiles
from mil_lower.converters.checkpoint.tensors import EMBEDDING, HEAD, Entry, Tensors, full_name
from mil_lower.graph import ops
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.types import FLOAT32
from mil_lower.graph.weights import Weight

_TABLES = (f"{EMBEDDING}.weight", f"{HEAD}.weight")


class TunedTensors(Tensors):
    def __init__(self, files: TunedFiles, tied: bool) -> None:
        super().__init__(files, tied)
        changes, self._merges = files.changes, files.merges
        self._branches = {full_name(layer): branch for layer, branch in changes.branches.items()}
        self._changed: dict[str, Weight] = {}
        tied_to = dict(zip(_TABLES, _TABLES[::-1], strict=True)) if tied else {}
        originals = {full_name(name): entry for name, entry in changes.originals.items()}
        originals = {tied_to[name]: entry for name, entry in originals.items() if name in tied_to} | originals
        for name, entry in (originals | {full_name(name): entry for name, entry in changes.copies.items()}).items():
            self._replace(name, entry)
        tokens = {f"{full_name(layer)}.weight": rows for layer, rows in changes.tokens.items()}
        if tied and _TABLES[0] in tokens:
            tokens.setdefault(_TABLES[1], tokens[_TABLES[0]])
        for name, rows in tokens.items():
            self._put_rows(name, rows)
        sizes = {name: self.weight(name).shape[0] for name in _TABLES}
        if len(set(sizes.values())) > 1 and self._changed.keys() & sizes.keys():
            raise lost_rows(min(sizes, key=sizes.__getitem__))
        self.vocab_size = sizes[_TABLES[0]] if _TABLES[0] in self._changed else None  # If it may not be the config's.
        self._unused = {*self._changed, *self._branches}

    def weight(self, name: str) -> Weight:
        return self._changed.get(name) or super().weight(name)

    def read(self, name: str, *shape: int) -> Value:
        self._unused.discard(name)
        return super().read(name, *shape)

    def check_all_used(self) -> None:
        if self._unused:
            raise no_place(min(self._unused))

    def look_up(self, layer: str, ids: Value, *shape: int) -> Value:
        plain = super().look_up(layer, ids, *shape)
        if (branch := self._branch(layer, shape[::-1], is_table=True)) is None:
            return plain
        table = self.weight(f"{layer}.weight")
        if self._merges:
            merged = Weight(FLOAT32, shape, (table, branch), lambda: branch.merged(table.load().T).T)
            return ops.take(self.constant(merged, f"{layer}.weight"), ids, wraps=False)
        with located(Origin("Embedding", f"{layer}.lora")):
            turned = Weight(FLOAT32, branch.a.shape[::-1], ("turned", branch.a), lambda: branch.a.load().T)
            rows = ops.take(self.constant(turned, f"{layer}.lora_A"), ids, wraps=False)
            return self._beside(
                layer, plain, rows, Weight(FLOAT32, shape[::-1], ("turned", table), lambda: table.load().T)
            )

    def project(self, layer: str, x: Value, width: int) -> Value:
        plain = super().project(layer, x, width)
        if (branch := self._branch(layer, (width, int(x.shape[-1])), is_table=False)) is None:
            return plain
        weight = self.weight(f"{layer}.weight")
        if self._merges:
            merged = Weight(FLOAT32, weight.shape, (weight, branch), lambda: branch.merged(weight.load()))
            y = ops.linear(x, self.constant(merged, f"{layer}.weight"))
        else:
            with located(Origin("Linear", f"{layer}.lora")):
                y = self._beside(layer, plain, ops.linear(x, self.constant(branch.a.weight, f"{layer}.lora_A")), weight)
        return y + self.constant(_scaled(branch.bias, branch.scale), f"{layer}.lora_bias") if branch.bias else y

    def _beside(self, layer: str, plain: Value, narrow: Value, weight: Weight) -> Value:
        """`narrow` is what A makes of the layer's input."""
        branch = self._branches[layer]
        y = plain + ops.linear(narrow, self.constant(_scaled(branch.b, branch.scale), f"{layer}.lora_B"))
        if branch.magnitude is None:
            return y
        stretch = Weight(FLOAT32, weight.shape[:1], ("stretch", weight, branch), lambda: branch.stretch(weight.load()))
        return y * self.constant(stretch, f"{layer}.lora_stretch")

    def _branch(self, layer: str, shape: tuple[int, ...], is_table: bool) -> Branch | None:
        if branch := self._branches.get(layer):
            branch.check(layer, shape, is_table)
            self._unused.discard(layer)
        return branch

    def _held(self, name: str) -> Weight:
        if name not in self:
            raise no_place(name)
        return self.weight(name)

    def _put_rows(self, name: str, rows: TokenRows) -> None:
        table = self._held(name)
        shape = rows.shape_after(name, table.shape)
        self._changed[name] = Weight(FLOAT32, shape, (table, rows), lambda: rows.put_into(table.load()))

    def _replace(self, name: str, entry: Entry) -> None:
        shape, first_fixed = self._held(name).shape, int(name in _TABLES)  # A table may have gained tokens.
        if entry.shape[first_fixed:] != shape[first_fixed:]:
            raise misfit(name, entry.shape, shape)
        self._changed[name] = entry.weight


def _scaled(entry: Entry, scale: float) -> Weight:
    return entry.weight.mapped(lambda array: array * scale, scale)
