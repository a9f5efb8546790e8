"""How much room a saved program's compressed constants save."""

from __future__ import annotations

import math
import re
from typing import Any

from mil_lower.apple import MIL_pb2
from mil_lower.package.reading import operations


def bytes_saved(spec: Any) -> int:
    """What the weights would take as plain constants of their float type, less what they do take."""
    plain: dict[bytes, int] = {}
    stored: dict[bytes, int] = {}  # Both by value, because a weight that several ops share is stored once.
    for op in operations(spec):
        if op.type.startswith("constexpr_"):
            given = [binding.value for argument in op.inputs.values() for binding in argument.arguments]
            given += [value for name, value in op.attributes.items() if name != "name"]
            parts = {value.SerializeToString(deterministic=True): _size(value.type) for value in given}
            stored |= parts
            plain[b"".join(sorted(parts))] = _size(op.outputs[0].type)
    return sum(plain.values()) - sum(stored.values())


def _size(type: Any) -> int:
    tensor = type.tensorType
    bits = re.search(r"\d+", MIL_pb2.DataType.Name(tensor.dataType))
    return math.ceil(math.prod(dim.constant.size for dim in tensor.dimensions) * int(bits[0]) / 8) if bits else 0
