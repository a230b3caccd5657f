// The backward pass of a gradient reversal layer, fused with the sum of the two branch gradients.
#pragma once

#include "common/scalar.h"

namespace daod {

// result = grad_detector - coefficient * grad_domain, over `count` contiguous elements.
struct ReverseGradientArgs {
  DType dtype;
  int64_t count;
  const void* grad_detector;  // null for zeros
  const void* grad_domain;
  const void* coefficient;  // one AccType value in device memory
  void* result;
};

template <typename V, typename AccT>
DAOD_INLINE V combine_gradients(V grad_detector, V grad_domain, AccT coefficient) {
  return grad_detector - coefficient * grad_domain;
}

}  // namespace daod
