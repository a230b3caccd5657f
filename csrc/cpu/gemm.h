// A cache-blocked GEMM whose operands are packed one block at a time.
//
// A block of the right operand stays in L2 cache while strips of kBlockRows rows of the left
// operand stream through L1. The summation order depends only on the depth (the K dimension).
//
// A Problem has the members rows, columns, depth and output, and:
// - Operand: the element type that is packed into words.
// - kTransposed: true if a strip is [depth, kBlockRows], false if [kBlockRows, depth].
// - pack_left(rows, depth, strips): fills strips, kStripStride floats apart.
// - pack_right(depth, columns, panels): fills [depth, kPanelWidth] panels, kPanelStride apart.
// - get_row_offsets(rows, row_offsets): writes each row's offset in the output.
// - apply_epilogue(row, column, index, sum): maps a complete sum to output[index].
// - get_residual(): the output-shaped array that apply_epilogue reads, or null.
#pragma once

#include "cpu/microkernel.h"
#include "cpu/parallel.h"

namespace daod::DAOD_BACKEND {

constexpr int64_t kBlockDepth = 256;  // words
constexpr int64_t kBlockColumns = 256;
constexpr int64_t kPackedRows = 8 * kBlockRows;
constexpr int64_t kStripStride = kBlockRows * kBlockDepth;
constexpr int64_t kPanelStride = kBlockDepth * kPanelWidth + kCacheLineFloats;

struct Range {
  int64_t begin;
  int64_t size;
};

// Returns a multiple of `step` that splits `count` into equal blocks of at most about `limit`.
inline int64_t compute_block_size(int64_t count, int64_t limit, int64_t step) {
  return ceil_div(ceil_div(count, ceil_div(count, limit)), step) * step;
}

// Multiplies one strip by a block of panels, and writes or accumulates the output rows at
// `row_offsets`. If the output is bf16, fp32 partial sums are kept in `partial_sums`, [rows,
// kBlockColumns].
template <typename Problem>
[[gnu::noinline]] void multiply_strip(const Problem problem, const float* strip,
                                      const float* panels, const int64_t* row_offsets,
                                      float* partial_sums, Range rows, Range columns, Range depth) {
  using T = Problem::Operand;
  const auto get_partial_sum = [&](int64_t row, int64_t c) DAOD_ALWAYS_INLINE {
    if constexpr (std::is_same_v<decltype(problem.output), float*>) {
      return problem.output + row_offsets[row] + c;
    } else {
      return partial_sums + row * kBlockColumns + (c - columns.begin);
    }
  };
  const bool is_first = depth.begin == 0;
  const bool is_last = depth.begin + depth.size == problem.depth;
  const auto* residual = is_last ? problem.get_residual() : nullptr;
  for (int64_t processed = 0; processed < columns.size;
       processed += kPanelWidth, panels += kPanelStride) {
    const int64_t column = columns.begin + processed;
    for (int64_t row = 0; row < rows.size; ++row) {
      for (int64_t c = column; c < column + kPanelWidth; c += kCacheLineFloats) {
        if (is_last) prefetch(problem.output + row_offsets[row] + c);
        if (!is_first || !is_last) prefetch(get_partial_sum(row, c));
        if (residual != nullptr) prefetch(residual + row_offsets[row] + c);
      }
    }
    const auto sums = run_microkernel<T, kBlockRows, Problem::kTransposed ? 1 : kBlockDepth,
                                      Problem::kTransposed ? kBlockRows : 1>(
        strip, panels, ceil_div(depth.size, kValuesPerWord<T>), [](int64_t) {});
    const auto write = [&]<typename V>(int64_t row, int64_t c, V sum) DAOD_ALWAYS_INLINE {
      if (!is_first) sum += load<V>(get_partial_sum(row, c));
      if (!is_last) return store(get_partial_sum(row, c), sum);
      const int64_t index = row_offsets[row] + c;
      store_fast(problem.output + index, problem.apply_epilogue(rows.begin + row, c, index, sum));
    };
    if (rows.size == kBlockRows && processed + kPanelWidth <= columns.size) {
#pragma GCC unroll 12
      for (int64_t i = 0; i < 2 * kBlockRows; ++i) {
        write(i / 2, column + i % 2 * kFloatLanes, sums[i]);
      }
      continue;
    }
    std::array<float, kBlockRows * kPanelWidth> edge_tile;
    store_vectors(edge_tile.data(), kFloatLanes, sums);
    for (int64_t row = 0; row < rows.size; ++row) {
      for_each_vector<float>(
          minimum(kPanelWidth, columns.size - processed), [&]<typename V>(int64_t c) {
            write(row, column + c, load<V>(edge_tile.data() + row * kPanelWidth + c));
          });
    }
  }
}

template <typename Problem>
void multiply_block(const Problem& problem, Range rows, Range columns) {
  constexpr int64_t kWordValues = kValuesPerWord<typename Problem::Operand>;
  constexpr int64_t kPackedSize =
      kPackedRows * kBlockDepth + kBlockColumns / kPanelWidth * kPanelStride;
  constexpr bool kIsInPlace = std::is_same_v<decltype(problem.output), float*>;
  float* strips = get_thread_scratch(kPackedSize + (kIsInPlace ? 0 : rows.size * kBlockColumns));
  float* panels = strips + kPackedRows * kBlockDepth;
  std::array<int64_t, kPackedRows> row_offsets;
  const int64_t step =
      compute_block_size(maximum<int64_t>(problem.depth, 1), kBlockDepth * kWordValues,
                         kCacheLineFloats * kWordValues);
  for (int64_t d = 0; d == 0 || d < problem.depth; d += step) {
    const Range depth{d, minimum(step, problem.depth - d)};
    // The last panel's unused columns are discarded, but stale values could be slow denormals.
    if (columns.size % kPanelWidth != 0) {
      fill_zeros(panels + columns.size / kPanelWidth * kPanelStride,
                 step / kWordValues * kPanelWidth);
    }
    problem.pack_right(depth, columns, panels);
    for (int64_t processed = 0; processed < rows.size; processed += kPackedRows) {
      const Range row_block{rows.begin + processed, minimum(kPackedRows, rows.size - processed)};
      if (row_block.size % kBlockRows != 0) {
        fill_zeros(strips + row_block.size / kBlockRows * kStripStride, kStripStride);
      }
      problem.pack_left(row_block, depth, strips);
      problem.get_row_offsets(row_block, row_offsets.data());
      for (int64_t row = 0; row < row_block.size; row += kBlockRows) {
        multiply_strip(
            problem, strips + row * kBlockDepth, panels, row_offsets.data() + row,
            kIsInPlace ? nullptr : strips + kPackedSize + (processed + row) * kBlockColumns,
            {row_block.begin + row, minimum(kBlockRows, row_block.size - row)}, columns, depth);
      }
    }
  }
}

template <typename Problem>
void gemm(const Problem& problem) {
  if (problem.rows == 0) return;
  // Every block repacks its operands, so split only until the threads are evenly loaded.
  const int64_t thread_count = get_thread_count();
  int64_t row_blocks = ceil_div(problem.rows, 1536);
  int64_t column_blocks = ceil_div(problem.columns, kBlockColumns);
  while (row_blocks * column_blocks % thread_count != 0 &&
         row_blocks * column_blocks < 8 * thread_count) {
    ++(problem.rows / row_blocks >= problem.columns / column_blocks ? row_blocks : column_blocks);
  }
  const int64_t height = ceil_div(ceil_div(problem.rows, row_blocks), kBlockRows) * kBlockRows;
  const int64_t width =
      ceil_div(ceil_div(problem.columns, column_blocks), kPanelWidth) * kPanelWidth;
  column_blocks = ceil_div(problem.columns, width);
  const int64_t work = height * width * (problem.depth + 1) / kFloatLanes;
  parallel_for(ceil_div(problem.rows, height) * column_blocks, 1, work,
               [&](int64_t block, int64_t) {
                 const int64_t row = block / column_blocks * height;
                 const int64_t column = block % column_blocks * width;
                 multiply_block(problem, {row, minimum(height, problem.rows - row)},
                                {column, minimum(width, problem.columns - column)});
               });
}

}  // namespace daod::DAOD_BACKEND
