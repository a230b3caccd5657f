#include <array>
#include <limits>

#include "ops/call_context.h"

namespace daod::ops {
namespace {

// Returns the stable descending argsort of each row.
Tensor argsort_rows(const Tensor& scores) {
  using torch::stable::detail::from;
  using torch::stable::detail::to;
  std::array<StableIValue, 4> stack{from(scores), from(std::optional<bool>(true)), from(int64_t{1}),
                                    from(true)};
  TORCH_ERROR_CODE_CHECK(
      torch_call_dispatcher("aten::sort", "stable", stack.data(), TORCH_ABI_VERSION));
  to<Tensor>(stack[0]);  // takes ownership of the sorted scores, and frees them
  return to<Tensor>(stack[1]);
}

// torchvision compares an fp32 IoU with a double threshold. Rounding the threshold down to fp32
// gives the same comparison results.
float round_down(double threshold) {
  const auto nearest = static_cast<float>(threshold);
  return nearest > threshold ? std::nextafter(nearest, -INFINITY) : nearest;
}

}  // namespace

std::tuple<Tensor, Tensor> segmented_nms(const Tensor& boxes, const Tensor& scores,
                                         const OptionalTensor& groups, double iou_threshold,
                                         int64_t max_output,
                                         std::optional<double> score_threshold) {
  CallContext context("nms", boxes);
  NmsArgs args{};
  args.boxes =
      context.get_checked_data<Box>("boxes", boxes, ScalarType::Float, {kAnySize, kAnySize, 4});
  args.batch_size = boxes.size(0);
  args.candidate_count = boxes.size(1);
  args.scores = context.get_checked_data<float>("scores", scores, ScalarType::Float,
                                                {args.batch_size, args.candidate_count});
  args.groups = context.get_checked_data<int64_t>("groups", groups, ScalarType::Long,
                                                  {args.batch_size, args.candidate_count});
  context.check_argument(args.candidate_count <= std::numeric_limits<int32_t>::max(),
                         "boxes must have at most 2^31 - 1 entries per image");
  context.check_argument(max_output >= 0, "max_output must not be negative");
  context.check_argument(!std::isnan(iou_threshold), "iou_threshold must not be NaN");
  args.max_output = max_output;
  args.iou_threshold = round_down(iou_threshold);
  args.score_threshold = static_cast<float>(score_threshold.value_or(NAN));
  if (get_backend().nms_needs_order) {
    const Tensor order = context.keep_alive(argsort_rows(scores));
    args.order = context.get_checked_data<int64_t>("order", order, ScalarType::Long,
                                                   {args.batch_size, args.candidate_count});
  }

  const Tensor indices = context.empty({args.batch_size, max_output}, ScalarType::Long);
  const Tensor counts = context.empty({args.batch_size}, ScalarType::Long);
  args.indices = get_mutable_data<int64_t>(indices);
  args.counts = get_mutable_data<int64_t>(counts);
  get_backend().kernels->nms(args, context);
  return {indices, counts};
}

}  // namespace daod::ops
