import numpy as np
import pytest

from mil_lower.graph.weights import Weight
from mil_lower.precision.halving import halved


@pytest.mark.parametrize("extremes", [[], [65519, 65520, 1e30, np.inf]])
def test_a_weight_is_rounded_as_numpy_rounds_it(extremes):
    numbers = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (numbers[:-1] + numbers[1:]) / 2
    x = np.concatenate([numbers, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [1e-45, 1e-30, *extremes]])
    x = np.stack([x, -x]).astype(np.float32)
    with np.errstate(over="ignore"):
        want = x.astype(np.float16)
    np.testing.assert_array_equal(halved(Weight.of(x), checked=False).load().view(np.uint16), want.view(np.uint16))


def test_a_transposed_weight_keeps_its_order():
    x = np.random.default_rng(0).standard_normal((700, 1100), np.float32).T
    weight = Weight(x.dtype, x.shape, "transposed", lambda: x)
    np.testing.assert_array_equal(halved(weight, checked=True).load(), x.astype(np.float16))
