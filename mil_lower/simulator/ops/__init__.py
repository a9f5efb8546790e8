"""The kernels, one module for each family of ops. Importing this package registers them all."""

from mil_lower.simulator.ops import (  # noqa: F401
    activation,
    compression,
    control_flow,
    convolution,
    creation,
    detection,
    elementwise,
    indexing,
    linear,
    normalization,
    pooling,
    random,
    recurrent,
    reduction,
    resizing,
    shaping,
    slicing,
)
