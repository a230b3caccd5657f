import torch

FEATURE_DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = [torch.channels_last, torch.contiguous_format]


def format_test_id(value):
    return str(value).removeprefix("torch.")


def make_random_boxes(count, extent=100.0, max_size=60.0):
    """Returns valid boxes with centres in [0, extent], so some cross that image's border."""
    centres = torch.rand(count, 2) * extent
    sizes = 0.5 + torch.rand(count, 2) * max_size
    return torch.cat([centres - sizes / 2, centres + sizes / 2], 1)


def assert_close_within_rounding(actual, expected):
    """Asserts that `actual` equals the higher-precision `expected` within its dtype's rounding."""
    rtol = max(torch.finfo(actual.dtype).eps, 1e-5 if actual.dtype == torch.float32 else 1e-12)
    scale = float(expected.detach().abs().max()) if expected.numel() else 0.0
    atol = scale * (1e-12 if actual.dtype == torch.float64 else 2e-5)
    atol += torch.finfo(actual.dtype).tiny * torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.cpu().double(), expected.double(), rtol=rtol, atol=atol)


def assert_equal(actual, expected):
    """Asserts that tensors, or sequences of tensors, are exactly equal, ignoring their devices."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False, equal_nan=True)
