// NMS without a host sync. Each image's candidates are processed in descending score order, in
// tiles of 64 and chunks of 64 tiles, so memory use is bounded for any candidate count. Per chunk:
//
// - compute_iou_masks writes, for each candidate, one 64-bit mask per tile up to its own. A bit is
//   set for each higher-ranked candidate above the IoU threshold. It also flags the candidates that
//   a box kept from an earlier chunk suppresses.
// - select_kept_boxes resolves one tile per barrier, and appends the kept indices to the output.
//
// Both kernels exit early once an image has max_output boxes or no candidate above the threshold.
#include "cuda/cuda_helpers.cuh"

namespace daod::cuda {
namespace {

constexpr int kTileSize = 64;
constexpr int kTilesPerChunk = 64;
constexpr int kChunkSize = kTileSize * kTilesPerChunk;
constexpr int kSelectWarps = 16;
constexpr int kSelectThreads = kSelectWarps * kWarpSize;
constexpr int kTilesPerWarp = kTilesPerChunk / kSelectWarps;

struct Chunk {
  int64_t begin;  // rank of its first candidate
  int tile_count;
  int64_t mask_stride;        // between images
  uint64_t* masks;            // [image, pair of tiles in the upper triangle, candidate]
  unsigned* suppressed_bits;  // [image, kChunkSize / 32], one bit per candidate

  __device__ int64_t get_rank(int tile, int tile_offset) const {
    return begin + int64_t{tile} * kTileSize + tile_offset;
  }

  __device__ uint64_t& get_mask(int64_t image, int other_tile, int tile, int tile_offset) const {
    const int64_t pair_index = tile * (tile + 1) / 2 + other_tile;
    return masks[image * mask_stride + pair_index * kTileSize + tile_offset];
  }

  __device__ unsigned& get_suppressed_word(int64_t image, int tile, int tile_offset) const {
    return suppressed_bits[(image * kChunkSize + int64_t{tile} * kTileSize + tile_offset) /
                           kWarpSize];
  }
};

// The candidates of one image, accessed by rank (position in descending score order).
struct SortedCandidates {
  const NmsArgs& args;
  int64_t image;

  __device__ int64_t get_index(int64_t rank) const {
    return args.order[image * args.candidate_count + rank];
  }
  __device__ float get_score(int64_t rank) const {
    return args.scores[image * args.candidate_count + get_index(rank)];
  }
  __device__ Box get_box(int64_t index) const {
    return args.boxes[image * args.candidate_count + index];
  }
  __device__ bool is_below_threshold(int64_t rank) const {
    return get_score(rank) <= args.score_threshold;
  }
  __device__ int64_t count_previously_kept(const Chunk& chunk) const {
    return chunk.begin == 0 ? 0 : args.counts[image];
  }
};

// Returns a mask with bit i set if box other_indices[i] is in `group` and its IoU with `box`
// exceeds the threshold, for i < min(count, 64).
__device__ __forceinline__ uint64_t compute_overlap_mask(const SortedCandidates& sorted,
                                                         const Box& box, int64_t group,
                                                         const int64_t* other_indices,
                                                         int64_t count) {
  __shared__ Box boxes[kTileSize];
  __shared__ int64_t groups[kTileSize];
  if (get_thread_index() < count) {
    boxes[get_thread_index()] = sorted.get_box(other_indices[get_thread_index()]);
    groups[get_thread_index()] =
        sorted.args.get_group(sorted.image, other_indices[get_thread_index()]);
  }
  __syncthreads();
  uint64_t bits = 0;
  const auto size = static_cast<int>(minimum<int64_t>(count, kTileSize));
  for (int i = 0; i < size; ++i) {
    if (groups[i] == group && box_iou(boxes[i], box) > sorted.args.iou_threshold) {
      bits |= uint64_t{1} << i;
    }
  }
  __syncthreads();
  return bits;
}

// One thread per candidate of a tile. blockIdx.y is the tile to compare with.
__global__ void __launch_bounds__(kTileSize)
    compute_iou_masks(const __grid_constant__ NmsArgs args, Chunk chunk) {
  const SortedCandidates sorted{args, blockIdx.x / chunk.tile_count};
  const auto tile = static_cast<int>(blockIdx.x % chunk.tile_count);
  const auto other_tile = static_cast<int>(blockIdx.y);
  const int64_t kept_count = sorted.count_previously_kept(chunk);
  const int64_t first_kept = int64_t{other_tile} * kTileSize;
  if (kept_count == args.max_output || (other_tile > tile && first_kept >= kept_count)) return;
  if (sorted.is_below_threshold(chunk.get_rank(tile, 0))) return;

  const int tile_offset = get_thread_index();
  const int64_t index =
      sorted.get_index(minimum(chunk.get_rank(tile, tile_offset), args.candidate_count - 1));
  const Box box = sorted.get_box(index);
  const int64_t group = args.get_group(sorted.image, index);
  if (other_tile <= tile) {
    const int64_t begin = chunk.get_rank(other_tile, 0);
    const int64_t* other_indices = args.order + sorted.image * args.candidate_count + begin;
    const uint64_t higher_rank_mask =
        other_tile < tile ? ~uint64_t{0} : (uint64_t{1} << tile_offset) - 1;
    chunk.get_mask(sorted.image, other_tile, tile, tile_offset) =
        higher_rank_mask &
        compute_overlap_mask(sorted, box, group, other_indices, args.candidate_count - begin);
  }

  uint64_t overlap_mask = 0;
  for (int64_t begin = first_kept; begin < kept_count; begin += int64_t{gridDim.y} * kTileSize) {
    const int64_t* other_indices = args.indices + sorted.image * args.max_output + begin;
    overlap_mask |= compute_overlap_mask(sorted, box, group, other_indices, kept_count - begin);
  }
  const unsigned suppressed_bits = __ballot_sync(kFullMask, overlap_mask != 0);
  if (get_lane_index() == 0 && suppressed_bits != 0) {
    atomicOr(&chunk.get_suppressed_word(sorted.image, tile, tile_offset), suppressed_bits);
  }
}

// Greedy NMS within one tile, with two candidates per lane, by fixed-point iteration on the keep
// mask: after iteration k, at least the first k bits are final.
__device__ __forceinline__ uint64_t compute_keep_mask(const bool (&is_active)[2],
                                                      const uint64_t (&masks)[2]) {
  uint64_t keep_mask = 0;
  for (int iteration = 0; iteration < kTileSize; ++iteration) {
    const uint64_t low = __ballot_sync(kFullMask, is_active[0] && (masks[0] & keep_mask) == 0);
    const uint64_t high = __ballot_sync(kFullMask, is_active[1] && (masks[1] & keep_mask) == 0);
    if ((high << kWarpSize | low) == keep_mask) break;
    keep_mask = high << kWarpSize | low;
  }
  return keep_mask;
}

// One block per image. Tiles are assigned to warps round-robin.
__global__ void __launch_bounds__(kSelectThreads, 1)
    select_kept_boxes(const __grid_constant__ NmsArgs args, Chunk chunk) {
  __shared__ uint64_t kept_bits[kTilesPerChunk];
  const SortedCandidates sorted{args, blockIdx.x};
  const int64_t image = sorted.image;
  const auto get_warp_tile = [](int local_tile) {
    return local_tile * kSelectWarps + get_warp_index();
  };
  const auto get_tile_offset = [](int half) { return half * kWarpSize + get_lane_index(); };
  int64_t* indices = args.indices + image * args.max_output;
  int64_t kept_count = sorted.count_previously_kept(chunk);

  bool is_active[kTilesPerWarp][2];
#pragma unroll
  for (int i = 0; i < 2 * kTilesPerWarp; ++i) {
    const int tile = get_warp_tile(i / 2);
    const int tile_offset = get_tile_offset(i % 2);
    const int64_t rank = chunk.get_rank(tile, tile_offset);
    const unsigned suppressed_bits =
        chunk.begin == 0 ? 0 : chunk.get_suppressed_word(image, tile, tile_offset);
    is_active[i / 2][i % 2] = rank < args.candidate_count &&
                              args.passes_score_threshold(sorted.get_score(rank)) &&
                              ((suppressed_bits >> get_lane_index()) & 1) == 0;
  }
  const int tile_count =
      __syncthreads_count(get_thread_index() < chunk.tile_count &&
                          !sorted.is_below_threshold(chunk.get_rank(get_thread_index(), 0)));
  if (get_thread_index() < kChunkSize / kWarpSize) {
    chunk.get_suppressed_word(image, 0, get_thread_index() * kWarpSize) = 0;
  }

  for (int tile = 0; tile < tile_count && kept_count < args.max_output; ++tile) {
    uint64_t masks[kTilesPerWarp][2];
#pragma unroll
    for (int i = 0; i < 2 * kTilesPerWarp; ++i) {
      const bool is_pending = is_active[i / 2][i % 2] && get_warp_tile(i / 2) >= tile;
      masks[i / 2][i % 2] =
          is_pending ? chunk.get_mask(image, tile, get_warp_tile(i / 2), get_tile_offset(i % 2))
                     : 0;
    }
#pragma unroll
    for (int local_tile = 0; local_tile < kTilesPerWarp; ++local_tile) {
      if (get_warp_tile(local_tile) != tile) continue;
      const uint64_t bits = compute_keep_mask(is_active[local_tile], masks[local_tile]);
      if (get_lane_index() == 0) kept_bits[tile] = bits;
    }
    __syncthreads();

    const uint64_t bits = kept_bits[tile];
#pragma unroll
    for (int i = 0; i < 2 * kTilesPerWarp; ++i) {
      if ((masks[i / 2][i % 2] & bits) != 0) is_active[i / 2][i % 2] = false;
    }
    if (const int tile_offset = get_thread_index();
        tile_offset < kTileSize && ((bits >> tile_offset) & 1) != 0) {
      const int64_t output_index = kept_count + __popcll(bits & ((uint64_t{1} << tile_offset) - 1));
      if (output_index < args.max_output) {
        indices[output_index] = sorted.get_index(chunk.get_rank(tile, tile_offset));
      }
    }
    kept_count = minimum<int64_t>(kept_count + __popcll(bits), args.max_output);
  }

  if (get_thread_index() == 0) args.counts[image] = kept_count;
  if (chunk.begin + kChunkSize < args.candidate_count) return;
  for (int64_t output_index = kept_count + get_thread_index(); output_index < args.max_output;
       output_index += kSelectThreads) {
    indices[output_index] = 0;
  }
}

}  // namespace

void nms(const NmsArgs& args, KernelContext& context) {
  const auto count_chunk_tiles = [&](int64_t begin) {
    return static_cast<int>(
        ceil_div(minimum<int64_t>(args.candidate_count - begin, kChunkSize), kTileSize));
  };
  const int64_t max_tile_count = count_chunk_tiles(0);
  Chunk chunk{};
  chunk.mask_stride = max_tile_count * (max_tile_count + 1) / 2 * kTileSize;
  chunk.masks = context.allocate_scratch<uint64_t>(args.batch_size * chunk.mask_stride);
  chunk.suppressed_bits =
      context.allocate_scratch<unsigned>(args.batch_size * kChunkSize / kWarpSize);
  for (; chunk.begin < maximum<int64_t>(args.candidate_count, 1); chunk.begin += kChunkSize) {
    chunk.tile_count = count_chunk_tiles(chunk.begin);
    launch_kernel(compute_iou_masks, {args.batch_size * chunk.tile_count, max_tile_count},
                  kTileSize, context, args, chunk);
    launch_kernel(select_kept_boxes, {args.batch_size}, kSelectThreads, context, args, chunk);
  }
}

}  // namespace daod::cuda
