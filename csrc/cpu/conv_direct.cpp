// Convolution of any shape, and its gradients, as an implicit GEMM with the im2col matrix.
#include "cpu/conv.h"
#include "cpu/gemm.h"

namespace daod::DAOD_BACKEND {
namespace {

// Sliding windows along one axis: `count` windows of `size` pixels, `stride` apart from `start`.
struct SlidingWindows {
  int64_t count;
  int64_t size;
  int64_t stride;
  int64_t start;
};

// Copies with the widest fixed-size memcpy that fits. The last copy may overlap the previous one.
template <typename T, int64_t kStep = kFloatLanes * kValuesPerWord<T>>
DAOD_INLINE void copy_elements(const T* source, int64_t count, T* destination) {
  const auto copy_block = [&](int64_t offset) DAOD_ALWAYS_INLINE {
    std::memcpy(static_cast<void*>(destination + offset), source + offset, kStep * sizeof(T));
  };
  if (count >= kStep) {
    for (int64_t i = 0; i < count - kStep; i += kStep) copy_block(i);
    copy_block(count - kStep);
  } else if constexpr (kStep > 1) {
    copy_elements<T, kStep / 2>(source, count, destination);
  }
}

// The implicit im2col matrix: one row per sliding window, with zeros for the padding.
template <typename T>
struct Im2Col {
  int64_t get_row_count() const { return batch_size * vertical.count * horizontal.count; }
  int64_t get_column_count() const { return vertical.size * horizontal.size * shape.channels; }

  // Calls body(i, image, y, x) with the window coordinates of each row in `row_range`.
  template <typename Body>
  DAOD_INLINE void for_each_window(Range row_range, const Body& body) const {
    int64_t x = row_range.begin % horizontal.count;
    int64_t y = row_range.begin / horizontal.count % vertical.count;
    int64_t image = row_range.begin / horizontal.count / vertical.count;
    for (int64_t i = 0; i < row_range.size; ++i) {
      body(i, image, y, x);
      if (++x < horizontal.count) continue;
      x = 0;
      if (++y < vertical.count) continue;
      y = 0;
      ++image;
    }
  }

  // Copies a block into rows that are kBlockDepth words apart, and zero-pads an incomplete last
  // word. Each row of a window is contiguous in the input.
  void gather(Range row_range, Range column_range, float* words) const {
    if (column_range.size % kValuesPerWord<T> != 0) {
      for (int64_t i = 0; i < row_range.size; ++i) {
        fill_zeros(words + i * kBlockDepth + column_range.size / 2, 1);
      }
    }
    const int64_t window_row_size = horizontal.size * shape.channels;
    const int64_t pitch = shape.width * shape.channels;
    for (int64_t processed = 0; processed < column_range.size;) {
      const int64_t window_row = (column_range.begin + processed) / window_row_size;
      const int64_t offset = (column_range.begin + processed) % window_row_size;
      const int64_t count = minimum(window_row_size - offset, column_range.size - processed);
      for_each_window(row_range, [&](int64_t i, int64_t image, int64_t y,
                                     int64_t x) DAOD_ALWAYS_INLINE {
        const int64_t row = vertical.start + y * vertical.stride + window_row;
        const int64_t first = (horizontal.start + x * horizontal.stride) * shape.channels + offset;
        T* destination_row = reinterpret_cast<T*>(words + i * kBlockDepth) + processed;
        const int64_t begin = maximum<int64_t>(-first, 0);
        const int64_t end = row < 0 || row >= shape.height ? 0 : minimum(count, pitch - first);
        if (end - begin < count) fill_zeros(destination_row, count);
        if (end <= begin) return;
        copy_elements(data + (image * shape.height + row) * pitch + first + begin, end - begin,
                      destination_row + begin);
      });
      processed += count;
    }
  }

  const T* data;
  int64_t batch_size;
  FeatureShape shape;
  SlidingWindows vertical;
  SlidingWindows horizontal;
};

template <typename T>
Im2Col<T> make_im2col(const ConvShape& args, const void* input) {
  return {static_cast<const T*>(input),
          args.batch_size,
          args.in,
          {args.out.height, args.kernel_height, args.stride, -args.padding},
          {args.out.width, args.kernel_width, args.stride, -args.padding}};
}

DAOD_INLINE float* get_panel_pointer(float* panels, int64_t row, int64_t column) {
  return panels + column / kPanelWidth * kPanelStride + row * kPanelWidth + column % kPanelWidth;
}

// Up to kBlockColumns values at one depth index of an operand. Defaults to zeros, for padding.
template <typename Value>
struct OperandRow {
  static constexpr std::array<Value, kBlockColumns> kZeros{};

  const Value* values = kZeros.data();
  float factor = 1;
};

// Packs the kValuesPerWord rows from get_row(d), zero-padded beyond `depth`, into words. Column c
// is stored at get_destination(c).
template <typename T, typename GetRow, typename GetDestination>
DAOD_INLINE void pack_rows(const GetRow& get_row, int64_t d, int64_t depth, int64_t count,
                           const GetDestination& get_destination) {
  std::array<decltype(get_row(d)), kValuesPerWord<T>> rows;
  for (int64_t i = 0; i < kValuesPerWord<T> && d + i < depth; ++i) rows[i] = get_row(d + i);
  for_each_vector<float>(count, [&]<typename V>(int64_t c) DAOD_ALWAYS_INLINE {
    store(get_destination(c), pack_interleaved<T, V>([&](int i) DAOD_ALWAYS_INLINE {
            return rows[i].factor * load<V>(rows[i].values + c);
          }));
  });
}

// Packs rows get_row(0) to get_row(depth - 1), of `count` values each, into `panels`.
template <typename T, typename GetRow>
DAOD_INLINE void pack_panels(const GetRow& get_row, int64_t depth, int64_t count, float* panels) {
  for (int64_t d = 0; d < depth; d += kValuesPerWord<T>) {
    pack_rows<T>(get_row, d, depth, count, [&](int64_t c) DAOD_ALWAYS_INLINE {
      return get_panel_pointer(panels, d / kValuesPerWord<T>, c);
    });
  }
}

// The GEMM im2col(input) * weight, for every `step`-th output pixel from (top, left).
template <typename T>
struct OutputGemm {
  using Operand = T;
  static constexpr bool kTransposed = false;

  void pack_left(Range row_range, Range depth_range, float* strips) const {
    im2col.gather(row_range, depth_range, strips);
  }

  void get_row_offsets(Range row_range, int64_t* row_offsets) const {
    im2col.for_each_window(row_range, [&](int64_t i, int64_t image, int64_t y, int64_t x) {
      const int64_t row = image * args.out.height + top + y * step;
      row_offsets[i] = (row * args.out.width + left + x * step) * columns;
    });
  }

  const T* get_residual() const { return static_cast<const T*>(args.residual); }

  template <typename V>
  DAOD_INLINE V apply_epilogue(int64_t /*row*/, int64_t column, int64_t index, V sum) const {
    return apply_residual_relu<T>(args, index, sum + load_or_default<V>(args.bias, column, 0));
  }

  ConvArgs args;
  Im2Col<T> im2col;
  int64_t step = 1;
  int64_t top = 0;
  int64_t left = 0;
  int64_t rows = im2col.get_row_count();
  int64_t depth = im2col.get_column_count();
  int64_t columns = args.out.channels;
  T* output = static_cast<T*>(args.output);
};

template <typename T>
struct ConvGemm : OutputGemm<T> {
  void pack_right(Range depth_range, Range filters, float* panels) const {
    constexpr int64_t kValuesPerVector = kFloatLanes * kValuesPerWord<T>;
    const int64_t depth = this->depth;
    for (int64_t k = 0; k < filters.size; k += kFloatLanes) {
      const float* weight = this->args.weight + (filters.begin + k) * depth + depth_range.begin;
      const int64_t count = minimum(kFloatLanes, filters.size - k);
      std::array<float, kFloatLanes> scale;
      for (int64_t i = 0; i < count; ++i) {
        scale[i] = load_or_default<float>(this->args.scale, filters.begin + k + i, 1);
      }
      int64_t d = 0;
      for (; count == kFloatLanes && d + kValuesPerVector <= depth_range.size;
           d += kValuesPerVector) {
        VecArray<kFloatLanes> block_rows;
#pragma GCC unroll 16
        for (int64_t i = 0; i < kFloatLanes; ++i) {
          block_rows[i] = pack_contiguous<T>(weight + i * depth + d, scale[i]);
        }
        transpose(block_rows, std::make_index_sequence<kFloatLanes>{});
        store_vectors(get_panel_pointer(panels, d / kValuesPerWord<T>, k), kPanelWidth, block_rows);
      }
      for (; d < depth_range.size; d += kValuesPerWord<T>) {
        for (int64_t i = 0; i < count; ++i) {
          *get_panel_pointer(panels, d / kValuesPerWord<T>, k + i) =
              pack_interleaved<T, float>([&](int word_offset) {
                return d + word_offset < depth_range.size
                           ? weight[i * depth + d + word_offset] * scale[i]
                           : 0;
              });
        }
      }
    }
  }
};

// Sub-pixel decomposition: output pixels of a transposed convolution that are `stride` apart use
// the same filter taps. Each such phase is a regular convolution with those taps flipped.
struct Phase {
  Phase(const ConvShape& args, int64_t kernel, int64_t output_size, int64_t first) {
    const int64_t first_tap = (first + args.padding) % args.stride;
    const int64_t tap_count = ceil_div(kernel - first_tap, args.stride);
    windows = {ceil_div(output_size - first, args.stride), tap_count, 1,
               (first + args.padding) / args.stride - tap_count + 1};
    last_tap = first_tap + (tap_count - 1) * args.stride;
  }

  SlidingWindows windows;
  int64_t last_tap;
};

template <typename T>
struct TransposedConvGemm : OutputGemm<T> {
  void pack_right(Range depth_range, Range channels, float* panels) const {
    const ConvArgs& args = this->args;
    const int64_t taps_per_row = this->im2col.horizontal.size;
    const auto get_row = [&](int64_t d) DAOD_ALWAYS_INLINE {
      const int64_t k = (depth_range.begin + d) % args.in.channels;
      const int64_t pixel = (depth_range.begin + d) / args.in.channels;
      const int64_t y = last_row - pixel / taps_per_row * args.stride;
      const int64_t x = last_column - pixel % taps_per_row * args.stride;
      const int64_t tap = (k * args.kernel_height + y) * args.kernel_width + x;
      return OperandRow<float>{args.weight + tap * args.out.channels + channels.begin,
                               load_or_default<float>(args.scale, k, 1)};
    };
    pack_panels<T>(get_row, depth_range.size, channels.size, panels);
  }

  int64_t last_row;  // of the kernel
  int64_t last_column;
};

// The GEMM transpose(grad_output) * im2col(input).
template <typename T>
struct WeightGradientGemm {
  using Operand = T;
  static constexpr bool kTransposed = true;

  void pack_left(Range filters, Range pixels, float* strips) const {
    const auto get_row = [&](int64_t d) DAOD_ALWAYS_INLINE {
      return OperandRow<T>{grad + (pixels.begin + d) * rows + filters.begin};
    };
    const int64_t aligned_count = filters.size / kBlockRows * kBlockRows;
    alignas(64) std::array<float, kPackedRows> words;
    for (int64_t d = 0; d < pixels.size; d += kValuesPerWord<T>, strips += kBlockRows) {
      const float* source = words.data();
      if constexpr (kValuesPerWord<T> == 1) {
        source = get_row(d).values;
      } else {
        pack_rows<T>(get_row, d, pixels.size, filters.size, [&](int64_t k) { return &words[k]; });
      }
      for (int64_t k = 0; k < aligned_count; k += kBlockRows) {
        std::memcpy(strips + k * kBlockDepth, source + k, kBlockRows * sizeof(float));
      }
      if (aligned_count < filters.size) {
        copy_elements(source + aligned_count, filters.size - aligned_count,
                      strips + aligned_count * kBlockDepth);
      }
    }
  }

  void pack_right(Range pixels, Range column_range, float* panels) const {
    static_assert(kBlockColumns <= kBlockDepth);
    constexpr int64_t kPixelsPerBlock = 16;
    alignas(64) std::array<float, kPixelsPerBlock * kBlockDepth> block;
    const auto get_row = [&](int64_t i) {
      return OperandRow<T>{reinterpret_cast<T*>(&block[i * kBlockDepth])};
    };
    for (int64_t processed = 0; processed < pixels.size; processed += kPixelsPerBlock) {
      const Range pixel_block{pixels.begin + processed,
                              minimum(kPixelsPerBlock, pixels.size - processed)};
      im2col.gather(pixel_block, column_range, block.data());
      pack_panels<T>(get_row, pixel_block.size, column_range.size,
                     get_panel_pointer(panels, processed / kValuesPerWord<T>, 0));
    }
  }

  void get_row_offsets(Range filters, int64_t* row_offsets) const {
    for (int64_t i = 0; i < filters.size; ++i) row_offsets[i] = (filters.begin + i) * columns;
  }

  const float* get_residual() const { return nullptr; }

  template <typename V>
  DAOD_INLINE V apply_epilogue(int64_t row, int64_t /*column*/, int64_t /*index*/, V sum) const {
    return sum * load_or_default<float>(scale, row, 1);
  }

  const T* grad;
  const float* scale;
  float* output;
  int64_t rows;
  Im2Col<T> im2col;
  int64_t depth = im2col.get_row_count();
  int64_t columns = im2col.get_column_count();
};

template <typename T>
void transposed_conv(const ConvArgs& args) {
  for (int64_t top = 0; top < minimum(args.stride, args.out.height); ++top) {
    for (int64_t left = 0; left < minimum(args.stride, args.out.width); ++left) {
      const Phase vertical(args, args.kernel_height, args.out.height, top);
      const Phase horizontal(args, args.kernel_width, args.out.width, left);
      const Im2Col<T> im2col{static_cast<const T*>(args.input), args.batch_size, args.in,
                             vertical.windows, horizontal.windows};
      gemm(TransposedConvGemm<T>{
          {args, im2col, args.stride, top, left}, vertical.last_tap, horizontal.last_tap});
    }
  }
}

}  // namespace

void direct_conv(const ConvArgs& args) {
  dispatch_feature_type(args, [&]<typename T>() {
    args.transposed ? transposed_conv<T>(args)
                    : gemm(ConvGemm<T>{{args, make_im2col<T>(args, args.input)}});
  });
}

void direct_weight_gradient(const ConvGradientArgs& args) {
  dispatch_feature_type(args, [&]<typename T>() {
    gemm(WeightGradientGemm<T>{static_cast<const T*>(args.grad), args.scale, args.grad_weight,
                               args.out.channels, make_im2col<T>(args, args.input)});
  });
}

}  // namespace daod::DAOD_BACKEND
