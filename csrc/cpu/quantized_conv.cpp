// Convolution as an int16 GEMM of input patches, quantized on each call, and a packed weight.
//
// A block of quantized patches stays in L2 cache, and a group of the weight's panels in L1.
#include "common/backend.h"
#include "cpu/gemm.h"
#include "cpu/quantized_gemm.h"

namespace daod::DAOD_BACKEND {
namespace {

constexpr int64_t kRowBlockWords = 32768;
constexpr int64_t kColumnGroupWords = 4096;
constexpr int64_t kMinBlockStrips = 8;
constexpr int64_t kMinBlockRows = kMinBlockStrips * kBlockRows;
constexpr int64_t kMaxBlockRows = 32 * kBlockRows;
constexpr int64_t kMaxGroupColumns = 256;

int64_t get_depth(const ConvShape& args) {
  return args.kernel_height * args.kernel_width * args.in.channels;
}

// Returns the input patch of the output pixel `row`. Unless the patch is a single input pixel, it
// is copied to `buffer`.
const float* gather_patch(const QuantizedConvArgs& args, int64_t row, float* buffer) {
  const auto [height, width, channels] = args.in;
  const bool is_pointwise = args.kernel_width == 1 && args.padding == 0;
  if (is_pointwise && args.stride == 1) return args.input + row * channels;
  const int64_t image = row / args.out.width / args.out.height;
  const int64_t top = row / args.out.width % args.out.height * args.stride - args.padding;
  const int64_t left = row % args.out.width * args.stride - args.padding;
  const auto get_pixel = [&](int64_t y, int64_t x) {
    return args.input + ((image * height + y) * width + x) * channels;
  };
  if (is_pointwise) return get_pixel(top, left);

  const int64_t x_begin = maximum<int64_t>(left, 0);
  const int64_t x_count = minimum(left + args.kernel_width, width) - x_begin;
  const int64_t y_begin = maximum<int64_t>(top, 0);
  const int64_t y_end = minimum(top + args.kernel_height, height);
  if (x_count < args.kernel_width || y_end - y_begin < args.kernel_height) {
    fill_zeros(buffer, get_depth(args));
  }
  for (int64_t y = y_begin; y < y_end && x_count > 0; ++y) {
    std::memcpy(buffer + ((y - top) * args.kernel_width + x_begin - left) * channels,
                get_pixel(y, x_begin), x_count * channels * sizeof(float));
  }
  return buffer;
}

// Quantizes a patch, standardized if args.normalize is set, and returns its scale.
float quantize_patch(const QuantizedConvArgs& args, const float* patch, int32_t* words) {
  const int64_t depth = get_depth(args);
  if (!args.normalize) return quantize_row(patch, depth, words);
  const auto count = static_cast<float>(depth);
  const float mean = sum_terms(patch, depth, [](auto value) { return value; }) / count;
  const float scale = quantize_row(patch, depth, words, mean);
  const float norm = scale * kQuantizedNorm;
  return scale / std::sqrt(norm * norm / count + args.epsilon);
}

// Scales product[rows.size, kMaxGroupColumns], applies the epilogue, and writes the output.
template <Activation kActivation>
void write_output(const QuantizedConvArgs args, const float* product, const float* row_scales,
                  Range rows, Range columns) {
  const float* scales = args.scales + columns.begin;
  const float* bias = args.bias + columns.begin;
  for (int64_t row = 0; row < rows.size; ++row, product += kMaxGroupColumns) {
    const int64_t offset = (rows.begin + row) * args.out.channels + columns.begin;
    const auto row_scale = broadcast<FloatVec>(row_scales[row]);
    const auto write_vector = [&](int64_t c, int64_t count) DAOD_ALWAYS_INLINE {
      FloatVec value = multiply_add(load<FloatVec>(product + c) * load<FloatVec>(scales + c),
                                    row_scale, load_partial(bias + c, count));
      if (args.residual != nullptr) value += load_partial(args.residual + offset + c, count);
      if constexpr (kActivation == Activation::kRelu) value = relu(value);
      if constexpr (kActivation == Activation::kGelu) value = compute_gelu(value);
      store_partial(args.output + offset + c, value, count);
    };
    int64_t c = 0;
    for (; c + kFloatLanes <= columns.size; c += kFloatLanes) write_vector(c, kFloatLanes);
    if (c < columns.size) write_vector(c, columns.size - c);
  }
}

DAOD_INLINE void prefetch_output(const QuantizedConvArgs& args, Range rows, int64_t column) {
  const int64_t channels = args.out.channels;
  for (int64_t row = rows.begin; row < rows.begin + rows.size; ++row) {
    prefetch_row(args.output + row * channels + column, kPanelWidth);
    if (args.residual != nullptr)
      prefetch_row(args.residual + row * channels + column, kPanelWidth);
  }
}

void convolve_block(const QuantizedConvArgs& args, Range rows, Range columns) {
  constexpr std::array kEpilogues{write_output<Activation::kNone>, write_output<Activation::kRelu>,
                                  write_output<Activation::kGelu>};
  const int64_t depth = get_depth(args);
  const int64_t word_count = ceil_div(depth, 2);
  const int64_t strip_size = get_strip_size(depth);
  const auto scratch = partition_scratch<2>({ceil_div(rows.size, kBlockRows) * strip_size, depth});
  auto* strips = static_cast<int32_t*>(scratch[0]);
  std::array<float, kMaxBlockRows> row_scales;
  for (int64_t row = 0; row < rows.size; ++row) {
    const float* patch = gather_patch(args, rows.begin + row, static_cast<float*>(scratch[1]));
    row_scales[row] = quantize_patch(
        args, patch, strips + row / kBlockRows * strip_size + row % kBlockRows * kFloatLanes);
  }

  const int64_t group_width =
      kPanelWidth * clamp<int64_t>(kColumnGroupWords / word_count / kPanelWidth, 1,
                                   kMaxGroupColumns / kPanelWidth);
  alignas(64) std::array<float, kBlockRows * kMaxGroupColumns> product;
  for (int64_t processed = 0; processed < columns.size; processed += group_width) {
    const Range group{columns.begin + processed, minimum(group_width, columns.size - processed)};
    // The first kMinBlockStrips strips prefetch the next group's panels into L2 cache.
    const int32_t* upcoming = args.words + get_column_offset(group.begin + group_width, word_count);
    for (int64_t row = 0; row < rows.size; row += kBlockRows) {
      // The last strip may include stale rows, whose products are discarded.
      const int32_t* strip = strips + row / kBlockRows * strip_size;
      const Range strip_rows{rows.begin + row, minimum(kBlockRows, rows.size - row)};
      for (int64_t c = 0; c < group.size; c += kPanelWidth) {
        prefetch_output(args, strip_rows, group.begin + c);
        multiply_quantized(strip, args.words, word_count, group.begin + c, product.data() + c,
                           kMaxGroupColumns, upcoming);
        upcoming += row < kMinBlockRows ? word_count * kPanelWidth / kMinBlockStrips : 0;
      }
      kEpilogues[static_cast<int>(args.activation)](args, product.data(), row_scales.data() + row,
                                                    strip_rows, group);
    }
  }
}

}  // namespace

void quantize_weight(const QuantizeWeightArgs& args, KernelContext& /*context*/) {
  const int64_t word_count = ceil_div(args.depth, 2);
  parallel_for(
      args.out_channels, kQuantizedColumnStep, args.depth, [&](int64_t begin, int64_t end) {
        auto* strip = reinterpret_cast<int32_t*>(get_thread_scratch(get_strip_size(args.depth)));
        pack_transposed(args.weight + begin * args.depth, args.depth, end - begin, args.depth,
                        strip, args.words + begin * word_count, args.scales + begin);
      });
}

void quantized_conv(const QuantizedConvArgs& args, KernelContext& /*context*/) {
  const int64_t row_count = args.batch_size * args.out.height * args.out.width;
  if (row_count == 0) return;
  const int64_t word_count = ceil_div(get_depth(args), 2);
  const int64_t thread_count = get_thread_count();
  const int64_t max_height =
      clamp(kRowBlockWords / word_count / kBlockRows * kBlockRows, kMinBlockRows, kMaxBlockRows);
  // Load the threads evenly. Each column block quantizes its rows again, so prefer row blocks.
  const int64_t min_row_blocks =
      ceil_div(ceil_div(row_count, max_height), thread_count) * thread_count;
  const int64_t height =
      maximum(kMinBlockRows, ceil_div(row_count, min_row_blocks * kBlockRows) * kBlockRows);
  const int64_t row_blocks = ceil_div(row_count, height);
  const int64_t width = pad_column_count(ceil_div(
      args.out.channels, row_blocks < min_row_blocks ? ceil_div(thread_count, row_blocks) : 1));
  const int64_t column_blocks = ceil_div(args.out.channels, width);
  parallel_for(row_blocks * column_blocks, 1, height * width * word_count / kFloatLanes,
               [&](int64_t block, int64_t) {
                 const int64_t row = block / column_blocks * height;
                 const int64_t column = block % column_blocks * width;
                 convolve_block(args, {row, minimum(height, row_count - row)},
                                {column, minimum(width, args.out.channels - column)});
               });
}

}  // namespace daod::DAOD_BACKEND
