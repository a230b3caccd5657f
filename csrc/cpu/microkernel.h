// Register-blocked GEMM microkernels for operands that the caller has packed.
#pragma once

#include <vector>

#include "cpu/operand_packing.h"
#include "cpu/vector_array.h"

namespace daod::DAOD_BACKEND {

constexpr int64_t kFloatLanes = kLanes<float>;
constexpr int64_t kChunkSize = 64;                // row stride of the left operand
constexpr int64_t kPanelWidth = 2 * kFloatLanes;  // columns of the right operand and of the product
constexpr int64_t kBlockRows = 6;         // 12 accumulators and 3 operands fit in 16 registers
constexpr int64_t kCacheLineFloats = 16;  // floats

// Returns a thread-local buffer (a few MB) that persists between calls, to avoid page faults.
inline float* get_thread_scratch(int64_t float_count) {
  struct alignas(64) CacheLine {
    std::array<float, kCacheLineFloats> values;
  };
  thread_local std::vector<CacheLine> lines;
  lines.resize(maximum(std::ssize(lines), ceil_div(float_count, kCacheLineFloats)));
  return reinterpret_cast<float*>(lines.data());
}

DAOD_INLINE void prefetch(const void* address) {
  __builtin_prefetch(address, 0, 2);
}

// Returns left[kRows, depth] * right[depth, kPanelWidth] as two vectors per row. The operands are
// words of T. Calls on_step(i) at each depth index.
template <typename T, int64_t kRows, int64_t kRowStride, int64_t kDepthStride, typename OnStep>
DAOD_INLINE VecArray<2 * kRows> run_microkernel(const float* left, const float* right,
                                                int64_t depth, const OnStep& on_step) {
  VecArray<2 * kRows> sums{};
#pragma GCC unroll 4
  for (int64_t i = 0; i < depth; ++i) {
    const auto low = load<FloatVec>(right + i * kPanelWidth);
    const auto high = load<FloatVec>(right + i * kPanelWidth + kFloatLanes);
    on_step(i);
#pragma GCC unroll 6
    for (int64_t row = 0; row < kRows; ++row) {
      const auto factor = broadcast_word(left + row * kRowStride + i * kDepthStride);
      sums[2 * row] = accumulate_dot<T>(factor, low, sums[2 * row]);
      sums[2 * row + 1] = accumulate_dot<T>(factor, high, sums[2 * row + 1]);
    }
  }
  // Return a copy: with NRVO on `sums`, GCC stores it to memory in every iteration.
  VecArray<2 * kRows> result;
#pragma GCC unroll 12
  for (int64_t i = 0; i < 2 * kRows; ++i) result[i] = sums[i];
  return result;
}

// product[rows, kPanelWidth] = left[rows, depth] right[depth, kPanelWidth]
struct MatmulArgs {
  const float* left;
  const float* right;
  float* product;
  int64_t rows;
  int64_t depth;
  bool accumulate;         // add to `product` instead of overwriting it
  const float* next_left;  // rows * depth floats to prefetch
};

template <bool kTransposed, int64_t kRows>
DAOD_INLINE void multiply_rows(const MatmulArgs& args, int64_t first_row) {
  constexpr int64_t kRowStride = kTransposed ? 1 : kChunkSize;
  const float* prefetch_address = args.next_left + first_row * args.depth;
  auto sums = run_microkernel<float, kRows, kRowStride, kTransposed ? kChunkSize : 1>(
      args.left + first_row * kRowStride, args.right, args.depth,
      [&](int64_t i) DAOD_ALWAYS_INLINE { prefetch(prefetch_address + i * kRows); });
  // Add the previous product last: shorter summation chains have less rounding error.
  float* product = args.product + first_row * kPanelWidth;
  if (args.accumulate) {
#pragma GCC unroll 12
    for (int64_t i = 0; i < 2 * kRows; ++i) sums[i] += load<FloatVec>(product + i * kFloatLanes);
  }
#pragma GCC unroll 12
  for (int64_t i = 0; i < 2 * kRows; ++i) store(product + i * kFloatLanes, sums[i]);
}

// With kTransposed, `left` is stored as [depth, rows].
template <bool kTransposed>
[[gnu::noinline]] void multiply_panel(const MatmulArgs args) {
  int64_t row = 0;
  // Split 8 rows as 4 + 4, not 6 + 2: two rows have too few accumulators to hide FMA latency.
  for (; args.rows - row >= kBlockRows && args.rows - row != 8; row += kBlockRows) {
    multiply_rows<kTransposed, kBlockRows>(args, row);
  }
  for (; args.rows - row >= 4; row += 4) multiply_rows<kTransposed, 4>(args, row);
  for (; row < args.rows; ++row) multiply_rows<kTransposed, 1>(args, row);
}

}  // namespace daod::DAOD_BACKEND
