// Greedy NMS. Each candidate is compared with the boxes kept so far, one SIMD vector at a time.
// Kept boxes are indexed by group and x1, so most comparisons are skipped.
#include <algorithm>
#include <array>
#include <numeric>
#include <span>
#include <vector>

#include "common/backend.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"

namespace daod::DAOD_BACKEND {
namespace {

struct Candidate {
  uint32_t key;  // ascends as the score descends
  uint32_t index;
};

uint32_t make_sort_key(float score) {
  const auto bits = std::bit_cast<uint32_t>(score + 0.0F);  // -0 ties with 0
  return bits >> 31 != 0 ? bits : ~bits & 0x7fffffff;
}

// Returns the candidates above the score threshold in descending score order (stable radix sort).
std::vector<Candidate> sort_candidates(const NmsArgs& args, int64_t image) {
  const float* scores = args.scores + image * args.candidate_count;
  std::vector<Candidate> candidates;
  candidates.reserve(args.candidate_count);
  for (uint32_t index = 0; index < args.candidate_count; ++index) {
    if (args.passes_score_threshold(scores[index])) {
      candidates.push_back({make_sort_key(scores[index]), index});
    }
  }
  std::vector<Candidate> buffer(candidates.size());
  for (int shift = 0; shift < 32; shift += 8) {
    std::array<uint32_t, 256> bucket_offsets{};
    for (const Candidate& candidate : candidates) ++bucket_offsets[(candidate.key >> shift) & 255];
    std::exclusive_scan(bucket_offsets.begin(), bucket_offsets.end(), bucket_offsets.begin(), 0U);
    for (const Candidate& candidate : candidates) {
      buffer[bucket_offsets[(candidate.key >> shift) & 255]++] = candidate;
    }
    candidates.swap(buffer);
  }
  return candidates;
}

// A spatial index of one image's kept boxes. A cell holds the boxes of one group bucket whose x1
// lies in one vertical strip. Groups share a bucket only if there are many of them.
class KeptBoxIndex {
 public:
  KeptBoxIndex(const NmsArgs& args, int64_t image, std::span<const Candidate> candidates)
      : iou_threshold_(args.iou_threshold) {
    const Box* boxes = args.boxes + image * args.candidate_count;
    float max_x1 = -INFINITY;
    uint64_t group_bits = 0;
    for (const Candidate& candidate : candidates) {
      min_x1_ = minimum(boxes[candidate.index].x1, min_x1_);
      max_x1 = maximum(boxes[candidate.index].x1, max_x1);
      group_bits |= static_cast<uint64_t>(args.get_group(image, candidate.index));
    }
    bucket_count_ = static_cast<int64_t>(std::bit_ceil(group_bits % kMaxBuckets + 1));
    const int64_t max_kept = minimum<int64_t>(std::ssize(candidates), args.max_output);
    strip_count_ = clamp<int64_t>(max_kept / bucket_count_ / kBoxesPerStrip, 1, kMaxStrips);
    strips_per_pixel_ = static_cast<float>(strip_count_) / (max_x1 - min_x1_);

    // Reserve capacity in each cell for all its candidates, rounded up to whole vectors.
    cells_.resize(bucket_count_ * strip_count_);
    for (const Candidate& candidate : candidates) {
      ++cells_[get_cell_index(args.get_group(image, candidate.index), boxes[candidate.index].x1)]
            .end;
    }
    int64_t size = 0;
    for (Cell& cell : cells_) {
      const int64_t capacity = ceil_div(cell.end, kLaneCount) * kLaneCount;
      cell = {size, size};
      size += capacity;
    }
    boxes_.resize(size / kLaneCount);
    if (args.groups != nullptr) groups_.resize(size);
  }

  void add(const Box& box, int64_t group) {
    const int64_t slot = cells_[get_cell_index(group, box.x1)].end++;
    set_lane(boxes_[slot / kLaneCount], slot % kLaneCount, box);
    if (!groups_.empty()) groups_[slot] = group;
  }

  bool is_suppressed(const Box& box, int64_t group) const {
    // If IoU > t, the intersection covers more than t of each box's width, which bounds the
    // difference in x1. The factor 0.999 is a margin for rounding error.
    int64_t first = get_cell_index(group, NAN);
    int64_t last = first + strip_count_ - 1;
    if (const float t = iou_threshold_ * 0.999F; t > 0) {
      const float max_shift = (1 - t) * (box.x2 - box.x1);
      first = get_cell_index(group, box.x1 - max_shift / t);
      last = get_cell_index(group, box.x1 + max_shift);
    }
    const BasicBox<FloatVec> candidate = broadcast(box);
    for (int64_t index = first; index <= last; ++index) {
      const Cell& cell = cells_[index];
      for (int64_t slot = cell.begin; slot < cell.end; slot += kLaneCount) {
        uint32_t overlap_mask =
            to_bitmask(box_iou(boxes_[slot / kLaneCount], candidate) > iou_threshold_);
        for (; overlap_mask != 0; overlap_mask &= overlap_mask - 1) {
          const int64_t overlap_slot = slot + std::countr_zero(overlap_mask);
          if (overlap_slot < cell.end && (groups_.empty() || groups_[overlap_slot] == group)) {
            return true;
          }
        }
      }
    }
    return false;
  }

 private:
  static constexpr int64_t kLaneCount = kLanes<float>;
  static constexpr uint64_t kMaxBuckets = 128;
  static constexpr int64_t kMaxStrips = 128;
  static constexpr int64_t kBoxesPerStrip = 48;

  struct Cell {
    int64_t begin, end;
  };

  int64_t get_cell_index(int64_t group, float x) const {
    const float strip =
        clamp((x - min_x1_) * strips_per_pixel_, 0.0F, static_cast<float>(strip_count_ - 1));
    return (group & (bucket_count_ - 1)) * strip_count_ + static_cast<int64_t>(strip);
  }

  float iou_threshold_;
  float min_x1_ = INFINITY;
  float strips_per_pixel_;
  int64_t bucket_count_, strip_count_;
  std::vector<Cell> cells_;
  std::vector<BasicBox<FloatVec>> boxes_;
  std::vector<int64_t> groups_;
};

void run_image_nms(const NmsArgs& args, int64_t image) {
  const std::vector<Candidate> candidates = sort_candidates(args, image);
  KeptBoxIndex kept(args, image, candidates);
  int64_t* indices = args.indices + image * args.max_output;
  int64_t count = 0;
  for (const Candidate& candidate : candidates) {
    if (count == args.max_output) break;
    const Box& box = args.boxes[image * args.candidate_count + candidate.index];
    const int64_t group = args.get_group(image, candidate.index);
    if (kept.is_suppressed(box, group)) continue;
    kept.add(box, group);
    indices[count++] = candidate.index;
  }
  fill_zeros(indices + count, args.max_output - count);
  args.counts[image] = count;
}

}  // namespace

void nms(const NmsArgs& args, KernelContext& /*context*/) {
  parallel_for(args.batch_size, 1, 128 * args.candidate_count,
               [&](int64_t image, int64_t /*end*/) { run_image_nms(args, image); });
}

}  // namespace daod::DAOD_BACKEND
