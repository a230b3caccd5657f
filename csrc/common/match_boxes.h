// Matching of anchors or proposals to ground-truth boxes, as in torchvision's Matcher.
#pragma once

#include "common/box.h"

namespace daod {

constexpr int64_t kBackground = -1;
constexpr int64_t kIgnored = -2;

struct MatchArgs {
  int64_t batch_size, box_count, gt_count;
  const Box* boxes;          // [batch_size, box_count], or [box_count] if shared by all images
  int64_t image_stride;      // of `boxes`
  const Box* gt_boxes;       // [batch_size, gt_count]
  const int64_t* gt_labels;  // [batch_size, gt_count]: > 0 object, 0 padding, < 0 ignore region
  float low_threshold, high_threshold;
  bool allow_low_quality;
  int64_t* matches;  // [batch_size, box_count]
};

// The running best match of one box. V is float or a SIMD vector; Index has the same lane count.
template <typename V, typename Index>
struct BestMatch {
  V max_iou = V{} - 1;  // negative until the first object
  Index gt_index = Index{};
  Index in_ignore_region = Index{};

  // Returns the IoU with gt_box, with NaN mapped to 0. Ties go to the lowest index.
  DAOD_INLINE V update_with_object(const BasicBox<V>& box, const BasicBox<V>& gt_box, int index) {
    const V current_iou = maximum(box_iou(gt_box, box), V{});
    gt_index = current_iou > max_iou ? Index{} + index : gt_index;
    max_iou = maximum(current_iou, max_iou);
    return current_iou;
  }

  DAOD_INLINE void update_with_ignore_region(const BasicBox<V>& box,
                                             const BasicBox<V>& ignore_region) {
    const V intersection_area = box_intersection(ignore_region, box);
    // The last condition rejects an ignore region with a NaN coordinate.
    in_ignore_region |= intersection_area > 0 &&
                        intersection_area + intersection_area >= box_area(box) &&
                        box_area(ignore_region) > 0;
  }

  DAOD_INLINE Index get_match(const MatchArgs& args) const {
    const Index ignored = Index{} + int{kIgnored};
    const Index background = in_ignore_region != 0 ? ignored : Index{} + int{kBackground};
    const Index foreground = max_iou < args.high_threshold ? ignored : gt_index;
    return max_iou < maximum(args.low_threshold, 0.0F) ? background : foreground;
  }
};

}  // namespace daod
