// Helpers for ROI Align forward and backward: interpolation weight tables and layout conversion.
#pragma once

#include <span>
#include <vector>

#include "common/roi_align.h"
#include "cpu/vector.h"

namespace daod::DAOD_BACKEND {

// The number of channel vectors held in registers while a bin's pixels are accumulated.
constexpr int kRoiUnroll = kVectorBytes == 64 ? 4 : 8;

template <typename AccT>
struct PixelWeight {
  int64_t offset;  // of a row or a column, in elements
  AccT weight;
};

// The interpolation weights of each bin along one axis of a ROI.
template <typename AccT>
class WeightTable {
 public:
  // Computes the weights of pixels [begin, end). `get_offset(pixel)` is called in nearly ascending
  // pixel order.
  template <typename GetOffset>
  void fill(const RoiAxis<AccT>& axis, int bin_count, int begin, int end,
            const GetOffset& get_offset) {
    const int64_t max_count =
        bin_count * minimum<int64_t>(2 * int64_t{axis.sample_count}, end - begin);
    if (std::ssize(weights_) < max_count) weights_.resize(max_count);
    bin_starts_.resize(bin_count + 1);
    PixelWeight<AccT>* next = weights_.data();
    for (int bin = 0; bin < bin_count; ++bin) {
      bin_starts_[bin] = next;
      if (axis.get_last_pixel(bin) < begin || axis.get_first_pixel(bin) >= end) continue;
      axis.for_each_weight(bin, [&](int pixel, AccT weight) {
        if (pixel >= begin && pixel < end) *next++ = {get_offset(pixel), weight};
      });
    }
    bin_starts_[bin_count] = next;
  }

  std::span<const PixelWeight<AccT>> operator[](int bin) const {
    return {bin_starts_[bin], bin_starts_[bin + 1]};
  }
  bool empty() const { return bin_starts_.front() == bin_starts_.back(); }

 private:
  std::vector<PixelWeight<AccT>> weights_;
  std::vector<const PixelWeight<AccT>*> bin_starts_;
};

inline bool is_nchw(const RoiAlignArgs& args, const FeatureMap& map) {
  return map.channel_stride != 1 && args.channels > 1;
}

// The offsets of a pixel's first channel in the source and destination buffers.
struct PixelCopy {
  int64_t from, to;
};

// Copies pixels between two memory layouts, given the channel stride of each.
template <typename From, typename To>
DAOD_INLINE void copy_pixels(const From* from, int64_t from_stride, To* to, int64_t to_stride,
                             std::span<const PixelCopy> copies, int64_t channels) {
  int64_t channel = 0;
  const auto copy_channels = [&]<int kPlanes>() DAOD_ALWAYS_INLINE {
    for (; channel + kPlanes <= channels; channel += kPlanes) {
      const From* source = from + channel * from_stride;
      To* destination = to + channel * to_stride;
      for (const PixelCopy pixel : copies) {
#pragma GCC unroll 4
        for (int c = 0; c < kPlanes; ++c) {
          destination[pixel.to + c * to_stride] =
              static_cast<To>(source[pixel.from + c * from_stride]);
        }
      }
    }
  };
  copy_channels.template operator()<4>();  // 4 channel planes fit in one cache set
  copy_channels.template operator()<1>();
}

// Returns the `work` for run_workers. The fixed cost of a bin is about that of 16 channels.
inline int64_t estimate_pooling_work(const RoiAlignArgs& args) {
  return 4 * args.roi_count * (args.channels + 16) * args.pooled.height * args.pooled.width;
}

}  // namespace daod::DAOD_BACKEND
