#include "ops/call_context.h"

namespace daod::ops {

Tensor reverse_gradient(const OptionalTensor& grad_detector, const Tensor& grad_domain,
                        const Tensor& coefficient) {
  CallContext context("reverse_gradient", grad_domain);
  ReverseGradientArgs args{};
  args.dtype = context.get_feature_dtype("domain", grad_domain);
  args.count = grad_domain.numel();
  args.coefficient =
      context.get_checked_data("coefficient", coefficient, get_acc_type(args.dtype), {});
  if (grad_detector) {
    context.check_tensor("detector", *grad_detector, grad_domain.scalar_type(),
                         CallContext::get_shape(grad_domain));
  }

  Tensor result = context.empty_like(grad_detector.value_or(grad_domain));
  args.grad_detector = grad_detector ? context.get_data_like(*grad_detector, result) : nullptr;
  args.grad_domain = context.get_data_like(grad_domain, result);
  args.result = get_mutable_data(result);
  get_backend().kernels->reverse_gradient(args, context);
  return result;
}

}  // namespace daod::ops
