// ROI Align backward. Each task is one tile of a gradient map, so no two threads write the same
// pixel, and each pixel accumulates its ROIs and bins in the same order for any tile size.
#include <bit>
#include <memory>

#include "common/backend.h"
#include "cpu/parallel.h"
#include "cpu/roi_align_helpers.h"

namespace daod::DAOD_BACKEND {
namespace {

constexpr int kMaxTileSize = 64;  // a tile's rows and columns are tracked in 64-bit masks
constexpr int kMinTileSize = 8;

// Accumulates one tile's gradient in AccType: directly in the gradient map if that is NHWC and of
// that type, else in a buffer that is rounded once on output.
template <typename T>
class TileAccumulator {
 public:
  using AccT = AccType<T>;

  TileAccumulator(const RoiAlignArgs& args, int tile_size)
      : args_(args), buffer_size_(args.channels * tile_size * tile_size) {}

  void begin_tile(const Tile& tile) {
    const FeatureMap& map = args_.levels[tile.level];
    tile_ = tile;
    row_size_ = tile.width * args_.channels;
    used_rows_ = used_columns_ = 0;
    if (std::is_same_v<T, AccT> && !is_nchw(args_, map)) {
      sums_ = map.get_pointer<AccT>(tile.image, tile.top, tile.left);
      pitch_ = map.row_stride;
    } else {
      if (!buffer_) buffer_ = std::make_unique_for_overwrite<AccT[]>(buffer_size_);
      sums_ = buffer_.get();
      pitch_ = row_size_;
    }
  }

  void accumulate_roi(const Roi<AccT>& roi, int64_t index) {
    columns_.fill(roi.columns, args_.pooled.width, tile_.left, tile_.left + tile_.width,
                  [&](int x) {
                    used_columns_ |= uint64_t{1} << (x - tile_.left);
                    return (x - tile_.left) * args_.channels;
                  });
    if (columns_.empty()) return;
    rows_.fill(roi.rows, args_.pooled.height, tile_.top, tile_.top + tile_.height, [&](int y) {
      const int row = y - tile_.top;
      if (!is_set(used_rows_, row)) fill_zeros(sums_ + row * pitch_, row_size_);
      used_rows_ |= uint64_t{1} << row;
      return row * pitch_;
    });

    const FeatureMap& pooled = args_.pooled;
    const T* grad = pooled.get_pointer<const T>(index);
    if (!is_nchw(args_, pooled)) {
      return scatter_bins(grad, pooled.row_stride, pooled.column_stride);
    }
    // NCHW gradient: copy the bins that contribute to this tile to an NHWC buffer.
    const int64_t staging_pitch = pooled.width * args_.channels;
    staging_.resize(pooled.height * staging_pitch);
    copies_.clear();
    for_each_bin([&](int i, int j) {
      copies_.push_back({i * pooled.row_stride + j * pooled.column_stride,
                         i * staging_pitch + j * args_.channels});
    });
    copy_pixels(grad, pooled.channel_stride, staging_.data(), 1, copies_, args_.channels);
    scatter_bins(staging_.data(), staging_pitch, args_.channels);
  }

  void write_nhwc() const {
    for (int y = 0; y < tile_.height; ++y) {
      T* result = args_.levels[tile_.level].get_pointer<T>(tile_.image, tile_.top + y, tile_.left);
      if (!is_set(used_rows_, y)) {
        fill_zeros(result, row_size_);
      } else if constexpr (!std::is_same_v<T, AccT>) {
        const AccT* sums = sums_ + y * pitch_;
        for_each_vector<AccT>(row_size_,
                              [=]<typename V>(int64_t i) { store(result + i, load<V>(sums + i)); });
      }
    }
  }

  // Writes only the rows and columns that received a gradient. The map must be zero-initialised.
  void write_nchw() {
    const FeatureMap& map = args_.levels[tile_.level];
    copies_.clear();
    for (int y = 0; y < tile_.height; ++y) {
      for (uint64_t remaining = is_set(used_rows_, y) ? used_columns_ : 0; remaining != 0;
           remaining &= remaining - 1) {
        const int x = std::countr_zero(remaining);
        copies_.push_back({y * pitch_ + x * args_.channels, y * map.row_stride + x});
      }
    }
    T* corner = map.get_pointer<T>(tile_.image, tile_.top, tile_.left);
    copy_pixels(sums_, 1, corner, map.channel_stride, copies_, args_.channels);
  }

 private:
  static bool is_set(uint64_t bits, int index) { return ((bits >> index) & 1) != 0; }

  // Visits the bins that have a nonzero weight in this tile.
  template <typename Visit>
  DAOD_INLINE void for_each_bin(const Visit& visit) const {
    for (int i = 0; i < args_.pooled.height; ++i) {
      if (rows_[i].empty()) continue;
      for (int j = 0; j < args_.pooled.width; ++j) {
        if (!columns_[j].empty()) visit(i, j);
      }
    }
  }

  void scatter_bins(const T* grad, int64_t row_stride, int64_t column_stride) {
    AccT* sums = sums_;
    for_each_bin([&](int i, int j) DAOD_ALWAYS_INLINE {
      const T* bin = grad + i * row_stride + j * column_stride;
      const auto rows = rows_[i];
      const auto columns = columns_[j];
      for_each_register_block<AccT, kRoiUnroll>(
          args_.channels, [&]<typename V, int N>(int64_t c) DAOD_ALWAYS_INLINE {
            scatter_bin<V, N>(bin + c, rows, columns, sums + c);
          });
    });
  }

  template <typename V, int N>
  static DAOD_INLINE void scatter_bin(const T* bin, std::span<const PixelWeight<AccT>> rows,
                                      std::span<const PixelWeight<AccT>> columns, AccT* sums) {
    const auto grad = RegisterBlock<V, N>::load_from(bin);
    for (const PixelWeight<AccT> y : rows) {
      for (const PixelWeight<AccT> x : columns) {
        grad.add_scaled_to(sums + y.offset + x.offset, y.weight * x.weight);
      }
    }
  }

  const RoiAlignArgs& args_;
  Tile tile_{};
  int64_t buffer_size_, row_size_ = 0, pitch_ = 0;
  std::unique_ptr<AccT[]> buffer_;
  AccT* sums_ = nullptr;  // [row, column, channel]; initialised only in used_rows_
  uint64_t used_rows_ = 0, used_columns_ = 0;
  WeightTable<AccT> rows_, columns_;
  std::vector<T> staging_;
  std::vector<PixelCopy> copies_;
};

// Returns the largest tile size that fits in a core's cache and gives each thread several tiles.
int choose_tile_size(const RoiAlignArgs& args) {
  constexpr int64_t kMaxAccumulators = 1 << 16;
  const int64_t thread_count = get_thread_count();
  int tile_size = kMaxTileSize;
  while (tile_size > kMinTileSize &&
         (args.channels * tile_size * tile_size > kMaxAccumulators ||
          (thread_count > 1 && count_tiles(args, tile_size) < 4 * thread_count))) {
    tile_size /= 2;
  }
  return tile_size;
}

template <typename T>
void run_backward(const RoiAlignArgs& args) {
  using AccT = AccType<T>;
  std::vector<Roi<AccT>> rois(args.roi_count);
  std::vector<PixelBounds> bounds(args.roi_count);
  std::vector<std::vector<int64_t>> rois_by_map(args.level_count * args.batch_size);
  for (int64_t index = 0; index < args.roi_count; ++index) {
    const auto& roi = rois[index] = decode_roi<AccT>(args, index);
    bounds[index] = roi.get_bounds(0, args.pooled.height - 1, 0, args.pooled.width - 1);
    if (roi.level >= 0) rois_by_map[roi.level * args.batch_size + roi.image].push_back(index);
  }

  int64_t work = estimate_pooling_work(args);
  for (const FeatureMap& map : std::span(args.levels, args.level_count)) {
    const int64_t size = args.batch_size * args.channels * map.height * map.width;
    if (is_nchw(args, map)) {
      parallel_for(size, 1 << 20, 1, [&](int64_t begin, int64_t end) {
        fill_zeros(map.get_pointer<T>(0) + begin, end - begin);
      });
    } else {
      work += size;
    }
  }

  const int tile_size = choose_tile_size(args);
  const int64_t tile_count = count_tiles(args, tile_size);
  run_workers(tile_count, work, [&](TaskQueue& queue) {
    TileAccumulator<T> accumulator(args, tile_size);
    queue.process_all([&](int64_t task) {
      // Coarse levels first, for load balance: their tiles intersect the most ROIs.
      const Tile tile = get_tile(args, tile_count - 1 - task, tile_size);
      accumulator.begin_tile(tile);
      for (const int64_t index : rois_by_map[tile.level * args.batch_size + tile.image]) {
        if (tile.intersects(bounds[index])) accumulator.accumulate_roi(rois[index], index);
      }
      if (is_nchw(args, args.levels[tile.level])) {
        accumulator.write_nchw();
      } else {
        accumulator.write_nhwc();
      }
    });
  });
}

}  // namespace

void roi_align_backward(const RoiAlignArgs& args, KernelContext& /*context*/) {
  dispatch_dtype(args.dtype, [&]<typename T>(T) { run_backward<T>(args); });
}

}  // namespace daod::DAOD_BACKEND
