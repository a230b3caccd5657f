#include "cuda/cuda_helpers.cuh"

namespace daod::cuda {
namespace {

template <typename T, int N>
__global__ void __launch_bounds__(kThreadsPerBlock)
    reverse_gradient_kernel(const __grid_constant__ ReverseGradientArgs args) {
  const int64_t i = get_global_index() * N;
  if (i >= args.count) return;
  const auto coefficient = *static_cast<const AccType<T>*>(args.coefficient);
  const auto grad_domain = Pack<T, N>::load(static_cast<const T*>(args.grad_domain) + i);
  Pack<T, N> result{};
  if (args.grad_detector != nullptr) {
    result = Pack<T, N>::load(static_cast<const T*>(args.grad_detector) + i);
  }
#pragma unroll
  for (int n = 0; n < N; ++n) {
    result.values[n] = combine_gradients(result.values[n], grad_domain.values[n], coefficient);
  }
  result.store(static_cast<T*>(args.result) + i);
}

}  // namespace

void reverse_gradient(const ReverseGradientArgs& args, KernelContext& context) {
  AlignmentChecker alignment;
  alignment.add_pointer(args.grad_detector);
  alignment.add_pointer(args.grad_domain);
  alignment.add_pointer(args.result);
  alignment.add_stride(args.count);
  alignment.dispatch_dtype(args.dtype, [&]<typename T, int N>() {
    launch_kernel(reverse_gradient_kernel<T, N>, {ceil_div(args.count / N, kThreadsPerBlock)},
                  kThreadsPerBlock, context, args);
  });
}

}  // namespace daod::cuda
