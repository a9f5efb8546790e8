import numpy as np

from mil_lower.graph.ops.detection import roi_align, roi_pool, suppress_overlaps
from tests.cases import Case
from tests.support import f32, i32

REGION = [np.arange(9, dtype=np.float32).reshape(1, 1, 3, 3), f32([0, 0, 2, 1]), i32(0)]
BOXES = f32([[0, 0, 2, 2], [0, 0, 2, 3], [5, 5, 6, 6]])

CASES = [
    Case("roi-align", lambda *region: roi_align(*region, (1, 2), 0, 1, False), REGION, f32([[[2, 3]]])),
    Case("roi-pool", lambda *region: roi_pool(*region, (1, 2)), REGION, f32([[[4, 5]]])),
    Case(
        "suppress-overlaps",
        lambda boxes, scores: suppress_overlaps(boxes, scores, np.int32(3), 0.5, 0.0, 3, False),
        [BOXES, f32([[0.8, 0.9, 0.1]])],
        (i32([0, 0, 1], [0, 0, 2], [0, 0, 0]), np.int32(2)),
    ),
]
