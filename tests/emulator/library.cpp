// Loading a test library replaces the ops' CPU kernels with its own.
#include "ops/ops.h"

namespace daod {

namespace DAOD_BACKEND {
extern const KernelTable kKernels;
}

ops::Backend ops::get_backend() {
  return {.kernels = &DAOD_BACKEND::kKernels, .nms_needs_order = true};
}

}  // namespace daod

STABLE_TORCH_LIBRARY_IMPL(daod, CPU, library) {
  daod::ops::register_kernels(library);
#ifdef DAOD_VECTOR_BYTES
  library.impl("conv", TORCH_BOX(&daod::ops::conv));
  library.impl("conv_gradients", TORCH_BOX(&daod::ops::conv_gradients));
  library.impl("quantize_weight", TORCH_BOX(&daod::ops::quantize_weight));
  library.impl("quantized_conv", TORCH_BOX(&daod::ops::quantized_conv));
  library.impl("quantized_attention", TORCH_BOX(&daod::ops::quantized_attention));
#endif
}
