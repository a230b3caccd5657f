// ROI Align forward. Each block handles one ROI and one channel slice, and precomputes the ROI's
// interpolation weights in shared memory. Output writes are coalesced in both memory layouts.
#include "cuda/cuda_helpers.cuh"

namespace daod::cuda {
namespace {

constexpr int kMaxBins = kWarpSize;
constexpr int kMaxWeights = 12;  // per bin
constexpr int kPacksPerSlice = kWarpSize;

// Precomputed interpolation weights, with the same for_each_weight interface as RoiAxis.
template <typename AccT>
struct WeightTable {
  int counts[kMaxBins];
  int pixels[kMaxWeights][kMaxBins];
  AccT weights[kMaxWeights][kMaxBins];

  // Each lane of a warp fills one bin. Returns false if the table is too small.
  __device__ bool fill(const RoiAxis<AccT>& axis, int bin_count) {
    const int bin = get_lane_index();
    if (bin >= bin_count) return true;
    int count = 0;
    axis.for_each_weight(bin, [&](int pixel, AccT weight) {
      if (count < kMaxWeights) {
        pixels[count][bin] = pixel;
        weights[count][bin] = weight;
      }
      ++count;
    });
    counts[bin] = count;
    return count <= kMaxWeights && bin_count <= kMaxBins;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_each_weight(int bin, const Visit& visit) const {
    const int count = counts[bin];
#pragma unroll 2
    for (int entry = 0; entry < count; ++entry) visit(pixels[entry][bin], weights[entry][bin]);
  }
};

template <typename T, int N, typename AxisWeights>
__device__ __forceinline__ void pool_slice(const RoiAlignArgs& args, const Roi<AccType<T>>& roi,
                                           const AxisWeights& rows, const AxisWeights& columns) {
  using AccT = AccType<T>;
  const FeatureMap& map = args.levels[maximum(roi.level, 0)];
  const int64_t first_pack = int64_t{blockIdx.y} * kPacksPerSlice;
  const auto pack_count =
      static_cast<int>(minimum<int64_t>(kPacksPerSlice, args.channels / N - first_pack));
  const int bin_count = args.pooled.height * args.pooled.width;
  const bool is_nchw = N == 1 && args.pooled.channel_stride != 1;
  for (int index = get_thread_index(); index < bin_count * pack_count; index += kThreadsPerBlock) {
    const int bin = is_nchw ? index % bin_count : index / pack_count;
    const int64_t channel = (first_pack + (is_nchw ? index / bin_count : index % pack_count)) * N;
    const int i = bin / args.pooled.width;
    const int j = bin % args.pooled.width;
    Pack<T, N> sum{};
    if (roi.level >= 0) {
      const T* source = map.get_pointer<const T>(roi.image) + channel * map.channel_stride;
      rows.for_each_weight(i, [&](int y, AccT row_weight) {
        const T* row = source + y * map.row_stride;
        columns.for_each_weight(j, [&](int x, AccT column_weight) {
          sum.add_scaled(row_weight * column_weight, Pack<T, N>::load(row + x * map.column_stride));
        });
      });
    }
    sum.store(args.pooled.get_pointer<T>(blockIdx.x, i, j) + channel * args.pooled.channel_stride);
  }
}

template <typename T, int N>
__global__ void __launch_bounds__(kThreadsPerBlock, sizeof(T) < 8 ? 3 : 1)
    roi_align_forward_kernel(const __grid_constant__ RoiAlignArgs args) {
  __shared__ WeightTable<AccType<T>> rows;
  __shared__ WeightTable<AccType<T>> columns;
  const auto roi = decode_roi<AccType<T>>(args, blockIdx.x);
  bool fits_table = true;
  if (roi.level >= 0 && get_warp_index() == 0) fits_table = rows.fill(roi.rows, args.pooled.height);
  if (roi.level >= 0 && get_warp_index() == 1) {
    fits_table = columns.fill(roi.columns, args.pooled.width);
  }
  if (__syncthreads_count(!fits_table) == 0) {
    pool_slice<T, N>(args, roi, rows, columns);
  } else {
    pool_slice<T, N>(args, roi, roi.rows, roi.columns);
  }
}

}  // namespace

void roi_align(const RoiAlignArgs& args, KernelContext& context) {
  get_alignment(args).dispatch_dtype(args.dtype, [&]<typename T, int N>() {
    const Grid grid{args.roi_count, ceil_div(args.channels / N, kPacksPerSlice)};
    launch_kernel(roi_align_forward_kernel<T, N>, grid, kThreadsPerBlock, context, args);
  });
}

}  // namespace daod::cuda
