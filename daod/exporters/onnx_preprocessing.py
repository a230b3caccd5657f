"""The start of every exported graph: the resizing and padding of `daod predict`, in ONNX Script.

It reproduces Pillow's bilinear resize. ONNX's antialiased Resize rounds up to 1 in 150 values
differently, which can move an IoU across the NMS threshold, and few runtimes implement it. One
exception remains: Pillow 13 runs the vertical pass first when it downscales an image whose height
exceeds twice its width, so some values of such an image differ by 1.

The graph has no float64 tensor and no uint8 tensor but its input, as TensorRT requires. Pixel sums
are float32 and stay below 2**24, since OpenVINO's integer arithmetic is not exact above that.
"""

# ONNX Script compiles annotations into tensor types, so these functions have none.
# mypy: allow-untyped-defs

from onnx import TensorProto
from onnxscript import script

from daod.exporters.onnx_ops import op
from daod.utils.geometry import PAD_MULTIPLE

_POWERS_OF_TWO = [1 << exponent for exponent in range(24)]
_DIGIT_BASE = 2048.0  # Pillow's weights have 22 fractional bits, which are two such digits


@script(default_opset=op)
def _round_down_to_power_of_two(values):
    powers = op.Constant(value_ints=_POWERS_OF_TWO)
    is_below = powers <= op.Unsqueeze(values, [1])
    return op.ReduceMax(op.Where(is_below, powers, 1), [1], keepdims=0)


@script(default_opset=op)
def _scale_lengths(lengths, numerator, denominator):
    """Return Python's `int(length * (numerator / denominator))`, in integer arithmetic.

    That is the exact quotient rounded down, except that an integer quotient loses 1 if the float64
    ratio was rounded down by enough to make the product round to a smaller float64.
    """
    quotients = lengths * numerator / denominator
    is_integer = op.Equal(quotients * denominator, lengths * numerator)
    # dividend / divisor is the ratio's significand, in [1, 2).
    dividend = numerator * _round_down_to_power_of_two((denominator * 2 - 1) / numerator)
    divisor = denominator * _round_down_to_power_of_two(numerator / denominator)
    # The remainder after the 52 fractional bits of a float64.
    remainder = dividend * 16 % divisor * 256 % divisor * 256 % divisor * 256 % divisor
    remainder = remainder * 256 % divisor * 256 % divisor * 256 % divisor
    is_rounded_down = remainder * 2 < divisor
    half_ulps = _round_down_to_power_of_two(quotients - 1) * dividend
    exceeds_half_ulp = quotients * remainder * 2 > half_ulps
    is_decremented = op.And(is_integer, op.And(is_rounded_down, exceeds_half_ulp))
    return op.Where(is_decremented, quotients - 1, quotients)


@script(default_opset=op)
def _compute_resized_size(original_size, size, max_size):
    """Compute `geometry.compute_resized_size`."""
    short_side = op.ReduceMin(original_size)
    long_side = op.ReduceMax(original_size)
    is_too_long = size * long_side > max_size * short_side
    numerator = op.Where(is_too_long, max_size, size)
    denominator = op.Where(is_too_long, long_side, short_side)
    return op.Max(_scale_lengths(original_size, numerator, denominator), 1)


@script(default_opset=op)
def _resize_rows(pixels, output_length):
    """Resample axis 0 of `pixels` with a triangle filter, and round as Pillow does."""
    input_length = op.Gather(op.Shape(pixels), 0)
    # Positions are integers in units of 1 / (2 * output_length) input pixels.
    step = output_length * 2
    support = op.Max(input_length, output_length) * 2
    centres = op.Unsqueeze(op.Range(1, step, 2) * input_length, [1])
    first_taps = op.Max(centres - support + output_length, 0) / step
    taps = first_taps + op.Range(0, (support * 2 + step - 1) / step, 1)  # [output_length, T]
    distances = op.Abs(taps * step + output_length - centres)
    heights = op.Where(taps < input_length, op.Max(support - distances, 0), 0)

    heights = op.Unsqueeze(op.Cast(heights, to=TensorProto.FLOAT), [1])
    totals = op.ReduceSum(heights, [2])
    high_digits = op.Floor(heights * _DIGIT_BASE / totals)
    remainders = heights * _DIGIT_BASE - high_digits * totals
    low_digits = op.Floor(remainders * _DIGIT_BASE / totals + 0.5)

    values = op.Gather(op.Flatten(pixels), op.Min(taps, input_length - 1))
    carries = op.Floor(op.MatMul(low_digits, values) / _DIGIT_BASE)
    resized = op.Floor((op.MatMul(high_digits, values) + carries) / _DIGIT_BASE + 0.5)
    shape = op.Concat(op.Unsqueeze(output_length, [0]), op.Shape(pixels, start=1), axis=0)
    return op.Reshape(resized, shape)


@script(default_opset=op)
def preprocess_images(image, size, max_size):
    """Resize and pad `image`, which is uint8 [H, W, 3] or [B, H, W, 3].

    Returns:
        The arguments of `Detector.predict_batch`, with the images as blocks [B, 3, rows, 32,
        columns, 32], from which the tracer knows that their sides are multiples of 32.
    """
    original_size = op.Shape(image, start=-3, end=-1)
    resized_size = _compute_resized_size(original_size, size, max_size)
    batch_shape = op.Concat(op.Constant(value_ints=[-1]), op.Shape(image, start=-3), axis=0)
    pixels = op.Reshape(op.Cast(image, to=TensorProto.FLOAT), batch_shape)
    columns = _resize_rows(op.Transpose(pixels, perm=[2, 0, 3, 1]), op.Gather(resized_size, 1))
    rows = _resize_rows(op.Transpose(columns, perm=[3, 1, 2, 0]), op.Gather(resized_size, 0))
    images = op.Transpose(rows, perm=[1, 2, 0, 3]) / 255.0

    grid_size = (resized_size + PAD_MULTIPLE - 1) / PAD_MULTIPLE
    padding = grid_size * PAD_MULTIPLE - resized_size
    pads = op.Concat(op.Constant(value_ints=[0, 0, 0, 0, 0, 0]), padding, axis=0)
    block_side = op.Constant(value_ints=[PAD_MULTIPLE])
    batch_and_channels = op.Shape(images, end=2)
    blocks_shape = op.Concat(
        batch_and_channels, grid_size[:1], block_side, grid_size[1:], block_side, axis=0
    )
    sizes_shape = op.Concat(op.Shape(pixels, end=1), op.Constant(value_ints=[2]), axis=0)
    blocks = op.Reshape(op.Pad(images, pads), blocks_shape)
    image_sizes = op.Expand(resized_size, sizes_shape)
    original_sizes = op.Expand(original_size, sizes_shape)
    return blocks, image_sizes, original_sizes
