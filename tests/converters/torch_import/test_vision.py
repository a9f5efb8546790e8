"""torchvision's ops, declared here with its schemas and computed by plain PyTorch code."""

import numpy as np
import pytest

from tests.converters.torch_import.modules import check, noise, torch

pytestmark = pytest.mark.torch
nn, F = torch.nn, torch.nn.functional


def nms(boxes, scores, threshold):
    kept, areas = [], (boxes[:, 2:] - boxes[:, :2]).prod(1)
    for i in scores.argsort(descending=True).tolist():
        sides = torch.minimum(boxes[kept, 2:], boxes[i, 2:]) - torch.maximum(boxes[kept, :2], boxes[i, :2])
        shared = sides.relu().prod(1)
        if not (shared / (areas[kept] + areas[i] - shared) > threshold).any():
            kept.append(i)
    return torch.tensor(kept, dtype=torch.int64)


def sampled(x, rows, columns, padding):
    grid = torch.stack([columns / (x.shape[3] - 1), rows / (x.shape[2] - 1)], -1) * 2 - 1
    return F.grid_sample(x, grid, padding_mode=padding, align_corners=True)


def roi_align(x, rois, scale, height, width, ratio, aligned):
    """For a ratio above 0. A point more than one pixel outside the image counts as 0."""
    pooled = []
    for roi in rois:
        left, top, right, bottom = roi[1:] * scale - 0.5 * aligned
        rows = top + (torch.arange(height * ratio) + 0.5) * (bottom - top) / (height * ratio)
        columns = left + (torch.arange(width * ratio) + 0.5) * (right - left) / (width * ratio)
        grid = [axis[None] for axis in torch.meshgrid(rows, columns, indexing="ij")]
        inside = (grid[0] >= -1) & (grid[0] <= x.shape[2]) & (grid[1] >= -1) & (grid[1] <= x.shape[3])
        pooled.append(F.avg_pool2d(sampled(x[None, int(roi[0])], *grid, "border") * inside, ratio))
    return torch.cat(pooled)


def deform_conv2d(x, weight, offset, mask, bias, stride_h, stride_w, pad_h, pad_w, *rest):
    """Without dilation or groups."""
    total = bias[:, None, None]
    for tap, (i, j) in enumerate(np.ndindex(weight.shape[2:])):
        rows = torch.arange(offset.shape[2])[:, None] * stride_h - pad_h + i + offset[:, 2 * tap]
        columns = torch.arange(offset.shape[3]) * stride_w - pad_w + j + offset[:, 2 * tap + 1]
        read = sampled(x, rows, columns, "zeros") * mask[:, tap, None]
        total = total + torch.einsum("bchw,oc->bohw", read, weight[..., i, j])
    return total


@pytest.fixture(scope="module")
def vision():
    if hasattr(torch.ops.torchvision, "nms"):
        yield torch.ops.torchvision
        return
    library = torch.library.Library("torchvision", "FRAGMENT")

    def define(schema, compute, infer):
        name = library.define(f"{schema} -> Tensor")
        library.impl(name, compute, "CPU")
        torch.library.register_fake(f"torchvision::{name}", infer, lib=library)

    define(
        "nms(Tensor dets, Tensor scores, float iou_threshold)",
        nms,
        lambda boxes, *_: boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64),
    )
    define(
        "roi_align(Tensor input, Tensor rois, float spatial_scale, SymInt pooled_height, SymInt pooled_width, "
        "int sampling_ratio, bool aligned)",
        roi_align,
        lambda x, rois, scale, height, width, *_: x.new_empty(rois.shape[0], x.shape[1], height, width),
    )
    define(
        "deform_conv2d(Tensor input, Tensor weight, Tensor offset, Tensor mask, Tensor bias, SymInt stride_h, "
        "SymInt stride_w, SymInt pad_h, SymInt pad_w, SymInt dilation_h, SymInt dilation_w, SymInt groups, "
        "SymInt offset_groups, bool use_mask)",
        deform_conv2d,
        lambda x, weight, offset, *_: x.new_empty(x.shape[0], weight.shape[0], *offset.shape[2:]),
    )
    yield torch.ops.torchvision
    library._destroy()


def test_nms_of_the_boxes_over_a_score(vision, tmp_path):
    def function(boxes, scores):
        boxes, scores = boxes[scores > 0], scores[scores > 0]
        return boxes[vision.nms(boxes, scores, 0.3)]

    boxes = torch.cat([noise(12, 2), noise(12, 2) + 2], 1)
    check(function, tmp_path, (boxes, noise(12, seed=1)), (boxes, noise(12, seed=2)), (boxes, -torch.ones(12)))
    check(function, tmp_path, (boxes.roll(2, 1), noise(12, seed=1)))


def test_roi_align(vision, tmp_path):
    rois = torch.tensor([[1, 2, 3, 11, 9.5], [0, 1.5, 2, 6, 12]])
    check(lambda x, rois: vision.roi_align(x, rois, 0.5, 2, 3, 2, True), tmp_path, (noise(2, 3, 8, 7), rois))


def test_deform_conv2d(vision, tmp_path):
    def function(x, offset, mask):
        return vision.deform_conv2d(x, weight, offset, mask, bias, 2, 1, 1, 0, 1, 1, 1, 1, True)

    weight, bias = noise(4, 3, 3, 2), noise(4)
    check(function, tmp_path, (noise(1, 3, 6, 5), noise(1, 12, 3, 4), noise(1, 6, 3, 4).abs()))
