// The patch-wise domain loss: ReLU, a 1x1 layer, and cross-entropy against the image's domain.
//
// B images, H x W patches, C channels, D outputs. D = 1 is binary cross-entropy on the logit of
// domain 1; D > 1 is softmax cross-entropy.
#pragma once

#include <cmath>

#include "common/scalar.h"

namespace daod {

// `hidden` and `grad_hidden` have type `dtype`; the other void* arrays have its AccType.
struct PatchLossArgs {
  DType dtype;
  int64_t batch_size, height, width, channels, output_count;
  bool is_nchw;
  const void* hidden;      // [B, C, H, W] if is_nchw, else [B, H, W, C]
  const void* weight;      // [D, C]
  const int64_t* domains;  // [B]
  const int64_t* sizes;    // [B, 2], or null if every patch is valid
  void* probabilities;     // [B, H, W, D], zero in the padding; saved for backward
  int64_t* valid_count;    // []; saved for backward

  DAOD_INLINE int64_t count_patches_per_image() const { return height * width; }
  DAOD_INLINE int64_t count_patches() const { return batch_size * height * width; }

  DAOD_INLINE int64_t get_channel_stride() const { return is_nchw ? count_patches_per_image() : 1; }

  // Returns the offset of the patch's first channel in `hidden`.
  DAOD_INLINE int64_t get_offset(int64_t patch) const {
    const int64_t spatial_index = is_nchw ? patch % count_patches_per_image() : 0;
    return (patch - spatial_index) * channels + spatial_index;
  }

  DAOD_INLINE int64_t count_valid_rows(int64_t image) const {
    return sizes == nullptr ? height : clamp<int64_t>(sizes[2 * image], 0, height);
  }

  DAOD_INLINE int64_t count_valid_columns(int64_t image) const {
    return sizes == nullptr ? width : clamp<int64_t>(sizes[2 * image + 1], 0, width);
  }

  DAOD_INLINE int64_t count_valid_patches(int64_t image) const {
    return count_valid_rows(image) * count_valid_columns(image);
  }

  DAOD_INLINE bool is_valid(int64_t patch) const {
    if (sizes == nullptr) return true;
    const int64_t image = patch / count_patches_per_image();
    const int64_t spatial_index = patch - image * count_patches_per_image();
    return spatial_index / width < count_valid_rows(image) &&
           spatial_index % width < count_valid_columns(image);
  }
};

struct PatchLossForwardArgs : PatchLossArgs {
  const void* bias;        // [D], or null
  void* loss;              // []
  void* mean_probability;  // [B, D]
};

struct PatchLossBackwardArgs : PatchLossArgs {
  const void* grad_loss;              // []
  const void* grad_mean_probability;  // [B, D]
  void* grad_hidden;                  // as `hidden`
  void* grad_weight;                  // [D, C]
  void* grad_bias;                    // [D]
};

template <typename V>
DAOD_INLINE V relu_backward(V value, V grad) {
  return value <= 0 ? V{} : grad;
}

// Returns sum / count, or 0 for an empty sum.
template <typename AccT>
DAOD_INLINE AccT compute_mean(AccT sum, int64_t count) {
  return sum / static_cast<AccT>(maximum<int64_t>(count, 1));
}

// Converts the patch's dot products in args.probabilities to probabilities, in place. Returns the
// patch's loss, or NaN if the image's domain index is out of range.
template <typename AccT>
DAOD_INLINE AccT compute_patch_loss(const PatchLossForwardArgs& args, int64_t patch) {
  AccT* values = static_cast<AccT*>(args.probabilities) + patch * args.output_count;
  const auto* bias = static_cast<const AccT*>(args.bias);
  const int64_t domain = args.domains[patch / args.count_patches_per_image()];
  const bool is_domain_valid = domain >= 0 && domain < maximum<int64_t>(args.output_count, 2);
  AccT max_logit = -INFINITY;
  for (int64_t d = 0; d < args.output_count; ++d) {
    if (bias != nullptr) values[d] += bias[d];
    max_logit = maximum(values[d], max_logit);
  }

  if (args.output_count == 1) {
    const AccT logit = values[0];
    const AccT odds = std::exp(-std::fabs(logit));  // of the less likely domain
    values[0] = (logit >= 0 ? 1 : odds) / (1 + odds);
    return is_domain_valid ? relu(domain == 1 ? -logit : logit) + std::log1p(odds) : NAN;
  }
  const AccT margin = is_domain_valid ? max_logit - values[domain] : NAN;
  AccT sum = 0;
  for (int64_t d = 0; d < args.output_count; ++d) {
    values[d] = std::exp(values[d] - max_logit);
    sum += values[d];
  }
  for (int64_t d = 0; d < args.output_count; ++d) values[d] /= sum;
  return margin + std::log(sum);
}

// Writes the gradients of a valid patch's D logits, through the loss and through the mean
// probability.
template <typename AccT>
DAOD_INLINE void compute_logit_gradients(const PatchLossBackwardArgs& args, int64_t patch,
                                         AccT* grad_logits) {
  const int64_t image = patch / args.count_patches_per_image();
  const AccT* p = static_cast<const AccT*>(args.probabilities) + patch * args.output_count;
  const AccT* grad_p =
      static_cast<const AccT*>(args.grad_mean_probability) + image * args.output_count;
  const AccT loss_scale =
      compute_mean(*static_cast<const AccT*>(args.grad_loss), *args.valid_count);
  const AccT mean_scale = compute_mean<AccT>(1, args.count_valid_patches(image));
  const int64_t target_index =
      args.output_count == 1 ? args.domains[image] - 1 : args.domains[image];
  AccT weighted_grad_sum = 0;
  for (int64_t d = 0; d < args.output_count; ++d) weighted_grad_sum += p[d] * grad_p[d];
  for (int64_t d = 0; d < args.output_count; ++d) {
    const AccT target = d == target_index ? 1 : 0;
    grad_logits[d] =
        loss_scale * (p[d] - target) + mean_scale * p[d] * (grad_p[d] - weighted_grad_sum);
  }
}

}  // namespace daod
