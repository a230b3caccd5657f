"""Benchmarks each public op against torchvision or eager PyTorch, on a GPU if there is one."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torchvision.models.detection._utils import Matcher

from benchmarks.reference_training import GradientReversal
from daod import ops

LAYOUTS = {"nhwc": torch.channels_last, "nchw": torch.contiguous_format}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@pytest.fixture(autouse=True)
def _set_seed():
    torch.manual_seed(0)


def make_random_boxes(count, size, device):
    """Returns boxes inside an image, with log-uniform sizes from 16 px to half its height."""
    limits = torch.tensor(size[::-1])
    sizes = 16 * (size[0] / 32) ** torch.rand(count, 1) * 2 ** (torch.rand(count, 2) - 0.5)
    corners = torch.rand(count, 2) * (limits - sizes)
    return torch.cat([corners, corners + sizes], 1).to(device)


def make_proposals(count, size, device):
    """Returns boxes of which half cluster around 20 objects, like RPN proposals."""
    boxes = make_random_boxes(count, size, "cpu")
    gt_boxes = boxes[torch.randint(20, (count // 2,))]
    sizes = (gt_boxes[:, 2:] - gt_boxes[:, :2]).repeat(1, 2)
    boxes[: count // 2] = gt_boxes + 0.1 * sizes * torch.randn_like(gt_boxes)
    return boxes.to(device)


class PoolingConfig(NamedTuple):
    batch_size: int
    channels: int
    size: tuple[int, int]
    strides: tuple[int, ...]
    roi_count: int  # per image
    output_size: int = 7
    sampling_ratio: int = 2


POOLING_CONFIGS = {
    "vgg16": PoolingConfig(1, 512, (496, 992), (16,), 256),
    "p2": PoolingConfig(1, 256, (500, 1000), (4,), 512),
    "r50fpn": PoolingConfig(2, 256, (512, 1024), (4, 8, 16, 32), 512),
    "r18fpn": PoolingConfig(4, 64, (256, 352), (4, 8, 16), 128),
    "adaptive": PoolingConfig(1, 256, (512, 1024), (8,), 128, sampling_ratio=-1),
    "3channels": PoolingConfig(1, 3, (512, 1024), (4,), 256),
    "1roi": PoolingConfig(1, 256, (500, 1000), (4,), 1),
    "1roi_tiny": PoolingConfig(1, 8, (128, 128), (8,), 1),
}
POOLING_CASES = [
    *((name, layout, "fp32") for layout in LAYOUTS for name in POOLING_CONFIGS),
    ("r50fpn", "nhwc", "bf16"),
]


def make_poolers(name, layout, dtype, device):
    """Returns the features, and functions that pool them with daod and with torchvision."""
    batch_size, channels, size, strides, roi_count, output_size, sampling_ratio = POOLING_CONFIGS[
        name
    ]
    features = [
        torch.randn(batch_size, channels, size[0] // stride, size[1] // stride)
        .to(device, DTYPES[dtype], memory_format=LAYOUTS[layout])
        .requires_grad_()
        for stride in strides
    ]
    boxes = [make_random_boxes(roi_count, size, device) for _ in range(batch_size)]
    scales = [1 / stride for stride in strides]
    if len(strides) == 1:
        arguments = features[0], F.pad(boxes[0], (1, 0)), output_size, scales[0], sampling_ratio
        return (
            features,
            lambda: ops.roi_align(*arguments),
            lambda: torchvision.ops.roi_align(*arguments),
        )

    names = [str(stride) for stride in strides]
    pyramid = torchvision.ops.MultiScaleRoIAlign(names, output_size, sampling_ratio)

    def run_torchvision():  # torchvision has no bf16 kernel, and casts like this under autocast.
        maps = {key: level.float() for key, level in zip(names, features, strict=True)}
        return pyramid(maps, boxes, [size] * batch_size)

    return (
        features,
        lambda: ops.multiscale_roi_align(features, boxes, output_size, scales, sampling_ratio),
        run_torchvision,
    )


@pytest.mark.parametrize(("name", "layout", "dtype"), POOLING_CASES)
def test_roi_align_forward(compare, device, name, layout, dtype):
    _, run_daod, run_torchvision = make_poolers(name, layout, dtype, device)
    compare(run_daod, torchvision=run_torchvision, traffic=2 * run_daod().nbytes)


@pytest.mark.parametrize(("name", "layout", "dtype"), POOLING_CASES)
def test_roi_align_backward(compare, device, name, layout, dtype):
    features, run_daod, run_torchvision = make_poolers(name, layout, dtype, device)

    def make_backward(pooled):  # The gradient has the memory format of each library's own output.
        grad = torch.randn_like(pooled)
        return lambda: torch.autograd.grad(
            pooled, features, grad, retain_graph=True, allow_unused=True
        )

    pooled = run_daod()
    traffic = pooled.nbytes + sum(level.nbytes for level in features)
    compare(make_backward(pooled), torchvision=make_backward(run_torchvision()), traffic=traffic)


@pytest.mark.parametrize("count", [1, 100, 2000, 12000])
def test_nms(compare, device, count):
    boxes = make_proposals(max(count, 20), (512, 1024), device)[:count]
    arguments = boxes, torch.rand(count, device=device), 0.7
    compare(lambda: ops.nms(*arguments), torchvision=lambda: torchvision.ops.nms(*arguments))


@pytest.mark.parametrize(
    ("count", "group_count", "iou_threshold", "max_output", "candidate_fraction"),
    [(10000, 5, 0.7, 2000, 1.0), (90000, 90, 0.5, 100, 0.02)],
    ids=["rpn", "detections"],
)
def test_segmented_nms(
    compare, device, count, group_count, iou_threshold, max_output, candidate_fraction
):
    boxes = torch.stack([make_proposals(count, (512, 1024), device) for _ in range(2)])
    scores = torch.rand(2, count, device=device)
    labels = torch.randint(group_count, (2, count), device=device)

    def run_torchvision():
        kept = []
        for image in range(2):
            candidates = torch.where(scores[image] > 1 - candidate_fraction)[0]
            arguments = (tensor[image][candidates] for tensor in (boxes, scores, labels))
            kept.append(torchvision.ops.batched_nms(*arguments, iou_threshold)[:max_output])
        return kept

    compare(
        lambda: ops.segmented_nms(
            boxes, scores, labels, iou_threshold, max_output, 1 - candidate_fraction
        ),
        torchvision=run_torchvision,
    )


@pytest.mark.parametrize("count", [2000, 125000])
def test_match_boxes(compare, device, count):
    boxes, gt_boxes = (make_random_boxes(n, (512, 1024), device) for n in (count, 30))
    labels = torch.ones(1, 30, dtype=torch.int64, device=device)
    matcher = Matcher(0.7, 0.3, allow_low_quality_matches=True)
    compare(
        lambda: ops.match_boxes(boxes, gt_boxes[None], labels, 0.3, 0.7, True),
        torchvision=lambda: matcher(torchvision.ops.box_iou(gt_boxes, boxes)),
        traffic=24 * count,
    )


def compute_eager_domain_loss(features, weight, bias, domains):
    hidden = GradientReversal.apply(features, 0.1).relu()
    logits = F.conv2d(hidden, weight[:, :, None, None].to(hidden), bias.to(hidden)).float()
    targets = domains[:, None, None].expand_as(logits[:, 0])
    if len(weight) == 1:
        loss = F.binary_cross_entropy_with_logits(logits[:, 0], targets.float())
        return features.view_as(features), loss, logits.sigmoid().mean((2, 3))
    loss = F.cross_entropy(logits, targets)
    return features.view_as(features), loss, logits.softmax(1).mean((2, 3))


def compute_fused_domain_loss(features, weight, bias, domains):
    detector, hidden = ops.grad_fork(features, 0.1)
    return detector, *ops.patch_domain_loss(hidden, weight, bias, domains)


DISCRIMINATORS = {
    "vgg16": ((2, 512, 37, 75), 1),
    "p2": ((2, 256, 128, 256), 1),
    "5way": ((5, 512, 37, 75), 5),
    "r18fpn": ((4, 64, 64, 88), 1),
    "instances": ((512, 1024, 1, 1), 1),
}


@pytest.mark.parametrize(
    ("name", "layout", "dtype"),
    [
        *((name, "nhwc", "fp32") for name in DISCRIMINATORS),
        ("vgg16", "nchw", "fp32"),
        ("p2", "nhwc", "bf16"),
    ],
)
def test_reversal_and_domain_loss(compare, device, name, layout, dtype):
    """Times forward and backward, including the sum with the detector's gradient."""
    shape, output_count = DISCRIMINATORS[name]
    features = torch.randn(shape).to(device, DTYPES[dtype], memory_format=LAYOUTS[layout])
    weight = torch.randn(output_count, shape[1], device=device) / shape[1] ** 0.5
    inputs = [x.requires_grad_() for x in (features, weight, weight.new_zeros(output_count))]
    domains = torch.arange(shape[0], device=device) % max(output_count, 2)
    grads = [torch.randn_like(x) for x in compute_fused_domain_loss(*inputs, domains)]

    def make_step(loss):
        return lambda: torch.autograd.grad(loss(*inputs, domains), inputs, grads)

    torch.compiler.reset()
    compare(
        make_step(compute_fused_domain_loss),
        eager=make_step(compute_eager_domain_loss),
        compiled=make_step(torch.compile(compute_eager_domain_loss, dynamic=False)),
        traffic=6 * features.nbytes,
    )
