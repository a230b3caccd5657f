// Declarations and shared helpers of the Winograd and direct convolutions.
#pragma once

#include "common/kernels.h"
#include "cpu/operand_packing.h"

namespace daod::DAOD_BACKEND {

// Winograd requires a 3x3 kernel, stride 1, and channel counts divisible by this value (two AVX-512
// vectors). Both algorithms require batch_size > 0.
constexpr int64_t kWinogradChannelStep = 32;

void winograd_conv(const ConvArgs& args);
void winograd_weight_gradient(const ConvGradientArgs& args, KernelContext& context);
void direct_conv(const ConvArgs& args);
void direct_weight_gradient(const ConvGradientArgs& args);

// Calls body.operator()<T>() with the element type T of the feature maps.
template <typename Body>
void dispatch_feature_type(const ConvShape& args, const Body& body) {
  args.dtype == DType::kFloat ? body.template operator()<float>()
                              : body.template operator()<BFloat16>();
}

template <typename V>
DAOD_INLINE V load_or_default(const float* values, int64_t index, float default_value) {
  return values == nullptr ? broadcast<V>(default_value) : load<V>(values + index);
}

// Adds the residual to `sum`, the biased value of output[index], and applies the ReLU, which
// propagates NaN.
template <typename T, typename V>
DAOD_INLINE V apply_residual_relu(const ConvArgs& args, int64_t index, V sum) {
  if (args.residual != nullptr) sum += load<V>(static_cast<const T*>(args.residual) + index);
  return args.relu ? relu(sum) : sum;
}

}  // namespace daod::DAOD_BACKEND
