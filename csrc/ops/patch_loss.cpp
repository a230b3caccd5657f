#include "ops/call_context.h"

namespace daod::ops {
namespace {

// Validates and fills in the arguments shared by the forward and backward passes.
void fill_common_args(CallContext& context, const Tensor& hidden, const Tensor& weight,
                      const Tensor& domains, const OptionalTensor& sizes, bool channels_last,
                      PatchLossArgs& args) {
  args.dtype = context.get_feature_dtype("hidden", hidden);
  context.check_tensor("hidden", hidden, hidden.scalar_type(),
                       {kAnySize, kAnySize, kAnySize, kAnySize});
  args.batch_size = hidden.size(0);
  args.channels = hidden.size(1);
  args.height = hidden.size(2);
  args.width = hidden.size(3);
  // NCHW and NHWC coincide for one channel or one patch per image.
  args.is_nchw = !channels_last && args.channels > 1 && args.count_patches_per_image() > 1;
  args.hidden = context.get_dense_data(hidden, channels_last);
  args.weight = context.get_checked_data("weight", weight, get_acc_type(args.dtype),
                                         {kAnySize, args.channels});
  args.output_count = weight.size(0);
  context.check_argument(args.output_count > 0, "weight must have at least one row");
  args.domains =
      context.get_checked_data<int64_t>("domains", domains, ScalarType::Long, {args.batch_size});
  args.sizes =
      context.get_checked_data<int64_t>("sizes", sizes, ScalarType::Long, {args.batch_size, 2});
}

}  // namespace

std::tuple<Tensor, Tensor, Tensor, Tensor> patch_domain_loss(
    const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias, const Tensor& domains,
    const OptionalTensor& sizes, bool channels_last) {
  CallContext context("patch_domain_loss", hidden);
  PatchLossForwardArgs args{};
  fill_common_args(context, hidden, weight, domains, sizes, channels_last, args);
  const ScalarType acc_type = get_acc_type(args.dtype);
  args.bias = context.get_checked_data("bias", bias, acc_type, {args.output_count});

  const Tensor loss = context.empty({}, acc_type);
  const Tensor mean_probability = context.empty({args.batch_size, args.output_count}, acc_type);
  const Tensor probabilities =
      context.empty({args.batch_size, args.height, args.width, args.output_count}, acc_type);
  const Tensor valid_count = context.empty({}, ScalarType::Long);
  args.loss = get_mutable_data(loss);
  args.mean_probability = get_mutable_data(mean_probability);
  args.probabilities = get_mutable_data(probabilities);
  args.valid_count = get_mutable_data<int64_t>(valid_count);
  get_backend().kernels->patch_loss(args, context);
  return {loss, mean_probability, probabilities, valid_count};
}

std::tuple<Tensor, Tensor, Tensor> patch_domain_loss_backward(
    const Tensor& grad_loss, const Tensor& grad_mean_probability, const Tensor& hidden,
    const Tensor& weight, const Tensor& domains, const OptionalTensor& sizes,
    const Tensor& probabilities, const Tensor& valid_count, bool channels_last) {
  CallContext context("patch_domain_loss_backward", hidden);
  PatchLossBackwardArgs args{};
  fill_common_args(context, hidden, weight, domains, sizes, channels_last, args);
  const ScalarType acc_type = get_acc_type(args.dtype);
  args.grad_loss = context.get_checked_data("grad_loss", grad_loss, acc_type, {});
  args.grad_mean_probability =
      context.get_checked_data("grad_mean_probability", grad_mean_probability, acc_type,
                               {args.batch_size, args.output_count});
  args.probabilities = const_cast<void*>(
      context.get_checked_data("probabilities", probabilities, acc_type,
                               {args.batch_size, args.height, args.width, args.output_count}));
  args.valid_count = const_cast<int64_t*>(
      context.get_checked_data<int64_t>("valid_count", valid_count, ScalarType::Long, {}));

  const Tensor grad_hidden =
      context.empty(CallContext::get_shape(hidden), hidden.scalar_type(), channels_last);
  const Tensor grad_weight = context.empty({args.output_count, args.channels}, acc_type);
  const Tensor grad_bias = context.empty({args.output_count}, acc_type);
  args.grad_hidden = get_mutable_data(grad_hidden);
  args.grad_weight = get_mutable_data(grad_weight);
  args.grad_bias = get_mutable_data(grad_bias);
  get_backend().kernels->patch_loss_backward(args, context);
  return {grad_hidden, grad_weight, grad_bias};
}

}  // namespace daod::ops
