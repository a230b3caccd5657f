// Greedy non-maximum suppression over a batch of images.
#pragma once

#include <cmath>

#include "common/box.h"

namespace daod {

struct NmsArgs {
  int64_t batch_size, candidate_count, max_output;
  const Box* boxes;       // [batch_size, candidate_count]
  const float* scores;    // [batch_size, candidate_count]
  const int64_t* groups;  // [batch_size, candidate_count], or null for one group
  const int64_t* order;   // [batch_size, candidate_count] argsort of scores; see nms_needs_order
  float iou_threshold;
  float score_threshold;  // NaN disables it
  int64_t* indices;       // [batch_size, max_output]
  int64_t* counts;        // [batch_size]

  DAOD_INLINE bool passes_score_threshold(float score) const {
    return !std::isnan(score) && !(score <= score_threshold);
  }

  DAOD_INLINE int64_t get_group(int64_t image, int64_t index) const {
    return groups == nullptr ? 0 : groups[image * candidate_count + index];
  }
};

}  // namespace daod
