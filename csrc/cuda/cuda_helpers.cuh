// Kernel launch, warp and block reductions, and vectorised memory access.
//
// The kernels use only the CUDA subset that tests/emulator implements, so that they also run on a
// CPU: raw pointers, static shared memory, full-warp intrinsics, and no <<<>>> syntax.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "common/backend.h"

namespace daod::cuda {

constexpr int kWarpSize = 32;
constexpr int kWarpsPerBlock = 8;
constexpr int kThreadsPerBlock = kWarpsPerBlock * kWarpSize;  // default block size
constexpr unsigned kFullMask = 0xffffffff;

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) {
    throw std::runtime_error(std::string("CUDA error in daod: ") + cudaGetErrorString(status));
  }
}

struct Grid {
  int64_t x, y = 1, z = 1;
};

// Launches `kernel` on the current stream. An empty grid is a no-op.
template <typename... Parameters, typename... Arguments>
void launch_kernel(void (*kernel)(Parameters...), Grid grid, int thread_count,
                   const KernelContext& context, const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  if (grid.x > INT32_MAX || maximum(grid.y, grid.z) > UINT16_MAX) {
    throw std::runtime_error(
        "Tensor too large: the CUDA grid exceeds 2^31 - 1 blocks in x or 65535 in y or z.");
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.x, grid.y, grid.z);
  config.blockDim = dim3(thread_count);
  config.stream = static_cast<cudaStream_t>(context.get_stream());
  check_cuda(cudaLaunchKernelEx(&config, kernel, arguments...));
}

__device__ __forceinline__ int get_thread_index() {
  return static_cast<int>(threadIdx.x);
}

__device__ __forceinline__ int get_lane_index() {
  return get_thread_index() % kWarpSize;
}

__device__ __forceinline__ int get_warp_index() {
  return get_thread_index() / kWarpSize;
}

__device__ __forceinline__ int64_t get_global_index() {
  return int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
}

// Butterfly all-reduce: every lane receives the result.
template <typename T, typename Combine>
__device__ __forceinline__ T warp_reduce(T value, const Combine& combine) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(kFullMask, value, distance));
  }
  return value;
}

template <typename T>
__device__ __forceinline__ T warp_reduce_sum(T value) {
  return warp_reduce(value, [](T a, T b) { return a + b; });
}

// Sums `value` over the block's warps, per lane and in a fixed order. Every thread receives the sum
// for its lane. Requires a block of kThreadsPerBlock threads.
template <typename T>
__device__ __forceinline__ T cross_warp_reduce_sum(T value) {
  __shared__ T values[kWarpsPerBlock][kWarpSize];
  values[get_warp_index()][get_lane_index()] = value;
  __syncthreads();
  T sum = 0;
#pragma unroll
  for (const auto& row : values) sum += row[get_lane_index()];
  __syncthreads();
  return sum;
}

// N contiguous elements, loaded and stored with one instruction and held as AccType<T>.
template <typename T, int N>
struct Pack {
  using AccT = AccType<T>;

  AccT values[N];

  static __device__ __forceinline__ Pack load(const T* source) {
    const AlignedStorage storage = *reinterpret_cast<const AlignedStorage*>(source);
    Pack pack;
#pragma unroll
    for (int n = 0; n < N; ++n) pack.values[n] = static_cast<AccT>(storage.values[n]);
    return pack;
  }

  __device__ __forceinline__ void store(T* destination) const {
    AlignedStorage storage;
#pragma unroll
    for (int n = 0; n < N; ++n) storage.values[n] = static_cast<T>(values[n]);
    *reinterpret_cast<AlignedStorage*>(destination) = storage;
  }

  // *this += weight * other. The FMA is explicit because the build disables contraction (see
  // box.h).
  template <typename Other>
  __device__ __forceinline__ void add_scaled(AccT weight, const Pack<Other, N>& other) {
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = std::fma(weight, other.values[n], values[n]);
  }

 private:
  struct alignas(sizeof(T) * N) AlignedStorage {
    T values[N];
  };
};

// Accumulates a call's pointers and strides to decide whether vectorised access is aligned.
class AlignmentChecker {
 public:
  static constexpr int kPackSize = 4;

  void add_pointer(const void* address) { address_bits_ |= reinterpret_cast<uintptr_t>(address); }
  void add_stride(int64_t elements) { stride_bits_ |= static_cast<uint64_t>(elements); }

  // Calls body.operator()<T, N>() with the element type T, and N = kPackSize if aligned, else 1.
  template <typename Body>
  void dispatch_dtype(DType dtype, const Body& body) const {
    daod::dispatch_dtype(dtype, [&]<typename T>(T) {
      if constexpr (!std::is_same_v<T, double>) {
        if (address_bits_ % (kPackSize * sizeof(float)) == 0 && stride_bits_ % kPackSize == 0) {
          return body.template operator()<T, kPackSize>();
        }
      }
      body.template operator()<T, 1>();
    });
  }

 private:
  uintptr_t address_bits_ = 0;
  uint64_t stride_bits_ = 0;
};

// ROI Align uses vectorised access if every feature map is channels-last and aligned.
inline AlignmentChecker get_alignment(const RoiAlignArgs& args) {
  AlignmentChecker alignment;
  alignment.add_stride(args.channels);
  for (int level = -1; level < args.level_count; ++level) {
    const FeatureMap& map = level < 0 ? args.pooled : args.levels[level];
    alignment.add_pointer(map.data);
    alignment.add_stride(map.image_stride | map.row_stride | map.column_stride);
    if (map.channel_stride != 1) alignment.add_stride(1);
  }
  return alignment;
}

}  // namespace daod::cuda
