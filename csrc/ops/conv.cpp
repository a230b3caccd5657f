#include <torch/csrc/stable/ops.h>

#include "ops/call_context.h"

namespace daod::ops {
namespace {

// Validates an argument and returns its data in channels-last order, copying it if necessary.
const void* get_channels_last_data(CallContext& context, const char* name, const Tensor& tensor,
                                   ScalarType type, Shape shape) {
  context.check_tensor(name, tensor, type, shape);
  return context.get_dense_data(tensor, true);
}

// Returns the required type of all feature maps: bf16 if `input` is bf16, else fp32.
ScalarType get_feature_type(const Tensor& input) {
  return input.scalar_type() == ScalarType::BFloat16 ? ScalarType::BFloat16 : ScalarType::Float;
}

FeatureShape get_feature_shape(const Tensor& tensor) {
  return {tensor.size(2), tensor.size(3), tensor.size(1)};
}

// Checks that a regular convolution with this kernel, stride and padding maps `input` to `output`.
void check_geometry(const CallContext& context, const ConvShape& args, const FeatureShape& input,
                    const FeatureShape& output) {
  context.check_argument(args.stride > 0 && args.padding >= 0,
                         "stride must be positive, and padding must not be negative");
  context.check_argument(input.channels > 0 && output.channels > 0,
                         "channel counts must be positive");
  const auto is_consistent = [&](int64_t input_size, int64_t kernel_size, int64_t output_size) {
    const int64_t last_offset = input_size + 2 * args.padding - kernel_size;
    return input_size > 0 && kernel_size > 0 && last_offset >= 0 &&
           last_offset / args.stride + 1 == output_size;
  };
  context.check_argument(
      is_consistent(input.height, args.kernel_height, output.height) &&
          is_consistent(input.width, args.kernel_width, output.width),
      "the sizes of input and output are inconsistent with the kernel size, stride and padding");
}

}  // namespace

Tensor conv(const Tensor& input, const Tensor& weight, const OptionalTensor& scale,
            const OptionalTensor& bias, const OptionalTensor& residual, int64_t height,
            int64_t width, int64_t stride, int64_t padding, bool transposed, bool relu) {
  CallContext context("conv", input);
  const ScalarType type = get_feature_type(input);
  ConvArgs args{};
  args.transposed = transposed;
  args.relu = relu;
  args.input = get_channels_last_data(context, "input", input, type,
                                      {kAnySize, kAnySize, kAnySize, kAnySize});
  args.weight = static_cast<const float*>(
      get_channels_last_data(context, "weight", weight, ScalarType::Float,
                             {transposed ? input.size(1) : kAnySize,
                              transposed ? kAnySize : input.size(1), kAnySize, kAnySize}));
  const FeatureShape out{height, width, weight.size(transposed ? 1 : 0)};
  static_cast<ConvShape&>(args) = {input.size(0),
                                   get_feature_shape(input),
                                   out,
                                   weight.size(2),
                                   weight.size(3),
                                   stride,
                                   padding,
                                   context.get_feature_dtype("input", input)};
  check_geometry(context, args, transposed ? out : args.in, transposed ? args.in : out);
  args.scale = context.get_checked_data<float>("scale", scale, ScalarType::Float, {weight.size(0)});
  args.bias = context.get_checked_data<float>("bias", bias, ScalarType::Float, {out.channels});
  const Shape shape{args.batch_size, out.channels, height, width};
  if (residual) args.residual = get_channels_last_data(context, "residual", *residual, type, shape);

  Tensor output = context.empty(shape, type, true);
  args.output = get_mutable_data(output);
  get_backend().kernels->conv(args, context);
  return output;
}

std::tuple<Tensor, Tensor> conv_gradients(const Tensor& grad, const Tensor& input,
                                          const OptionalTensor& scale, int64_t kernel_height,
                                          int64_t kernel_width, int64_t stride, int64_t padding,
                                          bool bias) {
  CallContext context("conv_gradients", grad);
  const ScalarType type = get_feature_type(input);
  ConvGradientArgs args{};
  args.input = get_channels_last_data(context, "input", input, type,
                                      {kAnySize, kAnySize, kAnySize, kAnySize});
  args.grad = get_channels_last_data(context, "grad", grad, type,
                                     {input.size(0), kAnySize, kAnySize, kAnySize});
  static_cast<ConvShape&>(args) = {input.size(0),
                                   get_feature_shape(input),
                                   get_feature_shape(grad),
                                   kernel_height,
                                   kernel_width,
                                   stride,
                                   padding,
                                   context.get_feature_dtype("input", input)};
  check_geometry(context, args, args.in, args.out);
  args.scale =
      context.get_checked_data<float>("scale", scale, ScalarType::Float, {args.out.channels});

  const Tensor grad_weight = context.empty(
      {args.out.channels, args.in.channels, kernel_height, kernel_width}, ScalarType::Float, true);
  const Tensor grad_bias = context.empty({bias ? args.out.channels : 0}, ScalarType::Float);
  args.grad_weight = get_mutable_data<float>(grad_weight);
  args.grad_bias = bias ? get_mutable_data<float>(grad_bias) : nullptr;
  get_backend().kernels->conv_gradients(args, context);
  return {grad_weight, grad_bias};
}

}  // namespace daod::ops
