"""torchvision's ops."""

from __future__ import annotations

import math

from mil_lower.converters.torch_import.registry import ImportRules
from mil_lower.converters.torch_import.rules.operands import typed
from mil_lower.graph import dims, ops
from mil_lower.graph.constants import as_dim, constant
from mil_lower.graph.core import Value
from mil_lower.graph.ops import detection, sampling
from mil_lower.graph.types import FLOAT32, INT32, INT64

RULES = ImportRules()


@RULES.imports("nms", namespace="torchvision")
def nms(dets: Value, scores: Value, iou_threshold: float) -> Value:
    count = scores.shape[0]
    if count == 0:
        return ops.zeros((0,), INT64)
    limit, overlap, least = typed(count, INT32), typed(iou_threshold, dets.dtype), constant(-math.inf, scores.dtype)
    # To torchvision, a box whose corners are in the wrong order overlaps nothing.
    dets = ops.concatenate([dets[:, :2], ops.maximum(dets[:, :2], dets[:, 2:])], 1)
    rows, kept = detection.suppress_overlaps(dets[None], scores[None, None], limit, overlap, least, count, False)
    return ops.narrow(rows[:, 2], 0, 0, as_dim(kept, 0, min(dims.bounds(count)[1], dims.UNBOUNDED)))


@RULES.imports("roi_align", namespace="torchvision")
def roi_align(
    x: Value,
    rois: Value,
    spatial_scale: float,
    pooled_height: int,
    pooled_width: int,
    sampling_ratio: int,
    aligned: bool,
) -> Value:
    boxes, images = ops.cast(rois[:, 1:], FLOAT32) * spatial_scale, ops.cast(rois[:, 0], INT32)
    boxes, least_extent = (boxes - 0.5, -math.inf) if aligned else (boxes, 1.0)
    size = (pooled_height, pooled_width)
    return detection.roi_align(x, boxes, images, size, max(sampling_ratio, 0), least_extent, False)


@RULES.imports("roi_pool", namespace="torchvision")
def roi_pool(x: Value, rois: Value, spatial_scale: float, pooled_height: int, pooled_width: int) -> tuple[Value, None]:
    boxes, images = ops.cast(rois[:, 1:], FLOAT32) * spatial_scale, ops.cast(rois[:, 0], INT32)
    return detection.roi_pool(x, boxes, images, (pooled_height, pooled_width)), None


@RULES.imports("deform_conv2d", namespace="torchvision")
def deform_conv2d(
    x: Value,
    weight: Value,
    offset: Value,
    mask: Value,
    bias: Value,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Value:
    window = ops.window_attrs(x, (stride_h, stride_w), [(pad_h, pad_h), (pad_w, pad_w)], (dilation_h, dilation_w))
    return sampling.deform_conv(x, weight, offset, bias, mask if use_mask else None, groups, offset_groups, window)
