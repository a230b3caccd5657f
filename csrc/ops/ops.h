// The device-independent op implementations: each validates its arguments, allocates its outputs
// and passes raw pointers to a kernel. The schemas are in module.cpp.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/tensor.h>

#include <optional>
#include <tuple>
#include <vector>

#include "common/kernels.h"

namespace daod::ops {

using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;

struct Backend {
  const KernelTable* kernels;
  bool nms_needs_order = false;
  void* (*get_current_stream)(int32_t device_index) = nullptr;
};

// Each library that links csrc/ops defines get_backend for its device and calls register_kernels.
Backend get_backend();
void register_kernels(torch::stable::detail::StableLibrary& library);

Tensor roi_align(const std::vector<Tensor>& features, const Tensor& rois,
                 const OptionalTensor& levels, int64_t height, int64_t width,
                 const std::vector<double>& scales, int64_t sampling_ratio, bool aligned,
                 double canonical_size, int64_t canonical_level, bool channels_last);

std::vector<Tensor> roi_align_backward(const Tensor& grad, const Tensor& rois,
                                       const OptionalTensor& levels, int64_t batch_size,
                                       const std::vector<int64_t>& map_sizes,
                                       const std::vector<double>& scales, int64_t sampling_ratio,
                                       bool aligned, double canonical_size, int64_t canonical_level,
                                       bool channels_last);

std::tuple<Tensor, Tensor> segmented_nms(const Tensor& boxes, const Tensor& scores,
                                         const OptionalTensor& groups, double iou_threshold,
                                         int64_t max_output, std::optional<double> score_threshold);

Tensor match_boxes(const Tensor& boxes, const Tensor& gt_boxes, const Tensor& gt_labels, double low,
                   double high, bool allow_low_quality);

Tensor reverse_gradient(const OptionalTensor& detector, const Tensor& domain,
                        const Tensor& coefficient);

std::tuple<Tensor, Tensor, Tensor, Tensor> patch_domain_loss(
    const Tensor& hidden, const Tensor& weight, const OptionalTensor& bias, const Tensor& domains,
    const OptionalTensor& sizes, bool channels_last);

std::tuple<Tensor, Tensor, Tensor> patch_domain_loss_backward(
    const Tensor& grad_loss, const Tensor& grad_mean_probability, const Tensor& hidden,
    const Tensor& weight, const Tensor& domains, const OptionalTensor& sizes,
    const Tensor& probabilities, const Tensor& valid_count, bool channels_last);

// CPU only.
Tensor conv(const Tensor& input, const Tensor& weight, const OptionalTensor& scale,
            const OptionalTensor& bias, const OptionalTensor& residual, int64_t height,
            int64_t width, int64_t stride, int64_t padding, bool transposed, bool relu);

std::tuple<Tensor, Tensor> conv_gradients(const Tensor& grad, const Tensor& input,
                                          const OptionalTensor& scale, int64_t kernel_height,
                                          int64_t kernel_width, int64_t stride, int64_t padding,
                                          bool bias);

std::tuple<Tensor, Tensor> quantize_weight(const Tensor& weight);

Tensor quantized_conv(const Tensor& input, const Tensor& words, const Tensor& scales,
                      const Tensor& bias, const OptionalTensor& residual, int64_t kernel_size,
                      int64_t stride, int64_t padding, std::optional<double> norm_epsilon,
                      int64_t activation);

Tensor quantized_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                           const OptionalTensor& key_bias, double scale);

}  // namespace daod::ops
