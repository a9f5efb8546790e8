"""Random stacks of the ops that stream, against their result for the whole clip."""

import re
from functools import reduce

import numpy as np
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from mil_lower.graph.errors import Error
from mil_lower.graph.streaming.driver import stream
from tests.graph.streaming.stacks import STACKS, graph_of, noise, streamed, whole


def least_chunk(graph, chunk=1):
    """As the errors for chunks that are too small give it."""
    try:
        return stream(graph, "t", chunk)[1].chunk
    except Error as error:
        if not (advice := re.search(r"(use a multiple|Use a chunk) of (\d+)", str(error))):
            raise
        assert int(advice[2]) > chunk
        return least_chunk(graph, int(advice[2]))


@settings(phases=[Phase.generate])  # Shrinking a failure would take minutes.
@given(STACKS, st.integers(1, 3), st.integers(0, 11))
def test_a_stream_gives_the_whole_clips_result_from_its_first_step_to_its_last(layers, multiple, more):
    graph = graph_of(lambda x: reduce(lambda x, layer: layer(x), layers, x))
    least = least_chunk(graph)
    assume(least <= 24)
    x = noise(24 * least + 24 + more)
    want = whole(graph, x)
    np.testing.assert_allclose(streamed(graph, least * multiple, x), want, rtol=1e-3, atol=1e-3)
