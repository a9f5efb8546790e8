"""The graph of one of a decoder's functions, around a traced model."""

from __future__ import annotations

import numpy as np

from mil_lower.converters.decoder import Decoder, DecoderFunction
from mil_lower.converters.hub.causal.storage import KeysAndValues, Layout, RecurrentState
from mil_lower.converters.torch_import.tracer import Tracer
from mil_lower.graph import ops
from mil_lower.graph.constants import constant
from mil_lower.graph.core import Origin, Value, located
from mil_lower.graph.function import Graph
from mil_lower.graph.types import FLOAT32, INT32, INT64


def build_function(
    forward: Tracer, layout: Layout, decoder: Decoder, function: DecoderFunction
) -> tuple[Graph, list[Value]]:
    """With the new keys of each layer. `forward` traces a `Forward`."""
    graph, count = Graph(function.name), function.tokens
    ids, position = graph.input("input_ids", INT32, (1, count)), graph.input("position", INT32, (1,))
    cache, state = KeysAndValues(graph, decoder, function, layout.newest_last), RecurrentState(graph, layout.pieces)
    marks_padding = decoder.recurrent and count > 1
    with located(Origin("Inputs", "inputs")):
        real = ops.cast(ids >= 0, FLOAT32) if marks_padding else constant(np.ones((1, count)))
        # Padding may lie past the context, and so past the end of a table of positions (rule B16).
        positions = ops.minimum(ops.arange(count) + position, decoder.context - 1)
        inputs = {
            "input_ids": ops.cast(ops.maximum(ids, 0) if marks_padding else ids, INT64),
            "position": ops.cast(ops.reshape(position, ()), INT64),
            "position_ids": ops.cast(ops.reshape(positions, (1, count)), INT64),
            "slots": cache.mask(),
            "real": real,
        }
    outputs = forward(inputs | state.read(), cache.rules)
    if function.logits:
        with located(Origin("Outputs", "logits")):
            logits = ops.cast(outputs["logits"], FLOAT32)
            graph.output("logits", logits * real[..., None] if marks_padding else logits)
    cache.finish()
    state.write(outputs)
    if not graph.outputs:  # Core ML needs one.
        with located(Origin("Add", "next_position")):
            graph.output("next_position", position + count)
    return graph, cache.keys
