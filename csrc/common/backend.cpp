#include "common/backend.h"

namespace daod::DAOD_BACKEND {

const KernelTable kKernels{
    .roi_align = roi_align,
    .roi_align_backward = roi_align_backward,
    .nms = nms,
    .match_boxes = match_boxes,
    .reverse_gradient = reverse_gradient,
    .patch_loss = patch_loss,
    .patch_loss_backward = patch_loss_backward,
#ifdef DAOD_VECTOR_BYTES  // a CPU backend
    .conv = conv,
    .conv_gradients = conv_gradients,
    .quantize_weight = quantize_weight,
    .quantized_conv = quantized_conv,
    .quantized_attention = quantized_attention,
#endif
};

}  // namespace daod::DAOD_BACKEND
