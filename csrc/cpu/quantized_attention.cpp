// Attention with both matrix products in int16. A task packs one head's keys and values, and then
// processes kBlockRows queries at a time, so memory is linear in the number of tokens.
#include <limits>
#include <numbers>

#include "common/backend.h"
#include "cpu/gemm.h"
#include "cpu/quantized_gemm.h"

namespace daod::DAOD_BACKEND {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// Smaller probabilities are quantized to 0 anyway, and the square of this one is not denormal.
constexpr float kMinLog2Probability = -50;

// The scratch arrays of one head of one image.
struct Workspace {
  explicit Workspace(const QuantizedAttentionArgs& args)
      : head_words(ceil_div(args.head_size, 2)),
        key_words(ceil_div(args.key_count, 2)),
        padded_keys(pad_column_count(args.key_count)) {
    const int64_t padded_channels = pad_column_count(args.head_size);
    const auto arrays = partition_scratch<8>(
        {padded_keys * head_words, padded_keys, padded_keys, padded_channels * key_words,
         padded_channels, get_strip_size(args.head_size), kBlockRows * padded_keys,
         get_strip_size(args.key_count)});
    keys = static_cast<int32_t*>(arrays[0]);
    key_scales = static_cast<float*>(arrays[1]);
    key_bias = static_cast<float*>(arrays[2]);
    values = static_cast<int32_t*>(arrays[3]);
    value_scales = static_cast<float*>(arrays[4]);
    queries = static_cast<int32_t*>(arrays[5]);
    logits = static_cast<float*>(arrays[6]);
    probabilities = static_cast<int32_t*>(arrays[7]);
  }

  int64_t head_words;
  int64_t key_words;
  int64_t padded_keys;
  int32_t* keys;           // packed, with one column per key
  float* key_scales;       // [padded_keys]
  float* key_bias;         // [padded_keys], in units of log2; -inf for the padding
  int32_t* values;         // packed, with one column per channel
  float* value_scales;     // [padded_channels]
  int32_t* queries;        // a strip
  float* logits;           // [kBlockRows, padded_keys]
  int32_t* probabilities;  // a strip
};

void pack_values(const QuantizedAttentionArgs& args, const float* values,
                 const Workspace& workspace) {
  for (int64_t c = 0; c < args.head_size; c += kFloatLanes) {
    const auto load_value = [&](int64_t key) DAOD_ALWAYS_INLINE {
      return load_partial(values + key * args.value.token_stride + c, args.head_size - c);
    };
    FloatVec scales{};
    for (int64_t key = 0; key < args.key_count; ++key) scales += load_value(key) * load_value(key);
    for (int64_t lane = 0; lane < kFloatLanes; ++lane) scales[lane] = compute_scale(scales[lane]);
    store(workspace.value_scales + c, scales);
    const FloatVec factors = 1 / scales;
    int32_t* words = workspace.values + get_column_offset(c, workspace.key_words);
    for (int64_t key = 0; key < args.key_count; key += 2, words += kQuantizedPanelWidth) {
      const FloatVec next = key + 1 < args.key_count ? load_value(key + 1) : FloatVec{};
      store(words, (round_to_int16(load_value(key) * factors) & 0xffff) |
                       round_to_int16(next * factors) << 16);
    }
  }
}

// Scales the logits of one query, quantizes their softmax, and returns its scale.
float quantize_softmax(const Workspace workspace, int64_t row, int64_t key_count,
                       float query_scale) {
  float* logits = workspace.logits + row * workspace.padded_keys;
  const int64_t count = ceil_div(key_count, kPanelWidth) * kPanelWidth;
  auto maxima = broadcast<FloatVec>(-kInfinity);
  for (int64_t i = 0; i < count; i += kFloatLanes) {
    const FloatVec logit =
        multiply_add(load<FloatVec>(logits + i) * load<FloatVec>(workspace.key_scales + i),
                     broadcast<FloatVec>(query_scale), load<FloatVec>(workspace.key_bias + i));
    store(logits + i, logit);
    maxima = maximum(logit, maxima);
  }
  const float max_logit = reduce_lanes(maxima, maximum<FloatVec>);

  FloatVec sums{};
  FloatVec squares{};
  IntVec is_nan{};
  for (int64_t i = 0; i < count; i += kFloatLanes) {
    const FloatVec exponent = load<FloatVec>(logits + i) - max_logit;
    is_nan |= exponent != exponent;  // NOLINT(misc-redundant-expression)
    const FloatVec weight =
        compute_exp2(maximum(exponent, broadcast<FloatVec>(kMinLog2Probability)));
    store(logits + i, weight);
    sums += weight;
    squares = multiply_add(weight, weight, squares);
  }
  const float scale = compute_scale(reduce_lanes(squares, std::plus{}));
  write_words(logits, count, 0, scale, workspace.probabilities + row * kFloatLanes);
  return to_bitmask(is_nan) != 0 ? std::numeric_limits<float>::quiet_NaN()
                                 : scale / reduce_lanes(sums, std::plus{});
}

// Computes the output of at most kBlockRows queries. The products of the strip's other rows, which
// are stale, are discarded.
void attend_strip(const QuantizedAttentionArgs& args, const Workspace& workspace,
                  const float* queries, int64_t row_count, float* output) {
  std::array<float, kBlockRows> row_scales;
  for (int64_t row = 0; row < row_count; ++row) {
    prefetch_row(output + row * args.head_count * args.head_size, args.head_size);
    row_scales[row] = args.scale * std::numbers::log2e_v<float> *
                      quantize_row(queries + row * args.query.token_stride, args.head_size,
                                   workspace.queries + row * kFloatLanes);
  }
  for (int64_t key = 0; key < args.key_count; key += kPanelWidth) {
    multiply_quantized(workspace.queries, workspace.keys, workspace.head_words, key,
                       workspace.logits + key, workspace.padded_keys, workspace.keys);
  }
  for (int64_t row = 0; row < row_count; ++row) {
    row_scales[row] = quantize_softmax(workspace, row, args.key_count, row_scales[row]);
  }
  alignas(64) std::array<float, kBlockRows * kPanelWidth> product;
  for (int64_t column = 0; column < args.head_size; column += kPanelWidth) {
    multiply_quantized(workspace.probabilities, workspace.values, workspace.key_words, column,
                       product.data(), kPanelWidth, workspace.values);
    for (int64_t c = column; c < minimum(column + kPanelWidth, args.head_size); c += kFloatLanes) {
      const auto scales = load<FloatVec>(workspace.value_scales + c);
      for (int64_t row = 0; row < row_count; ++row) {
        const auto sums = load<FloatVec>(product.data() + row * kPanelWidth + (c - column));
        store_partial(output + row * args.head_count * args.head_size + c,
                      sums * scales * row_scales[row], args.head_size - c);
      }
    }
  }
}

void attend_head(const QuantizedAttentionArgs& args, int64_t image, int64_t head, Range queries) {
  const auto get_token = [&](const TokenView& view, int64_t token) {
    return view.data + image * view.batch_stride + token * view.token_stride +
           head * args.head_size;
  };
  // A head's tokens are too far apart for the hardware prefetcher.
  for (const TokenView& view : {args.key, args.value}) {
    for (int64_t key = 0; key < args.key_count; ++key)
      prefetch_row(get_token(view, key), args.head_size);
  }
  const Workspace workspace(args);
  pack_transposed(get_token(args.key, 0), args.key.token_stride, args.key_count, args.head_size,
                  workspace.queries, workspace.keys, workspace.key_scales);
  pack_values(args, get_token(args.value, 0), workspace);
  for (int64_t key = 0; key < workspace.padded_keys; ++key) {
    float bias = key < args.key_count ? 0 : -kInfinity;
    if (key < args.key_count && args.key_bias != nullptr) {
      bias = args.key_bias[image * args.key_count + key] * std::numbers::log2e_v<float>;
    }
    workspace.key_bias[key] = bias;
  }
  const int64_t end = queries.begin + queries.size;
  for (int64_t query = queries.begin; query < end; query += kBlockRows) {
    const int64_t output_row = (image * args.query_count + query) * args.head_count + head;
    for (int64_t next = query + kBlockRows; next < minimum(end, query + 2 * kBlockRows); ++next) {
      prefetch_row(get_token(args.query, next), args.head_size);
    }
    attend_strip(args, workspace, get_token(args.query, query), minimum(kBlockRows, end - query),
                 args.output + output_row * args.head_size);
  }
}

}  // namespace

void quantized_attention(const QuantizedAttentionArgs& args, KernelContext& /*context*/) {
  const int64_t total_heads = args.batch_size * args.head_count;
  if (total_heads == 0 || args.query_count == 0) return;
  // Each block of queries packs the keys and values again, so split only to occupy the threads.
  const int64_t min_blocks = ceil_div(2 * get_thread_count() - 1, total_heads);
  const int64_t height = ceil_div(args.query_count, min_blocks * kBlockRows) * kBlockRows;
  const int64_t block_count = ceil_div(args.query_count, height);
  parallel_for(total_heads * block_count, 1, height * args.key_count * args.head_size / kFloatLanes,
               [&](int64_t task, int64_t) {
                 const int64_t head = task / block_count;
                 const int64_t query = task % block_count * height;
                 attend_head(args, head / args.head_count, head % args.head_count,
                             {query, minimum(height, args.query_count - query)});
               });
}

}  // namespace daod::DAOD_BACKEND
