import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.converters.single_node import PRECISIONS, agree, model_of, quick
from tests.support import noise


@quick
@given(
    st.sampled_from(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]),
    st.sampled_from([(), (3,), (2, 3)]),
    st.sampled_from(["none", "sum", "mean"]),
    st.sampled_from([None, 1, -100]),
    st.booleans(),
    PRECISIONS,
)
def test_losses(op_type, space, reduction, ignored, weighted, options):
    feeds = []
    for n in (2, 5):
        labels = np.resize([0, 1 if ignored is None else ignored, 3, 2, 1], (n, *space))
        feeds.append({"x": -abs(noise(n, 4, *space)), "labels": labels} | ({"w": abs(noise(4))} if weighted else {}))
    flexible = {"x": ["n", 4, *space], "labels": ["n", *space]}
    model = model_of(op_type, feeds[0], flexible=flexible, opset=13, reduction=reduction, ignore_index=ignored)
    agree(model, *feeds, **options)
