// Arguments of the inference kernels that multiply in int16 and accumulate in int32.
#pragma once

#include "common/conv.h"

namespace daod {

// A packed matrix is [panels, depth / 2, kQuantizedPanelWidth] words of two int16 values that are
// adjacent in depth. The layout is the same for all instruction sets.
constexpr int64_t kQuantizedPanelWidth = 16;
constexpr int64_t kQuantizedColumnStep = 2 * kQuantizedPanelWidth;  // two AVX-512 vectors
constexpr int64_t kMaxQuantizedDepth = 1 << 20;

// Returns the number of columns of a packed matrix, including its zero padding.
inline int64_t pad_column_count(int64_t column_count) {
  return ceil_div(column_count, kQuantizedColumnStep) * kQuantizedColumnStep;
}

enum class Activation : uint8_t { kNone, kRelu, kGelu };

struct QuantizeWeightArgs {
  int64_t out_channels;
  int64_t depth;
  const float* weight;  // [out_channels, depth]
  int32_t* words;       // the packed matrix, with one column per output channel
  float* scales;        // [pad_column_count(out_channels)]
};

// output = activation(convolution(input, weight) + bias + residual), in fp32 and channels-last.
struct QuantizedConvArgs : ConvShape {
  Activation activation;
  bool normalize;  // standardize each input patch, as a layer norm without affine parameters does
  float epsilon;   // added to the variance
  const float* input;     // [batch_size, in]
  const int32_t* words;   // from quantize_weight, for a weight [out.channels, kernel, in.channels]
  const float* scales;    // from quantize_weight
  const float* bias;      // [out.channels]
  const float* residual;  // [batch_size, out], or null
  float* output;          // [batch_size, out]
};

// [batch_size, tokens, head_count, head_size], dense in its last two dimensions.
struct TokenView {
  const float* data;
  int64_t batch_stride;
  int64_t token_stride;
};

// output = softmax(scale * query key' + key_bias) value, for each head.
struct QuantizedAttentionArgs {
  int64_t batch_size;
  int64_t query_count;
  int64_t key_count;
  int64_t head_count;
  int64_t head_size;
  float scale;
  TokenView query;
  TokenView key;
  TokenView value;
  const float* key_bias;  // [batch_size, key_count], or null
  float* output;          // [batch_size, query_count, head_count, head_size]
};

}  // namespace daod
