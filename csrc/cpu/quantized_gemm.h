// Quantization to int16, and the GEMM microkernel with int32 accumulators.
//
// Each row of the left operand and each column of the right operand is scaled to the L2 norm
// kQuantizedNorm. By the Cauchy-Schwarz inequality, no value overflows int16 and no partial sum
// overflows int32. Integer sums are exact, so results do not depend on the blocking.
#pragma once

#include <cmath>
#include <functional>

#include "common/quantized.h"
#include "cpu/activations.h"
#include "cpu/microkernel.h"

namespace daod::DAOD_BACKEND {

// Rounding adds at most sqrt(kMaxQuantizedDepth) / 2 = 512 to the norm.
constexpr float kQuantizedNorm = 32000;
// Norms are clamped to this. Below it, squares underflow and the computed norm is too small.
constexpr float kMinNorm = 1e-15F;

static_assert(kQuantizedColumnStep % kPanelWidth == 0);

// A strip holds kBlockRows rows of the left operand, as [chunks, kBlockRows, kFloatLanes] words, so
// that the microkernel reads it sequentially. Row r starts at word r * kFloatLanes.
constexpr int64_t kStripChunkWords = kBlockRows * kFloatLanes;

inline int64_t get_strip_size(int64_t depth) {
  return ceil_div(depth, 2 * kFloatLanes) * kStripChunkWords;
}

// Returns the quantization step of a vector, or NaN if `squared_norm` is not finite.
DAOD_INLINE float compute_scale(float squared_norm) {
  return maximum(kMinNorm, std::sqrt(squared_norm)) * (1 / kQuantizedNorm) + 0 * squared_norm;
}

// Reduces the lanes of `value` with `combine` as a binary tree, which has a lower latency than a
// sequential loop.
template <int kDistance = kFloatLanes / 2, typename Combine>
DAOD_INLINE float reduce_lanes(FloatVec value, const Combine& combine) {
  if constexpr (kDistance == 0) {
    return value[0];
  } else {
    const auto swapped = [&]<int... kLane>(std::integer_sequence<int, kLane...>)
                             DAOD_ALWAYS_INLINE {
                               return __builtin_shufflevector(value, value, (kLane ^ kDistance)...);
                             }(std::make_integer_sequence<int, kFloatLanes>{});
    return reduce_lanes<kDistance / 2>(combine(value, swapped), combine);
  }
}

// Returns the sum of term(value) over `count` values.
template <typename Term>
DAOD_INLINE float sum_terms(const float* values, int64_t count, const Term& term) {
  VecArray<4> sums{};
  int64_t i = 0;
  for (; i + 4 * kFloatLanes <= count; i += 4 * kFloatLanes) {
#pragma GCC unroll 4
    for (int64_t j = 0; j < 4; ++j) sums[j] += term(load<FloatVec>(values + i + j * kFloatLanes));
  }
  FloatVec vector_sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (; i + kFloatLanes <= count; i += kFloatLanes) vector_sum += term(load<FloatVec>(values + i));
  float sum = reduce_lanes(vector_sum, std::plus{});
  for (; i < count; ++i) sum += term(values[i]);
  return sum;
}

// Rounds `value` to the nearest integer. Only the low 16 bits of each lane are valid.
DAOD_INLINE UInt32Vec round_to_int16(FloatVec value) {
  return std::bit_cast<UInt32Vec>(value + kRoundingOffset);
}

// Rounds two vectors, and returns their concatenation as int16 values.
DAOD_INLINE IntVec pack_int16(FloatVec low, FloatVec high) {
#if DAOD_VECTOR_BYTES == 32
  const __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high));
  return std::bit_cast<IntVec>(_mm256_permute4x64_epi64(packed, 0b11011000));
#else
  const UInt16Vec halves[] = {__builtin_convertvector(round_to_int16(low), UInt16Vec),
                              __builtin_convertvector(round_to_int16(high), UInt16Vec)};
  return load_bytes<IntVec>(halves);
#endif
}

// Writes round((values - mean) / scale) to the row of a strip that starts at `words`.
DAOD_INLINE void write_words(const float* values, int64_t count, float mean, float scale,
                             int32_t* words) {
  const float factor = 1 / scale;
  const auto quantize_vectors = [&](const float* source) DAOD_ALWAYS_INLINE {
    return pack_int16((load<FloatVec>(source) - mean) * factor,
                      (load<FloatVec>(source + kFloatLanes) - mean) * factor);
  };
  int64_t i = 0;
  for (; i + kPanelWidth <= count; i += kPanelWidth, words += kStripChunkWords) {
    store(words, quantize_vectors(values + i));
  }
  if (i == count) return;
  std::array<float, kPanelWidth> tail;
  tail.fill(mean);
  std::memcpy(tail.data(), values + i, (count - i) * sizeof(float));
  store(words, quantize_vectors(tail.data()));
}

// Quantizes `values - mean` to the row of a strip that starts at `words`, and returns the scale.
inline float quantize_row(const float* values, int64_t count, int32_t* words, float mean = 0) {
  const float scale = compute_scale(sum_terms(values, count, [&](auto value) DAOD_ALWAYS_INLINE {
    return (value - mean) * (value - mean);
  }));
  write_words(values, count, mean, scale, words);
  return scale;
}

// Returns the offset of a column's first word in a packed matrix of `word_count` words per column.
DAOD_INLINE int64_t get_column_offset(int64_t column, int64_t word_count) {
  const int64_t lane = column % kQuantizedPanelWidth;
  return (column - lane) * word_count + lane;
}

// Packs the transpose of source[column_count, depth], whose rows are `stride` floats apart, and
// fills the padding columns with zeros. `strip` is a buffer of get_strip_size(depth) words.
inline void pack_transposed(const float* source, int64_t stride, int64_t column_count,
                            int64_t depth, int32_t* strip, int32_t* words, float* scales) {
  const int64_t word_count = ceil_div(depth, 2);
  for (int64_t column = 0; column < pad_column_count(column_count); ++column) {
    if (column == column_count) fill_zeros(strip, get_strip_size(depth));
    scales[column] =
        column < column_count ? quantize_row(source + column * stride, depth, strip) : 0;
    int32_t* destination = words + get_column_offset(column, word_count);
    for (int64_t i = 0; i < word_count; i += kFloatLanes) {
#pragma GCC unroll 16
      for (int64_t j = 0; j < kFloatLanes; ++j) {
        if (i + j == word_count) break;
        destination[(i + j) * kQuantizedPanelWidth] = strip[i * kBlockRows + j];
      }
    }
  }
}

// Adds the dot products of the int16 pair `word` with the pairs of `low` and `high` to their sums.
DAOD_INLINE void accumulate_pairs(const int32_t& word, IntVec low, IntVec high, IntVec& low_sums,
                                  IntVec& high_sums) {
#if defined(__AVX512VNNI__)
  asm("vpdpwssd %3, %2, %0\n\tvpdpwssd %4, %2, %1"
      : "+&v"(low_sums), "+v"(high_sums)
      : "v"(IntVec{} + word), "v"(low), "v"(high));
#elif defined(__AVX2__)
  // With intrinsics, GCC reorders the additions and spills the accumulators. Unlike vpbroadcastd,
  // vbroadcastss needs only a load port on AMD CPUs.
  IntVec first;
  IntVec second;
  asm("vbroadcastss %4, %3\n\t"
      "vpmaddwd %5, %3, %2\n\t"
      "vpmaddwd %6, %3, %3\n\t"
      "vpaddd %2, %0, %0\n\t"
      "vpaddd %3, %1, %1"
      : "+v"(low_sums), "+v"(high_sums), "=&v"(first), "=&v"(second)
      : "m"(word), "v"(low), "v"(high));
#else
  const auto multiply = [&](IntVec pairs) {
    return (pairs << 16 >> 16) * static_cast<int16_t>(word) + (pairs >> 16) * (word >> 16);
  };
  low_sums += multiply(low);
  high_sums += multiply(high);
#endif
}

// Writes the unscaled product of `strip` and kPanelWidth columns of the packed matrix `right`, from
// `column`, to product[kBlockRows, kPanelWidth], whose rows are `product_stride` floats apart.
// Prefetches one cache line of `upcoming` per chunk of the strip.
[[gnu::noinline]] inline void multiply_quantized(const int32_t* strip, const int32_t* right,
                                                 int64_t word_count, int64_t column, float* product,
                                                 int64_t product_stride, const int32_t* upcoming) {
  right += get_column_offset(column, word_count);
  const int64_t high_offset = get_column_offset(kFloatLanes, word_count);
  IntVec sums[2 * kBlockRows]{};
  const auto accumulate_word = [&](int64_t i) DAOD_ALWAYS_INLINE {
    const auto low = load<IntVec>(right + i * kQuantizedPanelWidth);
    const auto high = load<IntVec>(right + i * kQuantizedPanelWidth + high_offset);
#pragma GCC unroll 6
    for (int64_t row = 0; row < kBlockRows; ++row) {
      accumulate_pairs(strip[row * kFloatLanes + i], low, high, sums[2 * row], sums[2 * row + 1]);
    }
  };
  for (; word_count >= kFloatLanes; word_count -= kFloatLanes) {
#pragma GCC unroll 16
    for (int64_t i = 0; i < kFloatLanes; ++i) {
      if (i * kCacheLineFloats < kStripChunkWords) {
        __builtin_prefetch(strip + 3 * kStripChunkWords + i * kCacheLineFloats);
      }
      accumulate_word(i);
    }
    strip += kStripChunkWords;
    prefetch(upcoming);
    upcoming += kCacheLineFloats;
    right += kFloatLanes * kQuantizedPanelWidth;
  }
  for (int64_t i = 0; i < word_count; ++i) accumulate_word(i);
#pragma GCC unroll 12
  for (int64_t i = 0; i < 2 * kBlockRows; ++i) {
    store(product + i / 2 * product_stride + i % 2 * kFloatLanes,
          __builtin_convertvector(sums[i], FloatVec));
  }
}

DAOD_INLINE void prefetch_row(const float* values, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLineFloats) prefetch(values + i);
}

// Loads min(count, kFloatLanes) values. The other lanes are 0.
DAOD_INLINE FloatVec load_partial(const float* source, int64_t count) {
  if (count >= kFloatLanes) [[likely]]
    return load<FloatVec>(source);
  std::array<float, kFloatLanes> values{};
  std::memcpy(values.data(), source, count * sizeof(float));
  return load<FloatVec>(values.data());
}

// Stores the first min(count, kFloatLanes) lanes.
DAOD_INLINE void store_partial(float* destination, FloatVec value, int64_t count) {
  if (count >= kFloatLanes) [[likely]]
    return store(destination, value);
  const FloatVec copy = value;
  std::memcpy(destination, &copy, count * sizeof(float));
}

// Divides the thread's scratch memory into arrays of `sizes` 4-byte elements, aligned to cache
// lines.
template <size_t kCount>
std::array<void*, kCount> partition_scratch(const std::array<int64_t, kCount>& sizes) {
  std::array<int64_t, kCount + 1> offsets{};
  for (size_t i = 0; i < kCount; ++i) {
    offsets[i + 1] = offsets[i] + ceil_div(sizes[i], kCacheLineFloats) * kCacheLineFloats;
  }
  float* scratch = get_thread_scratch(offsets.back());
  std::array<void*, kCount> arrays;
  for (size_t i = 0; i < kCount; ++i) arrays[i] = scratch + offsets[i];
  return arrays;
}

}  // namespace daod::DAOD_BACKEND
