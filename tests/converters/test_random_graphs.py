"""Random graphs of several ops agree with ONNX Runtime. For a long run: RANDOM_GRAPHS=5000 RANDOM_SEED=1 pytest ..."""

import os

from hypothesis import HealthCheck, given, reject, seed, settings

from mil_lower.graph.errors import UnsupportedError
from tests.converters.random_graphs import examples
from tests.support import assert_matches_onnx_runtime


@seed(int(os.environ.get("RANDOM_SEED", "0")))
@settings(
    max_examples=int(os.environ.get("RANDOM_GRAPHS", "60")),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(examples())
def test_random_graphs(example):
    try:
        assert_matches_onnx_runtime(example.model, *example.feeds, dims=example.dims)
    except UnsupportedError as error:
        if "(rule A1): pin some" not in str(error):  # An output of high rank with too many flexible dims.
            raise
        reject()
