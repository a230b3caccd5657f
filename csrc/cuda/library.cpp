// libdaod_cuda registers the ops' CUDA kernels when loaded. It is separate from daod._C because it
// links libtorch_cuda, which CPU builds of torch lack.
#include "common/backend.h"
#include "ops/ops.h"

namespace daod::ops {

Backend get_backend() {
  const auto get_current_stream = [](int32_t device_index) {
    void* stream = nullptr;
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(device_index, &stream));
    return stream;
  };
  return {.kernels = &cuda::kKernels,
          .nms_needs_order = true,
          .get_current_stream = get_current_stream};
}

}  // namespace daod::ops

STABLE_TORCH_LIBRARY_IMPL(daod, CUDA, library) {
  daod::ops::register_kernels(library);
}
