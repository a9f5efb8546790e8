from mil_lower import graph as g
from tests.cases import Case
from tests.support import f32

X = f32([[1, 2, 3, 4, 5]])

CASES = [
    Case(
        "conv",
        lambda x: g.conv(x, f32([[1, 10]]), f32(0.5), strides=[2], pads=[(1, 0)]),
        [X],
        f32([[10.5, 32.5, 54.5]]),
    ),
    Case(
        "conv-transpose",
        lambda x: g.conv_transpose(x[..., :2], f32([[1, 10, 100]]), strides=[2]),
        [X],
        f32([[1, 10, 102, 20, 200]]),
    ),
    Case("max-pool", lambda x: g.max_pool(-x, [2], pads=[(1, 0)], strides=[2]), [X], f32([[-1, -2, -4]])),
    Case("average-pool", lambda x: g.average_pool(x, [2], pads=[(1, 0)], strides=[2]), [X], f32([[0.5, 2.5, 4.5]])),
]
