import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mil_lower.graph.errors import InvalidError
from tests.converters.single_node import agree, agree_on_images, ints, model_of, quick
from tests.support import converted, f32, noise


@quick
@given(st.data(), st.integers(3, 5), st.sampled_from(["constant", "reflect", "edge", "wrap"]), st.booleans())
def test_pad(data, rank, mode, integers):
    x = noise(*data.draw(ints(5, 6, rank)))
    x = (x * 100).astype(np.int32) if integers else x
    constants = {"pads": np.array(data.draw(ints(-1, 2, 2 * rank)))}
    value = {"value": np.array(7, x.dtype)}
    feeds, constants = (value, constants) if data.draw(st.booleans()) else ({}, constants | value)
    agree_on_images(data.draw, "Pad", x, feeds=feeds, constants=constants, order=["x", "pads", "value"], mode=mode)


def test_pads_as_attributes():
    feeds = {"x": noise(2, 3)}
    agree(model_of("Pad", feeds, opset=9, pads=[0, 2, 1, -1], value=1.5), feeds)


@pytest.mark.parametrize("mode", ["constant", "reflect", "edge"])
def test_pads_given_at_run_time(mode):
    feeds = [{"x": noise(4, 5), "pads": np.array(pads)} for pads in ([0, 2, 1, 0], [1, -1, 0, 2], [0, 0, 0, 0])]
    agree(model_of("Pad", feeds[0], mode=mode), *feeds)


def test_cutting_more_than_there_is():
    with pytest.raises(InvalidError, match="cut off more"):
        converted(model_of("Pad", {"x": f32(1, 2)}, constants={"pads": np.array([-2, -1])}))
