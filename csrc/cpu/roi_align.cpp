// ROI Align forward, vectorised over channels. Each task is a few spatially adjacent ROIs.
#include <algorithm>
#include <memory>

#include "common/backend.h"
#include "cpu/parallel.h"
#include "cpu/roi_align_helpers.h"

namespace daod::DAOD_BACKEND {
namespace {

constexpr int64_t kMaxUnstagedChannels = 4;  // more NCHW channels are copied to NHWC first

// Returns the index of `pixel` in `used_pixels`, appending it unless it is one of the last two.
int64_t find_or_append(std::vector<int>& used_pixels, int pixel) {
  const int64_t size = std::ssize(used_pixels);
  for (int64_t index = maximum<int64_t>(size - 2, 0); index < size; ++index) {
    if (used_pixels[index] == pixel) return index;
  }
  used_pixels.push_back(pixel);
  return size;
}

template <typename T>
class RoiPooler {
 public:
  using AccT = AccType<T>;

  explicit RoiPooler(const RoiAlignArgs& args)
      : args_(args), bin_count_(int64_t{args.pooled.height} * args.pooled.width) {
    if (!is_nchw(args, args.pooled)) return;
    buffer_ = std::make_unique_for_overwrite<T[]>(bin_count_ * args.channels);
    for (int64_t bin = 0; bin < bin_count_; ++bin) {
      output_copies_.push_back({bin * args.channels, bin});
    }
  }

  void pool_roi(int64_t index) {
    const auto roi = decode_roi<AccT>(args_, index);
    T* output = args_.pooled.get_pointer<T>(index);
    if (roi.level < 0) return fill_zeros(output, bin_count_ * args_.channels);

    const FeatureMap& map = args_.levels[roi.level];
    T* bins = buffer_ ? buffer_.get() : output;
    if (is_nchw(args_, map) && args_.channels > kMaxUnstagedChannels) {
      pool_staged(roi, map, bins);
    } else {
      pool_unstaged(roi, map, bins);
    }
    if (buffer_) copy_pixels(bins, 1, output, bin_count_, output_copies_, args_.channels);
  }

 private:
  void pool_unstaged(const Roi<AccT>& roi, const FeatureMap& map, T* bins) {
    rows_.fill(roi.rows, args_.pooled.height, 0, map.height,
               [&](int y) { return y * map.row_stride; });
    columns_.fill(roi.columns, args_.pooled.width, 0, map.width,
                  [&](int x) { return x * map.column_stride; });
    const int64_t contiguous_channels = is_nchw(args_, map) ? 1 : args_.channels;
    for (int64_t c = 0; c < args_.channels; c += contiguous_channels) {
      pool_bins(map.get_pointer<const T>(roi.image) + c * map.channel_stride, contiguous_channels,
                bins + c);
    }
  }

  // NCHW input: copy only the sampled pixels to an NHWC buffer, one channel slice at a time.
  void pool_staged(const Roi<AccT>& roi, const FeatureMap& map, T* bins) {
    const int64_t slice_size = minimum(kRoiUnroll * kLanes<AccT>, args_.channels);
    used_rows_.clear();
    used_columns_.clear();
    columns_.fill(roi.columns, args_.pooled.width, 0, map.width,
                  [&](int x) { return find_or_append(used_columns_, x) * slice_size; });
    const int64_t pitch = std::ssize(used_columns_) * slice_size;
    rows_.fill(roi.rows, args_.pooled.height, 0, map.height,
               [&](int y) { return find_or_append(used_rows_, y) * pitch; });

    input_copies_.resize(used_rows_.size() * used_columns_.size());
    PixelCopy* next_copy = input_copies_.data();
    int64_t size = 0;
    for (const int y : used_rows_) {
      for (const int x : used_columns_) {
        *next_copy++ = {y * map.row_stride + x * map.column_stride, size};
        size += slice_size;
      }
    }
    if (std::ssize(staging_) < size) staging_.resize(size);
    for (int64_t first = 0; first < args_.channels; first += slice_size) {
      const int64_t count = minimum(slice_size, args_.channels - first);
      const T* planes = map.get_pointer<const T>(roi.image) + first * map.channel_stride;
      copy_pixels(planes, map.channel_stride, staging_.data(), 1, input_copies_, count);
      pool_bins(staging_.data(), count, bins + first);
    }
  }

  void pool_bins(const T* source, int64_t channels, T* bin) const {
    for (int i = 0; i < args_.pooled.height; ++i) {
      for (int j = 0; j < args_.pooled.width; ++j, bin += args_.channels) {
        const auto rows = rows_[i];
        const auto columns = columns_[j];
        for_each_register_block<AccT, kRoiUnroll>(
            channels, [&]<typename V, int N>(int64_t c) DAOD_ALWAYS_INLINE {
              interpolate_bin<V, N>(source + c, rows, columns, bin + c);
            });
      }
    }
  }

  template <typename V, int N>
  static DAOD_INLINE void interpolate_bin(const T* source, std::span<const PixelWeight<AccT>> rows,
                                          std::span<const PixelWeight<AccT>> columns, T* bin) {
    RegisterBlock<V, N> sums{};
    for (const PixelWeight<AccT> y : rows) {
      for (const PixelWeight<AccT> x : columns) {
        sums.add_scaled(y.weight * x.weight,
                        RegisterBlock<V, N>::load_from(source + y.offset + x.offset));
      }
    }
    sums.store_to(bin);
  }

  const RoiAlignArgs& args_;
  int64_t bin_count_;
  WeightTable<AccT> rows_, columns_;
  std::vector<int> used_rows_, used_columns_;
  std::vector<T> staging_;
  std::vector<PixelCopy> input_copies_;
  std::unique_ptr<T[]> buffer_;  // NHWC staging buffer for NCHW output
  std::vector<PixelCopy> output_copies_;
};

// Returns (spatial key, ROI index) pairs, sorted so that nearby ROIs are adjacent and share cache.
template <typename AccT>
std::vector<std::pair<int64_t, int64_t>> sort_rois_spatially(const RoiAlignArgs& args) {
  std::vector<std::pair<int64_t, int64_t>> order(args.roi_count);
  for (int64_t index = 0; index < args.roi_count; ++index) {
    const auto roi = decode_roi<AccT>(args, index);
    order[index] = {0, index};
    if (roi.level < 0) continue;
    const int64_t map = roi.image * kMaxLevels + roi.level;
    const int64_t band = roi.rows.get_first_pixel(args.pooled.height / 2) / 16;
    order[index].first =
        (map << 36) + (band << 20) + roi.columns.get_first_pixel(args.pooled.width / 2);
  }
  std::ranges::sort(order);
  return order;
}

}  // namespace

void roi_align(const RoiAlignArgs& args, KernelContext& /*context*/) {
  constexpr int64_t kGrainSize = 8;
  dispatch_dtype(args.dtype, [&]<typename T>(T) {
    const auto order = sort_rois_spatially<AccType<T>>(args);
    run_workers(ceil_div(args.roi_count, kGrainSize), estimate_pooling_work(args),
                [&](TaskQueue& queue) {
                  RoiPooler<T> pooler(args);
                  queue.process_all([&](int64_t task) {
                    const int64_t end = minimum(args.roi_count, (task + 1) * kGrainSize);
                    for (int64_t i = task * kGrainSize; i < end; ++i) {
                      pooler.pool_roi(order[i].second);
                    }
                  });
                });
  });
}

}  // namespace daod::DAOD_BACKEND
