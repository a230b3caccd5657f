// Polynomial approximations of activation functions, on SIMD vectors.
#pragma once

#include <array>

#include "cpu/vector.h"

namespace daod::DAOD_BACKEND {

// Evaluates a polynomial whose coefficients are in order of decreasing degree.
template <size_t kSize>
DAOD_INLINE FloatVec evaluate_polynomial(FloatVec x, const std::array<float, kSize>& coefficients) {
  auto value = broadcast<FloatVec>(coefficients[0]);
#pragma GCC unroll 8
  for (size_t i = 1; i < kSize; ++i) {
    value = multiply_add(value, x, broadcast<FloatVec>(coefficients[i]));
  }
  return value;
}

// Adding this to a float of magnitude below 2^22 rounds it to the nearest integer, and leaves that
// integer in the low bits of the sum.
constexpr float kRoundingOffset = 0x1.8p23F;

// Returns 2^x for x in [-125, 127], with a relative error of 3e-6.
DAOD_INLINE FloatVec compute_exp2(FloatVec x) {
  const FloatVec rounded = x + kRoundingOffset;
  const FloatVec mantissa = evaluate_polynomial<5>(
      x - (rounded - kRoundingOffset), {0.009582824F, 0.055906497F, 0.24024099F, 0.69312418F, 1});
  return std::bit_cast<FloatVec>(std::bit_cast<UInt32Vec>(mantissa) +
                                 (std::bit_cast<UInt32Vec>(rounded) << 23));
}

// Returns x Phi(x) = relu(x) - |x| Phi(-|x|), with an absolute error of 2e-6. The polynomial is a
// minimax fit of log2 Phi(-t) on [0, 6]. Propagates NaN.
DAOD_INLINE FloatVec compute_gelu(FloatVec x) {
  const auto magnitude = std::bit_cast<FloatVec>(std::bit_cast<UInt32Vec>(x) & 0x7fffffff);
  const FloatVec t = minimum(magnitude, broadcast<FloatVec>(6.F));
  const FloatVec tail = compute_exp2(evaluate_polynomial<6>(
      t, {-0.00049174152F, 0.0072237556F, -0.052206047F, -0.459539F, -1.1510186F, -1}));
  return multiply_add(-t, tail, relu(x));
}

}  // namespace daod::DAOD_BACKEND
