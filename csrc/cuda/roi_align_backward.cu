// ROI Align backward, without atomics. Each block handles an 8x8 tile of a gradient map and one
// channel slice: one warp per row, one lane per channel pack, with accumulators in registers. It
// accumulates the ROIs that intersect the tile in index order, and writes each pixel once.
//
// Each ROI is split into groups of at most 8x8 bins, so the weight tables fit any output size.
#include "cuda/cuda_helpers.cuh"

namespace daod::cuda {
namespace {

constexpr int kTileSize = kWarpsPerBlock;  // in pixels
constexpr int kGroupSize = 8;              // bins per axis of a bin group
constexpr int kGroupsPerBatch = kThreadsPerBlock / (2 * kGroupSize);  // one thread per bin

struct BinGroup {
  int64_t roi;
  int first_row, first_column;  // in bins
};

struct BinGroups {
  int row_count, column_count;  // bin groups per ROI
  int count;
  PixelBounds* bounds;

  __device__ BinGroup operator[](int index) const {
    return {index / (row_count * column_count), index / column_count % row_count * kGroupSize,
            index % column_count * kGroupSize};
  }
};

template <typename AccT>
__global__ void __launch_bounds__(kThreadsPerBlock)
    compute_bounds_kernel(const __grid_constant__ RoiAlignArgs args, BinGroups groups) {
  const int64_t index = get_global_index();
  if (index >= groups.count) return;
  const BinGroup group = groups[static_cast<int>(index)];
  groups.bounds[index] =
      decode_roi<AccT>(args, group.roi)
          .get_bounds(
              group.first_row, minimum(group.first_row + kGroupSize, args.pooled.height) - 1,
              group.first_column, minimum(group.first_column + kGroupSize, args.pooled.width) - 1);
}

// Stream compaction: writes the indices of the bin groups in [first, first + kThreadsPerBlock) that
// intersect `tile`, in ascending order. Returns their count.
__device__ __forceinline__ int collect_bin_groups(const BinGroups& groups, int first,
                                                  const Tile& tile,
                                                  int (&group_indices)[kThreadsPerBlock]) {
  __shared__ int counts[kWarpsPerBlock];
  const int index = first + get_thread_index();
  const bool is_intersecting = index < groups.count && tile.intersects(groups.bounds[index]);
  const unsigned intersecting_lanes = __ballot_sync(kFullMask, is_intersecting);
  if (get_lane_index() == 0) counts[get_warp_index()] = __popc(intersecting_lanes);
  __syncthreads();
  int output_index = __popc(intersecting_lanes & ((1U << get_lane_index()) - 1));
  int total = 0;
  for (int warp = 0; warp < kWarpsPerBlock; ++warp) {
    if (warp < get_warp_index()) output_index += counts[warp];
    total += counts[warp];
  }
  if (is_intersecting) group_indices[output_index] = index;
  __syncthreads();
  return total;
}

// The interpolation weight of each bin of a group on each pixel of the tile, along one axis.
template <typename AccT>
struct TileWeights {
  alignas(16) AccT values[kGroupSize][kTileSize];
  bool has_weight[kGroupSize];

  __device__ void fill(int local_bin, const RoiAxis<AccT>& axis, int bin, int bin_count,
                       int first_pixel) {
    for (AccT& value : values[local_bin]) value = 0;
    has_weight[local_bin] = false;
    if (bin >= bin_count) return;
    axis.for_each_weight(bin, [&](int pixel, AccT weight) {
      if (pixel < first_pixel || pixel >= first_pixel + kTileSize) return;
      values[local_bin][pixel - first_pixel] = weight;
      has_weight[local_bin] = true;
    });
  }
};

// Accumulates one bin group into this thread's row, reducing over bin rows and then bin columns.
// Zero weights are skipped, so an infinite gradient affects only the pixels of its own bin.
template <typename T, int N, typename AccT>
__device__ __forceinline__ void accumulate_bin_group(const T* grad, const FeatureMap& pooled,
                                                     const TileWeights<AccT>& rows,
                                                     const TileWeights<AccT>& columns,
                                                     Pack<T, N> (&sums)[kTileSize]) {
  Pack<T, N> column_sums[kGroupSize] = {};
  bool has_contribution = false;
#pragma unroll 1
  for (int i = 0; i < kGroupSize; ++i) {
    const AccT weight = rows.values[i][get_warp_index()];
    if (weight == 0) continue;
    has_contribution = true;
    const T* row = grad + i * pooled.row_stride;
#pragma unroll
    for (int j = 0; j < kGroupSize; ++j) {
      if (columns.has_weight[j]) {
        column_sums[j].add_scaled(weight, Pack<T, N>::load(row + j * pooled.column_stride));
      }
    }
  }
  if (!has_contribution) return;
#pragma unroll
  for (int j = 0; j < kGroupSize; ++j) {
    if (!columns.has_weight[j]) continue;
#pragma unroll
    for (int x = 0; x < kTileSize; ++x) {
      if (const AccT weight = columns.values[j][x]; weight != 0) {
        sums[x].add_scaled(weight, column_sums[j]);
      }
    }
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreadsPerBlock, sizeof(T) < 8 ? 2 : 1)
    roi_align_backward_kernel(const __grid_constant__ RoiAlignArgs args, BinGroups groups) {
  using AccT = AccType<T>;
  __shared__ int group_indices[kThreadsPerBlock];
  __shared__ TileWeights<AccT> weights[kGroupsPerBatch][2];  // rows, columns
  __shared__ const T* grads[kGroupsPerBatch];

  // Coarse levels first, for load balance: their tiles intersect the most ROIs.
  const Tile tile = get_tile(args, gridDim.x - 1 - blockIdx.x, kTileSize);
  const int64_t channel = (int64_t{blockIdx.y} * kWarpSize + get_lane_index()) * N;
  const bool has_output = channel < args.channels && get_warp_index() < tile.height;
  Pack<T, N> sums[kTileSize] = {};
  for (int first = 0; first < groups.count; first += kThreadsPerBlock) {
    const int collected_count = collect_bin_groups(groups, first, tile, group_indices);
    for (int start = 0; start < collected_count; start += kGroupsPerBatch) {
      const int group_count = minimum(kGroupsPerBatch, collected_count - start);
      if (const int entry = get_thread_index() / (2 * kGroupSize); entry < group_count) {
        const BinGroup group = groups[group_indices[start + entry]];
        const auto roi = decode_roi<AccT>(args, group.roi);
        const int local_bin = get_thread_index() % kGroupSize;
        if (get_thread_index() / kGroupSize % 2 == 0) {
          weights[entry][0].fill(local_bin, roi.rows, group.first_row + local_bin,
                                 args.pooled.height, tile.top);
        } else {
          weights[entry][1].fill(local_bin, roi.columns, group.first_column + local_bin,
                                 args.pooled.width, tile.left);
        }
        if (get_thread_index() % (2 * kGroupSize) == 0) {
          grads[entry] =
              args.pooled.get_pointer<const T>(group.roi, group.first_row, group.first_column);
        }
      }
      __syncthreads();
      for (int entry = 0; has_output && entry < group_count; ++entry) {
        accumulate_bin_group(grads[entry] + channel * args.pooled.channel_stride, args.pooled,
                             weights[entry][0], weights[entry][1], sums);
      }
      __syncthreads();
    }
  }

  if (!has_output) return;
  const FeatureMap& map = args.levels[tile.level];
  T* row = map.get_pointer<T>(tile.image, tile.top + get_warp_index(), tile.left) +
           channel * map.channel_stride;
#pragma unroll
  for (int x = 0; x < kTileSize; ++x) {
    if (x < tile.width) sums[x].store(row + x * map.column_stride);
  }
}

}  // namespace

void roi_align_backward(const RoiAlignArgs& args, KernelContext& context) {
  const auto row_count = static_cast<int>(ceil_div(args.pooled.height, kGroupSize));
  const auto column_count = static_cast<int>(ceil_div(args.pooled.width, kGroupSize));
  const int64_t count = args.roi_count * row_count * column_count;
  if (count > INT32_MAX - kThreadsPerBlock) {
    throw std::runtime_error(
        "roi_align_backward: the number of boxes times 8x8 bin groups exceeds the int32 range");
  }
  const BinGroups groups{row_count, column_count, static_cast<int>(count),
                         context.allocate_scratch<PixelBounds>(count)};
  get_alignment(args).dispatch_dtype(args.dtype, [&]<typename T, int N>() {
    launch_kernel(compute_bounds_kernel<AccType<T>>, {ceil_div(count, kThreadsPerBlock)},
                  kThreadsPerBlock, context, args, groups);
    const Grid grid{count_tiles(args, kTileSize), ceil_div(args.channels / N, kWarpSize)};
    launch_kernel(roi_align_backward_kernel<T, N>, grid, kThreadsPerBlock, context, args, groups);
  });
}

}  // namespace daod::cuda
