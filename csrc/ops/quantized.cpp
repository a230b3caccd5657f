#include "ops/call_context.h"

namespace daod::ops {
namespace {

// Validates `tensor`, and copies it unless its last two dimensions are dense.
TokenView get_token_view(CallContext& context, const char* name, const Tensor& tensor,
                         Shape shape) {
  context.check_tensor(name, tensor, ScalarType::Float, shape);
  const auto strides = tensor.strides();
  if (strides[3] == 1 && strides[2] == tensor.size(3)) {
    return {static_cast<const float*>(tensor.const_data_ptr()), strides[0], strides[1]};
  }
  const int64_t token_stride = tensor.size(2) * tensor.size(3);
  return {static_cast<const float*>(context.get_dense_data(tensor, false)),
          tensor.size(1) * token_stride, token_stride};
}

bool is_valid_depth(int64_t depth) {
  return depth > 0 && depth <= kMaxQuantizedDepth;
}

}  // namespace

std::tuple<Tensor, Tensor> quantize_weight(const Tensor& weight) {
  CallContext context("quantize_weight", weight);
  QuantizeWeightArgs args{};
  args.weight =
      context.get_checked_data<float>("weight", weight, ScalarType::Float, {kAnySize, kAnySize});
  args.out_channels = weight.size(0);
  args.depth = weight.size(1);
  context.check_argument(args.out_channels > 0 && is_valid_depth(args.depth),
                         "weight must have at least one row, and 1 to 2^20 columns");

  const int64_t column_count = pad_column_count(args.out_channels);
  const Tensor words = context.empty(
      {column_count / kQuantizedPanelWidth, ceil_div(args.depth, 2), kQuantizedPanelWidth},
      ScalarType::Int);
  const Tensor scales = context.empty({column_count}, ScalarType::Float);
  args.words = get_mutable_data<int32_t>(words);
  args.scales = get_mutable_data<float>(scales);
  get_backend().kernels->quantize_weight(args, context);
  return {words, scales};
}

Tensor quantized_conv(const Tensor& input, const Tensor& words, const Tensor& scales,
                      const Tensor& bias, const OptionalTensor& residual, int64_t kernel_size,
                      int64_t stride, int64_t padding, std::optional<double> norm_epsilon,
                      int64_t activation) {
  CallContext context("quantized_conv", input);
  QuantizedConvArgs args{};
  args.input = context.get_checked_data<float>("input", input, ScalarType::Float,
                                               {kAnySize, kAnySize, kAnySize, kAnySize});
  args.bias = context.get_checked_data<float>("bias", bias, ScalarType::Float, {kAnySize});
  const FeatureShape in{input.size(1), input.size(2), input.size(3)};
  context.check_argument(stride > 0 && padding >= 0,
                         "stride must be positive, and padding must not be negative");
  context.check_argument(
      kernel_size > 0 && kernel_size <= minimum(in.height, in.width) + 2 * padding,
      "kernel_size must be positive and at most the size of the padded input");
  const int64_t depth = kernel_size * kernel_size * in.channels;
  context.check_argument(is_valid_depth(depth), "the fan-in must be from 1 to 2^20");
  context.check_argument(bias.size(0) > 0, "bias must not be empty");
  context.check_argument(activation >= 0 && activation <= static_cast<int>(Activation::kGelu),
                         "activation must be 0 (none), 1 (ReLU) or 2 (GELU)");

  const auto get_output_size = [&](int64_t size) {
    return (size + 2 * padding - kernel_size) / stride + 1;
  };
  const FeatureShape out{get_output_size(in.height), get_output_size(in.width), bias.size(0)};
  static_cast<ConvShape&>(args) = {input.size(0), in,     out,     kernel_size,
                                   kernel_size,   stride, padding, DType::kFloat};
  args.activation = static_cast<Activation>(activation);
  args.normalize = norm_epsilon.has_value();
  args.epsilon = static_cast<float>(norm_epsilon.value_or(0));
  const int64_t column_count = pad_column_count(out.channels);
  args.words = context.get_checked_data<int32_t>(
      "words", words, ScalarType::Int,
      {column_count / kQuantizedPanelWidth, ceil_div(depth, 2), kQuantizedPanelWidth});
  args.scales =
      context.get_checked_data<float>("scales", scales, ScalarType::Float, {column_count});
  const Shape shape{args.batch_size, out.height, out.width, out.channels};
  args.residual = context.get_checked_data<float>("residual", residual, ScalarType::Float, shape);

  Tensor output = context.empty(shape, ScalarType::Float);
  args.output = get_mutable_data<float>(output);
  get_backend().kernels->quantized_conv(args, context);
  return output;
}

Tensor quantized_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                           const OptionalTensor& key_bias, double scale) {
  CallContext context("quantized_attention", query);
  QuantizedAttentionArgs args{};
  args.query = get_token_view(context, "query", query, {kAnySize, kAnySize, kAnySize, kAnySize});
  args.batch_size = query.size(0);
  args.query_count = query.size(1);
  args.head_count = query.size(2);
  args.head_size = query.size(3);
  args.key = get_token_view(context, "key", key,
                            {args.batch_size, kAnySize, args.head_count, args.head_size});
  args.key_count = key.size(1);
  args.value = get_token_view(context, "value", value,
                              {args.batch_size, args.key_count, args.head_count, args.head_size});
  context.check_argument(is_valid_depth(args.key_count) && is_valid_depth(args.head_size),
                         "the key count and the head size must be from 1 to 2^20");
  args.key_bias = context.get_checked_data<float>("key_bias", key_bias, ScalarType::Float,
                                                  {args.batch_size, args.key_count});
  args.scale = static_cast<float>(scale);

  Tensor output = context.empty(CallContext::get_shape(query), ScalarType::Float);
  args.output = get_mutable_data<float>(output);
  get_backend().kernels->quantized_attention(args, context);
  return output;
}

}  // namespace daod::ops
