#include "ops/ops.h"

namespace daod::ops {

void register_kernels(torch::stable::detail::StableLibrary& library) {
  library.impl("roi_align", TORCH_BOX(&roi_align));
  library.impl("roi_align_backward", TORCH_BOX(&roi_align_backward));
  library.impl("segmented_nms", TORCH_BOX(&segmented_nms));
  library.impl("match_boxes", TORCH_BOX(&match_boxes));
  library.impl("reverse_gradient", TORCH_BOX(&reverse_gradient));
  library.impl("patch_domain_loss", TORCH_BOX(&patch_domain_loss));
  library.impl("patch_domain_loss_backward", TORCH_BOX(&patch_domain_loss_backward));
}

}  // namespace daod::ops
