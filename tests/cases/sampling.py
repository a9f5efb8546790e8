from mil_lower.graph.ops.sampling import affine_grid, deformed_columns, grid_sample
from tests.cases import Case
from tests.support import f32

IMAGE = f32([[[1, 2], [3, 4]]])

CASES = [
    Case("grid-sample", grid_sample, [IMAGE, f32([[[0, 0], [1, -0.5]]])], f32([[[2.5, 1]]]), flexible=True, most_ops=1),
    Case("grid-sample-nearest", lambda *v: grid_sample(*v, "nearest"), [IMAGE, f32([[[0.4, -0.4]]])], f32([[[2]]])),
    Case("affine-grid", lambda t: affine_grid(t, (1, 2)), [f32([[2, 0, 1], [0, 1, 3]])], f32([[[0, 3], [2, 3]]])),
    Case(
        "deformed-columns",
        lambda x, offsets: deformed_columns(x, offsets, (1,), 1, (1,), ((0, 0),), (1,)),
        [f32([[2, 4, 8]]), f32([[0.5, -1, 0.25]])],
        f32([[[3, 2, 6]]]),
    ),
]
