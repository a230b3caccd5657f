// The geometry of ROI Align.
//
// Bilinear interpolation and the mean over a bin are both separable, so a bin's value is
//   sum over y, x of row_weight(y) * column_weight(x) * feature[y][x]
// and the interpolation weights of each axis are computed independently.
#pragma once

#include <cmath>

#include "common/box.h"

namespace daod {

constexpr int kMaxLevels = 8;

// A strided [batch_size, channels, height, width] tensor. Strides are in elements.
struct FeatureMap {
  void* data;
  int64_t image_stride, channel_stride, row_stride, column_stride;
  int height, width;

  template <typename T>
  DAOD_INLINE T* get_pointer(int64_t image, int64_t row = 0, int64_t column = 0) const {
    return static_cast<T*>(data) + image * image_stride + row * row_stride + column * column_stride;
  }
};

// The forward pass reads `levels` and writes `pooled`. The backward pass reads the output gradient
// from `pooled` and writes the input gradients to `levels`. Outputs are dense, NCHW or NHWC.
struct RoiAlignArgs {
  DType dtype;
  FeatureMap levels[kMaxLevels];
  double scales[kMaxLevels];
  int level_count;
  FeatureMap pooled;
  int64_t batch_size, channels, roi_count;
  const void* rois;           // [roi_count, 5] of AccType: batch index, x1, y1, x2, y2
  const int64_t* roi_levels;  // [roi_count], or null to assign levels by box size
  int sampling_ratio;
  bool aligned;
  float canonical_size;
  int canonical_level, first_level;
};

// One axis of a ROI, in feature-map pixels.
template <typename AccT>
struct RoiAxis {
  AccT start, bin_size;
  int sample_count;  // per bin
  int map_size;      // of the feature map

  // Bins [first_bin, last_bin] read only pixels in [get_first_pixel, get_last_pixel].
  DAOD_INLINE int get_first_pixel(int first_bin) const {
    return get_pixel_at_edge(first_bin, -0.5);
  }
  DAOD_INLINE int get_last_pixel(int last_bin) const {
    return get_pixel_at_edge(last_bin + 1, 1.5);
  }

  // Calls visit(pixel, weight) for each pixel with a nonzero weight in `bin`, in ascending order.
  template <typename Visit>
  DAOD_INLINE void for_each_weight(int bin, const Visit& visit) const {
    const AccT origin = start + static_cast<AccT>(bin) * bin_size;
    const auto count = static_cast<AccT>(sample_count);
    const auto size = static_cast<AccT>(map_size);
    int begin = 0;
    int end = sample_count;
    if (bin_size > size) {  // Skip the samples that lie outside the feature map.
      const AccT samples_per_pixel = count / bin_size;
      begin = static_cast<int>(clamp<AccT>((-2 - origin) * samples_per_pixel - 2, 0, count));
      end = static_cast<int>(clamp<AccT>((size + 1 - origin) * samples_per_pixel + 2, 0, count));
    }

    // Sample positions ascend, so only `pixel` and `pixel + 1` still accumulate weight.
    const AccT sample_weight = 1 / count;
    int pixel = -2;
    AccT current_weight = 0;
    AccT next_weight = 0;
    const auto advance = [&] {
      if (current_weight != 0) visit(pixel, current_weight * sample_weight);
      current_weight = next_weight;
      next_weight = 0;
      ++pixel;
    };
    for (int i = begin; i < end; ++i) {
      AccT position = origin + (static_cast<AccT>(i) + AccT{0.5}) * bin_size / count;
      if (position < -1 || position > size) continue;
      position = clamp<AccT>(position, 0, size - 1);
      const int low = static_cast<int>(position);
      if (low > pixel) advance();
      if (low > pixel) advance();
      pixel = low;
      const AccT fraction = position - static_cast<AccT>(low);
      current_weight += 1 - fraction;
      next_weight += fraction;
    }
    advance();
    advance();
  }

 private:
  DAOD_INLINE int get_pixel_at_edge(int edge, AccT margin) const {
    const AccT position = start + static_cast<AccT>(edge) * bin_size + margin;
    return static_cast<int>(clamp<AccT>(position, 0, static_cast<AccT>(map_size - 1)));
  }
};

// Inclusive bounds of the feature-map pixels that a range of a ROI's bins can read.
struct PixelBounds {
  int level, image, top, bottom, left, right;
};

template <typename AccT>
struct Roi {
  int level;  // -1 for an invalid ROI: its output is zero and it has no gradient
  int image;
  RoiAxis<AccT> rows, columns;

  DAOD_INLINE PixelBounds get_bounds(int first_row, int last_row, int first_column,
                                     int last_column) const {
    return {level,
            image,
            rows.get_first_pixel(first_row),
            rows.get_last_pixel(last_row),
            columns.get_first_pixel(first_column),
            columns.get_last_pixel(last_column)};
  }
};

// Equation 1 of the FPN paper, with the rounding of torchvision's LevelMapper.
template <typename AccT>
DAOD_INLINE int assign_level(const RoiAlignArgs& args, const BasicBox<AccT>& box) {
  const AccT level_offset = std::log2(std::sqrt(box_area(box)) / args.canonical_size);
  const AccT level =
      std::floor(static_cast<AccT>(args.canonical_level) + level_offset + AccT{1e-6F});
  const auto max_level = static_cast<AccT>(args.level_count - 1);
  return static_cast<int>(clamp<AccT>(level - static_cast<AccT>(args.first_level), 0, max_level));
}

// Fills `axis`. Returns false if the feature map is empty, or if `low` or `high` is NaN or too
// large for fp32 to resolve a fraction of a pixel.
template <typename AccT>
DAOD_INLINE bool make_axis(const RoiAlignArgs& args, AccT low, AccT high, int bin_count,
                           int map_size, RoiAxis<AccT>& axis) {
  constexpr AccT kMaxCoordinate = 1 << 20;
  if (!(std::fabs(low) <= kMaxCoordinate && std::fabs(high) <= kMaxCoordinate)) return false;
  const AccT offset = args.aligned ? 0.5 : 0;
  axis.start = low - offset;
  const AccT extent = maximum<AccT>(high - offset - axis.start, args.aligned ? 0 : 1);
  axis.bin_size = extent / static_cast<AccT>(bin_count);
  axis.sample_count =
      args.sampling_ratio > 0 ? args.sampling_ratio : static_cast<int>(std::ceil(axis.bin_size));
  axis.map_size = map_size;
  return map_size > 0;
}

template <typename AccT>
DAOD_INLINE Roi<AccT> decode_roi(const RoiAlignArgs& args, int64_t index) {
  const AccT* row = static_cast<const AccT*>(args.rois) + 5 * index;
  const BasicBox<AccT> box{row[1], row[2], row[3], row[4]};
  Roi<AccT> roi{-1, 0, {}, {}};
  int64_t level = 0;
  if (args.roi_levels != nullptr) {
    level = args.roi_levels[index];
  } else if (args.level_count > 1) {
    level = assign_level(args, box);
  }
  const bool is_image_valid = row[0] >= 0 && row[0] < static_cast<AccT>(args.batch_size);
  if (!is_image_valid || level < 0 || level >= args.level_count) return roi;

  const auto scale = static_cast<AccT>(args.scales[level]);
  const FeatureMap& map = args.levels[level];
  if (make_axis(args, box.y1 * scale, box.y2 * scale, args.pooled.height, map.height, roi.rows) &&
      make_axis(args, box.x1 * scale, box.x2 * scale, args.pooled.width, map.width, roi.columns)) {
    roi.level = static_cast<int>(level);
    roi.image = static_cast<int>(row[0]);
  }
  return roi;
}

// A square region of a gradient map. Tiles are indexed by level, image, row and column. In the
// backward pass, one CPU thread or CUDA block accumulates a tile's ROIs in index order.
struct Tile {
  int level, image, top, left, height, width;

  DAOD_INLINE bool intersects(const PixelBounds& other) const {
    return other.level == level && other.image == image && other.top < top + height &&
           other.bottom >= top && other.left < left + width && other.right >= left;
  }
};

DAOD_INLINE int64_t count_level_tiles(const RoiAlignArgs& args, int level, int tile_size) {
  const FeatureMap& map = args.levels[level];
  return args.batch_size * ceil_div(map.height, tile_size) * ceil_div(map.width, tile_size);
}

inline int64_t count_tiles(const RoiAlignArgs& args, int tile_size) {
  int64_t count = 0;
  for (int level = 0; level < args.level_count; ++level) {
    count += count_level_tiles(args, level, tile_size);
  }
  return count;
}

DAOD_INLINE Tile get_tile(const RoiAlignArgs& args, int64_t index, int tile_size) {
  int level = 0;
  for (; index >= count_level_tiles(args, level, tile_size); ++level) {
    index -= count_level_tiles(args, level, tile_size);
  }
  const FeatureMap& map = args.levels[level];
  const int64_t tile_rows = ceil_div(map.height, tile_size);
  const int64_t tile_columns = ceil_div(map.width, tile_size);
  const auto image = static_cast<int>(index / (tile_rows * tile_columns));
  const auto top = static_cast<int>(index / tile_columns % tile_rows) * tile_size;
  const auto left = static_cast<int>(index % tile_columns) * tile_size;
  return {level,
          image,
          top,
          left,
          minimum(tile_size, map.height - top),
          minimum(tile_size, map.width - left)};
}

}  // namespace daod
