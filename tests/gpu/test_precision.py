import torch
import torch.nn.functional as F

from daod import ops
from daod.runtime.device import autocast


def compute_relative_error(actual, expected):
    return float(((actual.double() - expected).norm() / expected.norm()).detach())


def test_fp32_convolutions_do_not_use_tf32():
    torch.manual_seed(0)
    images, weight = torch.randn(4, 64, 64, 64).cuda(), torch.randn(64, 64, 3, 3).cuda()
    with autocast(images.device, "fp32"):
        actual = ops.conv2d(images, weight)
    assert compute_relative_error(actual, F.conv2d(images.double(), weight.double())) < 1e-5
    assert torch.backends.cudnn.allow_tf32
