// A stub of the CUDA runtime header, with which a host compiler builds the kernels for the CPU.
// scheduler.cpp executes them.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the names are CUDA's.

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // Blocks run one at a time.

struct dim3 {
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) noexcept : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// Returns false, without running, for a launch configuration that CUDA would reject.
bool run_grid(dim3 grid, dim3 block, void (*thread)(const void*), const void* state);

// Block barrier. Returns the number of threads whose `vote` is true.
int sync_block(bool vote);

// Warp barrier. Returns every lane's value. As on a GPU, it implies no memory ordering.
const uint64_t* sync_warp(unsigned mask, uint64_t value);

}  // namespace emulator

inline void __syncthreads() {
  emulator::sync_block(false);
}

inline int __syncthreads_count(bool vote) {
  return emulator::sync_block(vote);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const uint64_t* votes = emulator::sync_warp(mask, vote ? 1 : 0);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= votes[lane] << lane;
  return bits;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::sync_warp(mask, bits)[(threadIdx.x % 32) ^ distance];
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline int __popc(unsigned bits) {
  return std::popcount(bits);
}

inline int __popcll(uint64_t bits) {
  return std::popcount(bits);
}

inline int __float_as_int(float value) {
  return std::bit_cast<int>(value);
}

template <typename T>
T atomicOr(T* address, T value) {
  return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}

// Fibers switch only at barriers, so the load and the store are atomic together.
template <typename T>
T atomicMax(T* address, T value) {
  const T old = __atomic_load_n(address, __ATOMIC_RELAXED);
  __atomic_store_n(address, value > old ? value : old, __ATOMIC_RELAXED);
  return old;
}

enum cudaError_t : uint8_t { cudaSuccess, cudaErrorInvalidConfiguration };
using cudaStream_t = void*;

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream = nullptr;
};

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaSuccess ? "no error" : "invalid configuration argument";
}

inline cudaError_t cudaMemsetAsync(void* address, int byte, size_t count, cudaStream_t /*stream*/) {
  std::memset(address, byte, count);
  return cudaSuccess;
}

template <typename... Parameters, typename... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               const Arguments&... arguments) {
  const auto call = [&] { kernel(arguments...); };
  const auto thread = [](const void* state) { (*static_cast<decltype(&call)>(state))(); };
  return emulator::run_grid(config->gridDim, config->blockDim, thread, &call)
             ? cudaSuccess
             : cudaErrorInvalidConfiguration;
}

// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
