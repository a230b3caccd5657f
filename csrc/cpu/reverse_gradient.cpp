#include "common/backend.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"

namespace daod::DAOD_BACKEND {

void reverse_gradient(const ReverseGradientArgs& args, KernelContext& /*context*/) {
  dispatch_dtype(args.dtype, [&]<typename T>(T) {
    using AccT = AccType<T>;
    parallel_for(args.count, 1 << 15, 1, [&](int64_t begin, int64_t end) {
      const auto* grad_detector = static_cast<const T*>(args.grad_detector);
      const auto* grad_domain = static_cast<const T*>(args.grad_domain);
      const AccT coefficient = *static_cast<const AccT*>(args.coefficient);
      auto* result = static_cast<T*>(args.result);
      for_each_vector<AccT>(end - begin, [=]<typename V>(int64_t offset) {
        const int64_t i = begin + offset;
        const V detector_value = grad_detector == nullptr ? V{} : load<V>(grad_detector + i);
        store(result + i, combine_gradients(detector_value, load<V>(grad_domain + i), coefficient));
      });
    });
  });
}

}  // namespace daod::DAOD_BACKEND
