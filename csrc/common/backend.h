// The kernels of one backend: a CPU instruction set, or CUDA. The build defines DAOD_BACKEND as the
// backend's namespace, and compiles backend.cpp once per backend.
#pragma once

#include "common/kernels.h"

namespace daod::DAOD_BACKEND {

void roi_align(const RoiAlignArgs& args, KernelContext& context);
void roi_align_backward(const RoiAlignArgs& args, KernelContext& context);
void nms(const NmsArgs& args, KernelContext& context);
void match_boxes(const MatchArgs& args, KernelContext& context);
void reverse_gradient(const ReverseGradientArgs& args, KernelContext& context);
void patch_loss(const PatchLossForwardArgs& args, KernelContext& context);
void patch_loss_backward(const PatchLossBackwardArgs& args, KernelContext& context);
void conv(const ConvArgs& args, KernelContext& context);
void conv_gradients(const ConvGradientArgs& args, KernelContext& context);
void quantize_weight(const QuantizeWeightArgs& args, KernelContext& context);
void quantized_conv(const QuantizedConvArgs& args, KernelContext& context);
void quantized_attention(const QuantizedAttentionArgs& args, KernelContext& context);

extern const KernelTable kKernels;

}  // namespace daod::DAOD_BACKEND
