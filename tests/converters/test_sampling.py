import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.converters.single_node import agree, agree_on_images, ints, model_of, quick
from tests.support import noise


@settings(quick, max_examples=2 * quick.max_examples)
@given(
    st.data(),
    st.sampled_from([("nearest", 2), ("linear", 2), ("cubic", 2), ("nearest", 3), ("linear", 3)]),
    st.sampled_from(["zeros", "border", "reflection"]),
    st.integers(0, 1),
    st.sampled_from(["fp32", "fp16"]),
)
def test_grid_sample(data, kind, padding, align_corners, precision):
    mode, rank = kind
    x = noise(2, 3, *data.draw(ints(2, 5, rank)))
    grid = (noise(2, *data.draw(ints(2, 4, rank)), rank) * 1.5).astype(np.float16).astype(np.float32)
    attrs = {"mode": mode, "padding_mode": padding, "align_corners": align_corners}
    agree_on_images(data.draw, "GridSample", x, feeds={"grid": grid}, options={"precision": precision}, **attrs)


def test_bilinear_sampling_is_one_op():
    feeds = {"x": noise(2, 3, 4, 5), "grid": noise(2, 6, 7, 2)}
    assert agree(model_of("GridSample", feeds, opset=16, mode="bilinear"), feeds).ops == 1


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("space", [(3, 4), (2, 3, 4)])
def test_affine_grid(space, align_corners):
    feeds, size = {"theta": noise(2, len(space), len(space) + 1)}, {"size": np.array([2, 1, *space])}
    agree(model_of("AffineGrid", feeds, constants=size, opset=20, align_corners=align_corners), feeds)
