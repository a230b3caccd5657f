// Arguments of a convolution on fp32 or bf16 feature maps, with fp32 accumulation. All arrays are
// channels-last. For bf16, the direct algorithm rounds the scaled weights to bf16 on load.
#pragma once

#include "common/scalar.h"

namespace daod {

struct FeatureShape {
  int64_t height;
  int64_t width;
  int64_t channels;
};

struct ConvShape {
  int64_t batch_size;
  FeatureShape in;
  FeatureShape out;
  int64_t kernel_height;
  int64_t kernel_width;
  int64_t stride;
  int64_t padding;
  DType dtype;  // element type of every void* array
};

// output = relu(convolution(input, weight * scale) + bias + residual)
struct ConvArgs : ConvShape {
  bool transposed;  // a transposed convolution, i.e. the input gradient of a regular one
  bool relu;
  const void* input;     // [batch_size, in]
  const float* weight;   // [out.channels, kernel, in.channels]; in and out swap if transposed
  const float* scale;    // along the weight's first dimension, or null
  const float* bias;     // [out.channels], or null
  const void* residual;  // [batch_size, out], or null
  void* output;          // [batch_size, out]
};

struct ConvGradientArgs : ConvShape {
  const void* grad;    // [batch_size, out]
  const void* input;   // [batch_size, in]
  const float* scale;  // [out.channels], or null
  float* grad_weight;  // [out.channels, kernel, in.channels]
  float* grad_bias;    // [out.channels], or null
};

}  // namespace daod
