"""The classes of a classifier from scikit-learn or its like, whose outputs may be strings and maps.

Core ML's arrays hold neither. So a class's name becomes its place in the list of classes, and a map from classes to
scores becomes a row of scores in that order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from mil_lower.converters.onnx_import.tabular import ML
from mil_lower.graph.phrases import first_few
from mil_lower.graph.types import Array

_NUMBERED_IN = {
    "LinearClassifier": "classlabels_ints",
    "SVMClassifier": "classlabels_ints",
    "TreeEnsembleClassifier": "classlabels_int64s",
}
_PASSING = ("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_MOST_SHOWN = 20


@dataclass
class Classes:
    """By output, the classes in order."""

    names: dict[str, Sequence[str]] = field(default_factory=dict)  # For strings, which are now numbers.
    maps: dict[str, Sequence[str] | Sequence[int]] = field(default_factory=dict)  # For maps, which are now scores.

    def as_array(self, output: str, found: Any) -> Array:
        """ONNX Runtime's result, as the package gives it."""
        if output in self.maps:
            return np.array([[row[key] for key in self.maps[output]] for row in found], np.float32)
        if output in self.names:
            return np.vectorize(list(self.names[output]).index, otypes=[np.int64])(found)  # type: ignore[no-any-return]
        return found  # type: ignore[no-any-return]

    def notes(self) -> list[str]:
        return [
            *(f"'{name}' counts from 0 in the classes {_shown(own)}." for name, own in self.names.items()),
            *(f"'{name}' has a column for each of the classes {_shown(own)}." for name, own in self.maps.items()),
        ]


def number_classes(graph: ir.Graph) -> Classes:
    """Changes the graph, so that names which only pass through to its outputs are numbers."""
    found = Classes()
    for node in graph:
        if node.domain != ML:
            continue
        strings, table = node.attributes.get("classlabels_strings"), node.inputs[0] if node.inputs else None
        names = strings.value if strings and strings.type is ir.AttributeType.STRINGS else ()
        if node.op_type == "ZipMap":
            numbers = node.attributes.get("classlabels_int64s")
            keys = names or (numbers.value if numbers else ())
            found.maps |= {value.name or "": keys for value in _passed_on(node) or () if value.is_graph_output()}
            continue
        tensor = table.const_value if table and node.op_type == "ArrayFeatureExtractor" else None
        if tensor is not None and tensor.dtype is ir.DataType.STRING and len(tensor.shape) == 1:
            names = [name.decode(errors="replace") for name in tensor.numpy().tolist()]
        if not names or (passed := _passed_on(node)) is None:
            continue
        if tensor is not None:
            node.replace_input_with(0, ir.Value(name=tensor.name, const_value=ir.tensor(np.arange(len(names)))))
        elif node.op_type in _NUMBERED_IN:
            del node.attributes["classlabels_strings"]
            node.attributes.add(ir.AttrInt64s(_NUMBERED_IN[node.op_type], range(len(names))))
        for value in passed:
            if (maker := value.producer()) and maker.op_type == "Cast":
                maker.attributes.add(ir.AttrInt64("to", ir.DataType.INT64))
            if value.is_graph_output():
                found.names[value.name or ""] = names
    return found


def _passed_on(node: ir.Node) -> list[ir.Value] | None:
    """The node's first result and all that is made of it. None if anything does more than move it."""
    values = list(node.outputs[:1])
    for value in values:
        for reader in value.consumers():
            keeps_strings = reader.op_type == "Cast" and reader.attributes.get_int("to") == ir.DataType.STRING
            if reader.op_type not in _PASSING and not keeps_strings:
                return None
            values += [output for output in reader.outputs if output not in values]
    return values


def _shown(classes: Sequence[str] | Sequence[int]) -> str:
    return first_few(list(map(repr, classes)), _MOST_SHOWN)
