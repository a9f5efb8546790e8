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

    def with_bits(self, bits: int) -> int:
        """The total if weights that are fp16 now had this many bits."""
        return (self.weights + self.copies) * bits // 16 + self.cache


def footprint(package: SavedPackage) -> Footprint | None:
    """None unless the package generates tokens. A prompt is read by `fill`, and the answer written by `decode`."""
    manifest = package.manifest
    if manifest is None or (stage := (workflow := manifest.models[0].workflow).generate) is None:
        return None
    # An encoder shares no layer with its decoder, whose `decode` also reads the few tokens that it starts from.
    fills = [] if stage.start else [stage.cheapest(0, stage.chunk, logits=False).name]
    loaded = [part.program.functions[name] for part in package.each for name in fills if name in part.program.functions]
    first = manifest.functions[stage.functions[0].name]
    held = [port for port in (*first.inputs, *first.states) if port.name in workflow.memories]
    cache = sum(math.prod(map(int, port.carried)) * FLOAT16.itemsize for port in held)
    return Footprint(sum(part.weight_bytes for part in package.each), sum(map(_weights_of_products, loaded)), cache)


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
