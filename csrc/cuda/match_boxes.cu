// Box matching with one thread per box. For low-quality matches, a first kernel computes each
// ground-truth box's maximum IoU. The second recomputes the IoUs, bitwise identically, so the IoU
// matrix is never stored.
#include "cuda/cuda_helpers.cuh"

namespace daod::cuda {
namespace {

struct BoxIndex {
  int64_t image, index;
};

__device__ __forceinline__ BoxIndex get_box_index(const MatchArgs& args) {
  const int64_t blocks_per_image = ceil_div(args.box_count, kThreadsPerBlock);
  return {blockIdx.x / blocks_per_image,
          blockIdx.x % blocks_per_image * kThreadsPerBlock + threadIdx.x};
}

// `gt_max_ious` [batch_size, gt_count] must be zero-initialised. It holds float bit patterns, which
// order like integers for positive values.
__global__ void __launch_bounds__(kThreadsPerBlock)
    compute_gt_max_ious_kernel(const __grid_constant__ MatchArgs args, int* gt_max_ious) {
  const auto [image, index] = get_box_index(args);
  const Box box = args.boxes[image * args.image_stride + minimum(index, args.box_count - 1)];
  for (int64_t gt_offset = image * args.gt_count; gt_offset < (image + 1) * args.gt_count;
       ++gt_offset) {
    if (args.gt_labels[gt_offset] <= 0) continue;
    const float iou_value = maximum(box_iou(args.gt_boxes[gt_offset], box), 0.0F);
    if (__ballot_sync(kFullMask, iou_value > 0) == 0) continue;
    const float warp_max_iou =
        warp_reduce(iou_value, [](float a, float b) { return maximum(a, b); });
    if (get_lane_index() == 0) atomicMax(gt_max_ious + gt_offset, __float_as_int(warp_max_iou));
  }
}

// `gt_max_ious` is null if allow_low_quality is false.
__global__ void __launch_bounds__(kThreadsPerBlock)
    match_boxes_kernel(const __grid_constant__ MatchArgs args, const int* gt_max_ious) {
  const auto [image, index] = get_box_index(args);
  if (index >= args.box_count) return;
  const Box box = args.boxes[image * args.image_stride + index];
  BestMatch<float, int> best;
  bool is_low_quality_match = false;
  for (int gt_index = 0; gt_index < args.gt_count; ++gt_index) {
    const int64_t gt_offset = image * args.gt_count + gt_index;
    if (args.gt_labels[gt_offset] > 0) {
      const float iou_value = best.update_with_object(box, args.gt_boxes[gt_offset], gt_index);
      if (gt_max_ious != nullptr && iou_value > 0 &&
          __float_as_int(iou_value) == gt_max_ious[gt_offset])
        is_low_quality_match = true;
    } else if (args.gt_labels[gt_offset] < 0) {
      best.update_with_ignore_region(box, args.gt_boxes[gt_offset]);
    }
  }
  args.matches[image * args.box_count + index] =
      is_low_quality_match ? best.gt_index : best.get_match(args);
}

}  // namespace

void match_boxes(const MatchArgs& args, KernelContext& context) {
  const Grid grid{args.batch_size * ceil_div(args.box_count, kThreadsPerBlock)};
  int* gt_max_ious = nullptr;
  if (const int64_t count = args.batch_size * args.gt_count; args.allow_low_quality && count > 0) {
    gt_max_ious = context.allocate_scratch<int>(count);
    check_cuda(cudaMemsetAsync(gt_max_ious, 0, count * sizeof(int),
                               static_cast<cudaStream_t>(context.get_stream())));
    launch_kernel(compute_gt_max_ious_kernel, grid, kThreadsPerBlock, context, args, gt_max_ious);
  }
  launch_kernel(match_boxes_kernel, grid, kThreadsPerBlock, context, args, gt_max_ious);
}

}  // namespace daod::cuda
