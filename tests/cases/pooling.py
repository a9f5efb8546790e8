from mil_lower.graph import ops
from tests.cases import Case
from tests.support import f32, i32

X = f32([[3, -4, 12, 12, 5]])
WINDOW = {"kernel": [2], "strides": [2], "pads": [(0, 1)], "dilations": [1]}

CASES = [
    Case("average-inside", lambda x: ops.average_pool_inside(x, **WINDOW), [X], f32([[-0.5, 12, 5]]), most_ops=1),
    Case("dilated-max-pool", lambda x: ops.max_pool(-x, [2], dilations=[3], pads=[(0, 1)]), [X], f32([[-3, 4, -12]])),
    Case("max-pool-places", lambda x: ops.max_pool_places(x, **WINDOW), [X], i32([[0, 2, 4]]), flexible=True),
    Case("lp-pool", lambda x: ops.lp_pool(x * 100, 2, **WINDOW), [X], f32([[500, 1200 * 2**0.5, 500]])),
    Case("global-lp-pool", lambda x: ops.global_lp_pool(x, 1), [X], f32([[36]])),
]
