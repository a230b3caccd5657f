// The interface that a backend implements. Kernels take raw pointers and sizes, not tensors.
#pragma once

#include "common/conv.h"
#include "common/match_boxes.h"
#include "common/nms.h"
#include "common/patch_loss.h"
#include "common/quantized.h"
#include "common/reverse_gradient.h"
#include "common/roi_align.h"

namespace daod {

// Provides the stream and scratch memory for the duration of one op call.
class KernelContext {
 public:
  virtual ~KernelContext() = default;

  // Returns the current cudaStream_t, or null on the CPU.
  virtual void* get_stream() const = 0;

  // Returns uninitialised device memory for `count` elements from torch's allocator.
  template <typename T>
  T* allocate_scratch(int64_t count) {
    return static_cast<T*>(allocate(count * static_cast<int64_t>(sizeof(T))));
  }

 private:
  virtual void* allocate(int64_t bytes) = 0;
};

// Every kernel writes all elements of its outputs and accepts empty dimensions. For the
// CPU-only kernels, only batch_size may be 0.
struct KernelTable {
  void (*roi_align)(const RoiAlignArgs&, KernelContext&);
  void (*roi_align_backward)(const RoiAlignArgs&, KernelContext&);
  void (*nms)(const NmsArgs&, KernelContext&);
  void (*match_boxes)(const MatchArgs&, KernelContext&);
  void (*reverse_gradient)(const ReverseGradientArgs&, KernelContext&);
  void (*patch_loss)(const PatchLossForwardArgs&, KernelContext&);
  void (*patch_loss_backward)(const PatchLossBackwardArgs&, KernelContext&);

  // CPU only.
  void (*conv)(const ConvArgs&, KernelContext&) = nullptr;
  void (*conv_gradients)(const ConvGradientArgs&, KernelContext&) = nullptr;
  void (*quantize_weight)(const QuantizeWeightArgs&, KernelContext&) = nullptr;
  void (*quantized_conv)(const QuantizedConvArgs&, KernelContext&) = nullptr;
  void (*quantized_attention)(const QuantizedAttentionArgs&, KernelContext&) = nullptr;
};

}  // namespace daod
