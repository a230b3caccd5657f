#include "ops/call_context.h"

namespace daod::ops {

Tensor match_boxes(const Tensor& boxes, const Tensor& gt_boxes, const Tensor& gt_labels, double low,
                   double high, bool allow_low_quality) {
  CallContext context("match_boxes", boxes);
  context.check_argument(low <= high, "low must not exceed high");
  MatchArgs args{};
  args.gt_boxes = context.get_checked_data<Box>("gt_boxes", gt_boxes, ScalarType::Float,
                                                {kAnySize, kAnySize, 4});
  args.batch_size = gt_boxes.size(0);
  args.gt_count = gt_boxes.size(1);
  args.gt_labels = context.get_checked_data<int64_t>("gt_labels", gt_labels, ScalarType::Long,
                                                     {args.batch_size, args.gt_count});
  const bool is_shared = boxes.dim() == 2;
  args.boxes = is_shared
                   ? context.get_checked_data<Box>("boxes", boxes, ScalarType::Float, {kAnySize, 4})
                   : context.get_checked_data<Box>("boxes", boxes, ScalarType::Float,
                                                   {args.batch_size, kAnySize, 4});
  args.box_count = boxes.size(is_shared ? 0 : 1);
  args.image_stride = is_shared ? 0 : args.box_count;
  args.low_threshold = static_cast<float>(low);
  args.high_threshold = static_cast<float>(high);
  args.allow_low_quality = allow_low_quality;

  Tensor matches = context.empty({args.batch_size, args.box_count}, ScalarType::Long);
  args.matches = get_mutable_data<int64_t>(matches);
  get_backend().kernels->match_boxes(args, context);
  return matches;
}

}  // namespace daod::ops
