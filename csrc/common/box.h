// Box area, intersection and IoU. V is float, or a SIMD vector with one box per lane.
//
// The operations and their order match torchvision's, and the build disables FMA contraction, so an
// IoU is bitwise identical in torchvision, on every instruction set and on the GPU.
#pragma once

#include "common/scalar.h"

namespace daod {

template <typename V>
struct BasicBox {
  V x1, y1, x2, y2;
};

using Box = BasicBox<float>;

template <typename V>
DAOD_INLINE V box_area(const BasicBox<V>& box) {
  return (box.x2 - box.x1) * (box.y2 - box.y1);
}

template <typename V>
DAOD_INLINE V box_intersection(const BasicBox<V>& a, const BasicBox<V>& b) {
  const V width = maximum(minimum(a.x2, b.x2) - maximum(a.x1, b.x1), V{});
  const V height = maximum(minimum(a.y2, b.y2) - maximum(a.y1, b.y1), V{});
  return width * height;
}

// Returns NaN if any coordinate is NaN. NaN exceeds no threshold, so such a box overlaps nothing.
template <typename V>
DAOD_INLINE V box_iou(const BasicBox<V>& a, const BasicBox<V>& b) {
  const V intersection_area = box_intersection(a, b);
  return intersection_area / (box_area(a) + box_area(b) - intersection_area);
}

}  // namespace daod
