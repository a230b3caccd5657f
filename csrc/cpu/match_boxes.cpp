// Box matching with one box per SIMD lane. The IoU matrix is not stored: only each ground-truth
// box's maximum per chunk of boxes, which identifies the chunks that the low-quality pass revisits.
#include <algorithm>
#include <vector>

#include "common/backend.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"

namespace daod::DAOD_BACKEND {
namespace {

constexpr int64_t kChunkSize = 512;
constexpr int64_t kLaneCount = kLanes<float>;

class BoxChunk {
 public:
  BoxChunk(const MatchArgs& args, int64_t image, int64_t begin)
      : args_(args),
        gt_boxes_(args.gt_boxes + image * args.gt_count),
        gt_labels_(args.gt_labels + image * args.gt_count),
        matches_(args.matches + image * args.box_count + begin),
        count_(minimum(kChunkSize, args.box_count - begin)),
        vector_count_(ceil_div(count_, kLaneCount)) {
    const Box* boxes = args.boxes + image * args.image_stride + begin;
    for (int64_t i = 0; i < vector_count_ * kLaneCount; ++i) {
      const Box& box = boxes[minimum(i, count_ - 1)];
      set_lane(boxes_[i / kLaneCount], i % kLaneCount, box);
      enclosing_box_ = {minimum(box.x1, enclosing_box_.x1), minimum(box.y1, enclosing_box_.y1),
                        maximum(box.x2, enclosing_box_.x2), maximum(box.y2, enclosing_box_.y2)};
    }
  }

  // Finds each box's best match, and writes each object's maximum IoU in this chunk to `max_ious`.
  void find_best_matches(float* max_ious) {
    bool is_first = true;  // The first object is the argmax when all IoUs are 0.
    for (int g = 0; g < args_.gt_count; ++g) {
      max_ious[g] = 0;
      const bool may_overlap = box_intersection(gt_boxes_[g], enclosing_box_) != 0;
      const BasicBox<FloatVec> gt_box = broadcast(gt_boxes_[g]);
      if (gt_labels_[g] > 0 && (may_overlap || is_first)) {
        is_first = false;
        FloatVec max_iou{};
        for (int64_t v = 0; v < vector_count_; ++v) {
          max_iou = maximum(best_[v].update_with_object(boxes_[v], gt_box, g), max_iou);
        }
        for (int lane = 0; lane < kLaneCount; ++lane) {
          max_ious[g] = maximum(max_iou[lane], max_ious[g]);
        }
      } else if (gt_labels_[g] < 0 && may_overlap) {
        for (int64_t v = 0; v < vector_count_; ++v) {
          best_[v].update_with_ignore_region(boxes_[v], gt_box);
        }
      }
    }
  }

  void write_matches() const {
    for (int64_t v = 0; v < vector_count_; ++v) {
      const IntVec matches = best_[v].get_match(args_);
      const int64_t valid_lanes = minimum(kLaneCount, count_ - v * kLaneCount);
      for (int64_t lane = 0; lane < valid_lanes; ++lane) {
        matches_[v * kLaneCount + lane] = matches[lane];
      }
    }
  }

  // Matches each box whose IoU with object `g` equals `max_iou` to that box's own best object,
  // regardless of the thresholds.
  void set_low_quality_matches(int g, float max_iou) const {
    const BasicBox<FloatVec> gt_box = broadcast(gt_boxes_[g]);
    for (int64_t v = 0; v < vector_count_; ++v) {
      for (uint32_t lane_mask = to_bitmask(box_iou(gt_box, boxes_[v]) == max_iou); lane_mask != 0;
           lane_mask &= lane_mask - 1) {
        const int lane = std::countr_zero(lane_mask);
        if (v * kLaneCount + lane < count_) {
          matches_[v * kLaneCount + lane] = best_[v].gt_index[lane];
        }
      }
    }
  }

 private:
  const MatchArgs& args_;
  const Box* gt_boxes_;
  const int64_t* gt_labels_;
  int64_t* matches_;
  int64_t count_, vector_count_;
  Box enclosing_box_{INFINITY, INFINITY, -INFINITY, -INFINITY};
  BasicBox<FloatVec> boxes_[kChunkSize / kLaneCount]{};
  BestMatch<FloatVec, IntVec> best_[kChunkSize / kLaneCount];
};

}  // namespace

void match_boxes(const MatchArgs& args, KernelContext& context) {
  const int64_t chunk_count = ceil_div(args.box_count, kChunkSize);
  const int64_t task_count = args.batch_size * chunk_count;
  const int64_t work = kChunkSize * (args.gt_count + 8);
  auto* max_ious = context.allocate_scratch<float>(task_count * args.gt_count);
  parallel_for(task_count, 1, work, [&](int64_t task, int64_t /*end*/) {
    BoxChunk chunk(args, task / chunk_count, task % chunk_count * kChunkSize);
    chunk.find_best_matches(max_ious + task * args.gt_count);
    chunk.write_matches();
  });
  if (!args.allow_low_quality) return;

  std::vector<float> image_max_ious(args.batch_size * args.gt_count);
  for (int64_t task = 0; task < task_count; ++task) {
    float* image_max = image_max_ious.data() + task / chunk_count * args.gt_count;
    for (int g = 0; g < args.gt_count; ++g) {
      image_max[g] = maximum(max_ious[task * args.gt_count + g], image_max[g]);
    }
  }
  parallel_for(task_count, 1, work / 4, [&](int64_t task, int64_t /*end*/) {
    const float* image_max = image_max_ious.data() + task / chunk_count * args.gt_count;
    float* chunk_max = max_ious + task * args.gt_count;
    const auto contains_image_max = [&](int g) {
      return chunk_max[g] > 0 && chunk_max[g] == image_max[g];
    };
    int g = 0;
    while (g < args.gt_count && !contains_image_max(g)) ++g;
    if (g == args.gt_count) return;

    BoxChunk chunk(args, task / chunk_count, task % chunk_count * kChunkSize);
    chunk.find_best_matches(chunk_max);
    for (; g < args.gt_count; ++g) {
      if (contains_image_max(g)) chunk.set_low_quality_matches(g, chunk_max[g]);
    }
  });
}

}  // namespace daod::DAOD_BACKEND
