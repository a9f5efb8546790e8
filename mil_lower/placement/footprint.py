"""An estimate of the memory that a language model takes on a phone."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mil_lower.graph.types import FLOAT16
from mil_lower.package.program import Function
from mil_lower.package.reading import SavedPackage

PHONE_BYTES = 4 * 10**9  # Our own threshold: half of what a recent iPhone has.


@dataclass(frozen=True)
class Footprint:
    weights: int  # In bytes, on disk.
    copies: int  # Of the weights, for a second loaded function (rule N29).
    cache: int

    @property
    def total(self) -> int:
        return self.weights + self.copies + self.cache

    def with_weights_scaled(self, factor: float) -> int:
        return round((self.weights + self.copies) * factor) + self.cache


def footprint(package: SavedPackage) -> Footprint | None:
    """None unless the package generates tokens."""
    manifest = package.manifest
    if manifest is None or (stage := (workflow := manifest.models[0].workflow).generate) is None:
        return None
    # Beside `decode` stays the function that ran before it: `decode_256`, or else the one that read the prompt.
    # An encoder shares no layer with its decoder, whose `decode` also reads the few tokens that it starts from.
    before = [reader for reader in stage.functions if reader.logits and reader.reach]
    before += [] if stage.start else [stage.cheapest(0, stage.chunk, logits=False)]
    loaded = [part.function(reader.name) for reader in before[:1] for part in package.parts_with(reader.name)]
    first = manifest.functions[stage.functions[0].name]
    held = [port for port in (*first.inputs, *first.states) if port.name in workflow.memories]
    cache = sum(math.prod(map(int, port.carried)) * FLOAT16.itemsize for port in held)
    return Footprint(package.weight_bytes, sum(map(_weights_of_products, loaded)), cache)


def _weights_of_products(function: Function) -> int:
    """A table that is only looked up stays on the CPU, in its file."""
    makers = {value: op for op in function.ops if op.is_constant for value in op.outputs}
    stack = [value for op in function.ops if not op.is_constant and op.type != "gather" for value in op.operands()]
    sizes = {}
    while stack:
        if (value := stack.pop()).literal and value.literal.blob:
            sizes[value.literal.blob] = value.nbytes
        elif value in makers:
            stack += makers.pop(value).operands()
    return sum(sizes.values())
