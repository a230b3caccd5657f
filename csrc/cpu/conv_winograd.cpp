// Winograd convolution as 36 matrix products, one per element of a transformed 6x6 tile.
//
// The 36 matrices of a transformed operand are called planes. They are materialised for one block
// of tiles and one [kChunkSize, kPanelWidth] block of the weight at a time, so they stay in cache.
// The summation order depends only on the shape. Planes are fp32 even for bf16 inputs, because the
// transforms would amplify bf16 rounding errors several times.
#include "cpu/conv.h"
#include "cpu/microkernel.h"
#include "cpu/parallel.h"
#include "cpu/winograd.h"

namespace daod::DAOD_BACKEND {
namespace {

static_assert(kWinogradChannelStep % kPanelWidth == 0);

constexpr int64_t kPlanes = kInputTileSize * kInputTileSize;

// Rounds up to an odd number of cache lines, to avoid cache set conflicts between planes.
constexpr int64_t compute_plane_stride(int64_t float_count) {
  const int64_t line_count = (float_count + kCacheLineFloats - 1) / kCacheLineFloats;
  return (line_count % 2 == 0 ? line_count + 1 : line_count) * kCacheLineFloats;
}

constexpr int64_t kFilterPlaneStride = compute_plane_stride(kChunkSize * kPanelWidth);

const float* offset_nullable(const float* pointer, int64_t count) {
  return pointer == nullptr ? nullptr : pointer + count;
}

// Gives each thread one contiguous range of items, because adjacent items share transformed tiles.
template <typename Body>
void for_each_thread_range(int64_t item_count, const Body& body) {
  constexpr int64_t kWorkPerItem = kPlanes * kFilterPlaneStride;
  parallel_for(item_count, ceil_div(item_count, get_thread_count()), kWorkPerItem, body);
}

// A tile's top left pixel in the output.
struct Tile {
  int64_t image;
  int64_t y;
  int64_t x;
};

// A view of a batch from channel `first_channel`. A tile's input starts `halo` pixels above and to
// the left of its output position.
template <typename T>
struct InputView {
  const T* data;
  FeatureShape shape;
  int64_t halo;
  int64_t first_channel = 0;
};

// The batch's tiles in row-major order, split into blocks of about equal size.
struct Tiling {
  // `channels` is the number of channels held in transformed form. More channels give smaller
  // blocks.
  Tiling(const ConvShape& shape, int64_t channels)
      : height(shape.out.height),
        width(shape.out.width),
        tile_count(shape.batch_size * ceil_div(height, kOutputTileSize) *
                   ceil_div(width, kOutputTileSize)) {
    const auto max_block_size = clamp<int64_t>(32768 / channels, 24, 96);
    block_size = ceil_div(ceil_div(tile_count, ceil_div(tile_count, max_block_size)), kBlockRows) *
                 kBlockRows;
    block_count = ceil_div(tile_count, block_size);
  }

  int64_t get_tile_count(int64_t block) const {
    return minimum(block_size, tile_count - block * block_size);
  }

  Tile get_first_tile(int64_t block) const {
    const int64_t tile_rows = ceil_div(height, kOutputTileSize);
    const int64_t tile_columns = ceil_div(width, kOutputTileSize);
    const int64_t row = block * block_size / tile_columns;
    return {row / tile_rows, row % tile_rows * kOutputTileSize,
            block * block_size % tile_columns * kOutputTileSize};
  }

  Tile get_next_tile(const Tile& tile) const {
    if (tile.x + kOutputTileSize < width) return {tile.image, tile.y, tile.x + kOutputTileSize};
    if (tile.y + kOutputTileSize < height) return {tile.image, tile.y + kOutputTileSize, 0};
    return {tile.image + 1, 0, 0};
  }

  int64_t height;
  int64_t width;
  int64_t tile_count;
  int64_t block_size;
  int64_t block_count;
};

// 36 matrices, `stride` floats apart, with a row of `row_stride` floats for each tile.
struct Planes {
  float* data;
  int64_t stride;
  int64_t row_stride;
};

// Transforms the columns of a zero-padded kSize x kSize tile into `intermediate`, which has shape
// [kInputTileSize, kSize, kChunkSize].
template <int64_t kSize, typename T>
DAOD_INLINE void transform_columns(const InputView<T>& input, int64_t channel_count,
                                   const Tile& tile, float* intermediate) {
  const T* data = input.data + input.first_channel;
  const FeatureShape shape = input.shape;
  const int64_t top = tile.y - input.halo;
  const int64_t row_stride = shape.width * shape.channels;
  for (int64_t j = 0; j < kSize; ++j, intermediate += kChunkSize) {
    const int64_t x = tile.x - input.halo + j;
    const int64_t start = (tile.image * shape.height + top) * row_stride + x * shape.channels;
    const auto transform_channels = [&](const auto& load_column) DAOD_ALWAYS_INLINE {
      for (int64_t c = 0; c < channel_count; c += kFloatLanes) {
        store_vectors(intermediate + c, kSize * kChunkSize, transform_1d(load_column(start + c)));
      }
    };
    if (x < 0 || x >= shape.width) {
      transform_channels([](int64_t) DAOD_ALWAYS_INLINE { return VecArray<kSize>{}; });
    } else if (top >= 0 && top + kSize <= shape.height) {
      transform_channels([&](int64_t offset) DAOD_ALWAYS_INLINE {
        return load_vectors<kSize>(data + offset, row_stride);
      });
    } else {
      transform_channels([&](int64_t offset) DAOD_ALWAYS_INLINE {
        VecArray<kSize> column;
#pragma GCC unroll 6
        for (int64_t i = 0; i < kSize; ++i) {
          const bool is_inside = top + i >= 0 && top + i < shape.height;
          column[i] = is_inside ? load<FloatVec>(data + (offset + i * row_stride)) : FloatVec{};
        }
        return column;
      });
    }
  }
}

// Transforms a block of input tiles (kSize is kInputTileSize) or gradient tiles (kOutputTileSize),
// for at most planes.row_stride channels.
template <int64_t kSize, typename T>
void transform_block(const InputView<T> input, const Tiling tiling, int64_t block,
                     const Planes planes) {
  const int64_t channel_count =
      minimum(input.shape.channels - input.first_channel, planes.row_stride);
  alignas(64) std::array<float, kInputTileSize * kSize * kChunkSize> intermediate;
  Tile tile = tiling.get_first_tile(block);
  for (int64_t t = 0; t < tiling.get_tile_count(block); ++t, tile = tiling.get_next_tile(tile)) {
    transform_columns<kSize>(input, channel_count, tile, intermediate.data());
    for (int64_t i = 0; i < kInputTileSize; ++i) {
      const float* row = intermediate.data() + i * kSize * kChunkSize;
      float* destination = planes.data + i * kInputTileSize * planes.stride + t * planes.row_stride;
      for (int64_t c = 0; c < channel_count; c += kFloatLanes) {
        store_vectors(destination + c, planes.stride,
                      transform_1d(load_vectors<kSize>(row + c, kChunkSize)));
      }
    }
  }
}

// Applies transform_block to all channels, writing 36 consecutive planes per channel chunk.
template <int64_t kSize, typename T>
void transform_chunks(InputView<T> input, const Tiling& tiling, int64_t block, Planes planes) {
  for (; input.first_channel < input.shape.channels; input.first_channel += kChunkSize) {
    transform_block<kSize>(input, tiling, block, planes);
    planes.data += kPlanes * planes.stride;
  }
}

// Fills planes of [depth, kPanelWidth] from weight[:kPanelWidth, :, :, :depth].
void transform_weight(const float* weight, int64_t channels, int64_t depth, float* planes) {
  alignas(64) std::array<float, kFloatLanes * kFilterTaps * kPanelWidth> taps;
  for (int64_t c = 0; c < depth; c += kFloatLanes) {
    for (int64_t k = 0; k < kPanelWidth; k += kFloatLanes) {
      for (int64_t tap = 0; tap < kFilterTaps; ++tap) {
        auto block_rows = load_vectors<kFloatLanes>(weight + (k * kFilterTaps + tap) * channels + c,
                                                    kFilterTaps * channels);
        transpose(block_rows, std::make_index_sequence<kFloatLanes>{});
        store_vectors(taps.data() + tap * kPanelWidth + k, kFilterTaps * kPanelWidth, block_rows);
      }
    }
    for (int64_t i = 0; i < kFloatLanes; ++i) {
      for (int64_t k = 0; k < kPanelWidth; k += kFloatLanes) {
        transform_filter(taps.data() + i * kFilterTaps * kPanelWidth + k, kPanelWidth, 1,
                         planes + (c + i) * kPanelWidth + k, kFilterPlaneStride);
      }
    }
  }
}

// Fills planes of [depth, kPanelWidth] from weight[:depth, :, :, :kPanelWidth], scaled and
// spatially flipped.
void transform_flipped_weight(const float* weight, const float* scale, int64_t channels,
                              int64_t depth, float* planes) {
  for (int64_t k = 0; k < depth; ++k) {
    const float* last_tap = weight + (k * kFilterTaps + kFilterTaps - 1) * channels;
    for (int64_t c = 0; c < kPanelWidth; c += kFloatLanes) {
      transform_filter(last_tap + c, -channels, load_or_default<float>(scale, k, 1),
                       planes + k * kPanelWidth + c, kFilterPlaneStride);
    }
  }
}

// Prefetches part `plane` of 36 of weight[:filters, :, :, :channel_count]. Its contiguous segments
// are too short for the hardware prefetcher.
DAOD_INLINE void prefetch_weight(const float* weight, int64_t channels, int64_t filters,
                                 int64_t channel_count, int64_t plane) {
  const int64_t segment_count = filters * kFilterTaps / kPlanes;
  for (int64_t segment = plane * segment_count; segment < (plane + 1) * segment_count; ++segment) {
    for (int64_t c = 0; c < channel_count; c += kCacheLineFloats) {
      prefetch(weight + segment * channels + c);
    }
  }
}

// Writes a block's output for the panel of channels that starts at `k`.
template <typename T>
void inverse_transform_block(const ConvArgs args, const Tiling tiling, int64_t block, int64_t k,
                             const Planes planes) {
  Tile tile = tiling.get_first_tile(block);
  for (int64_t t = 0; t < tiling.get_tile_count(block); ++t, tile = tiling.get_next_tile(tile)) {
    const int64_t origin = (tile.image * tiling.height + tile.y) * tiling.width + tile.x;
    const int64_t rows = tiling.height - tile.y;
    const int64_t columns = tiling.width - tile.x;
    for (int64_t c = 0; c < kPanelWidth; c += kFloatLanes) {
      const auto values = inverse_transform_2d<kOutputTileSize>(
          planes.data + t * planes.row_stride + c, planes.stride);
      const auto scale =
          load_or_default<FloatVec>(args.transposed ? nullptr : args.scale, k + c, 1);
      const auto bias = load_or_default<FloatVec>(args.bias, k + c, 0);
      const int64_t corner = origin * args.out.channels + k + c;
#pragma GCC unroll 16
      for (int64_t pixel = 0; pixel < kOutputTileSize * kOutputTileSize; ++pixel) {
        const int64_t i = pixel / kOutputTileSize;
        const int64_t j = pixel % kOutputTileSize;
        if (i < rows && j < columns) {
          const int64_t index = corner + (i * tiling.width + j) * args.out.channels;
          store_fast(static_cast<T*>(args.output) + index,
                     apply_residual_relu<T>(args, index, values[i][j] * scale + bias));
        }
      }
    }
  }
}

// Writes or adds to weight[:filters, :, :, :kPanelWidth] from planes of [filters, kPanelWidth].
void inverse_transform_weight(const float* planes, const float* scale, int64_t filters,
                              int64_t channels, bool accumulate, float* weight) {
  for (int64_t k = 0; k < filters; ++k) {
    const auto factor = load_or_default<float>(scale, k, 1);
    for (int64_t c = 0; c < kPanelWidth; c += kFloatLanes) {
      const auto values = inverse_transform_2d<3>(planes + k * kPanelWidth + c, kFilterPlaneStride);
#pragma GCC unroll 9
      for (int64_t tap = 0; tap < kFilterTaps; ++tap) {
        float* destination = weight + (k * kFilterTaps + tap) * channels + c;
        const FloatVec value = factor * values[tap / 3][tap % 3];
        store(destination, accumulate ? load<FloatVec>(destination) + value : value);
      }
    }
  }
}

// Per-thread buffers: the planes of a block's channel chunks, of one panel, and of a weight block.
struct Workspace {
  Workspace(const Tiling& tiling, int64_t channels)
      : chunks{nullptr, compute_plane_stride(tiling.block_size * kChunkSize), kChunkSize},
        panel{nullptr, compute_plane_stride(tiling.block_size * kPanelWidth), kPanelWidth} {
    // One extra plane, so that the last product's prefetch stays in bounds.
    const int64_t chunk_planes = kPlanes * ceil_div(channels, kChunkSize) + 1;
    filters = get_thread_scratch(kPlanes * (kFilterPlaneStride + panel.stride) +
                                 chunk_planes * chunks.stride);
    panel.data = filters + kPlanes * kFilterPlaneStride;
    chunks.data = panel.data + kPlanes * panel.stride;
  }

  Planes chunks;
  Planes panel;
  float* filters;
};

// Computes output channels [k, k + kPanelWidth) from the transformed input in `workspace.chunks`.
void convolve_panel(const ConvArgs& args, const Tiling& tiling, int64_t block, int64_t k,
                    const Workspace& workspace) {
  const int64_t channels = args.transposed ? args.out.channels : args.in.channels;
  const auto get_weight_pointer = [&](int64_t in, int64_t out) {
    return args.weight + (args.transposed ? in * kFilterTaps * channels + out
                                          : out * kFilterTaps * channels + in);
  };
  const float* left = workspace.chunks.data;
  for (int64_t c = 0; c < args.in.channels; c += kChunkSize) {
    const int64_t depth = minimum(kChunkSize, args.in.channels - c);
    if (args.transposed) {
      transform_flipped_weight(get_weight_pointer(c, k), offset_nullable(args.scale, c), channels,
                               depth, workspace.filters);
    } else {
      transform_weight(get_weight_pointer(c, k), channels, depth, workspace.filters);
    }

    const int64_t next_c = (c + depth) % args.in.channels;
    const int64_t next_depth = minimum(kChunkSize, args.in.channels - next_c);
    const float* next =
        get_weight_pointer(next_c, next_c > 0 ? k : (k + kPanelWidth) % args.out.channels);
    for (int64_t plane = 0; plane < kPlanes; ++plane, left += workspace.chunks.stride) {
      prefetch_weight(next, channels, args.transposed ? next_depth : kPanelWidth,
                      args.transposed ? kPanelWidth : next_depth, plane);
      multiply_panel<false>({.left = left,
                             .right = workspace.filters + plane * kFilterPlaneStride,
                             .product = workspace.panel.data + plane * workspace.panel.stride,
                             .rows = tiling.get_tile_count(block),
                             .depth = depth,
                             .accumulate = c > 0,
                             .next_left = left + workspace.chunks.stride});
    }
  }
  dispatch_feature_type(args, [&]<typename T>() {
    inverse_transform_block<T>(args, tiling, block, k, workspace.panel);
  });
}

// Writes or accumulates the block's weight gradient for input channels [c, c + kPanelWidth), from
// the transformed output gradient in `workspace.chunks`.
void compute_panel_weight_gradient(const ConvGradientArgs& args, const Tiling& tiling,
                                   int64_t block, int64_t c, const Workspace& workspace,
                                   bool accumulate, float* grad_weight) {
  dispatch_feature_type(args, [&]<typename T>() {
    transform_block<kInputTileSize, T>(
        {static_cast<const T*>(args.input), args.in, args.padding, c}, tiling, block,
        workspace.panel);
  });
  const float* left = workspace.chunks.data;
  for (int64_t k = 0; k < args.out.channels; k += kChunkSize) {
    const int64_t filters = minimum(kChunkSize, args.out.channels - k);
    float* destination = grad_weight + k * kFilterTaps * args.in.channels + c;
    for (int64_t plane = 0; plane < kPlanes; ++plane, left += workspace.chunks.stride) {
      prefetch_weight(destination, args.in.channels, filters, kPanelWidth, plane);
      multiply_panel<true>({.left = left,
                            .right = workspace.panel.data + plane * workspace.panel.stride,
                            .product = workspace.filters + plane * kFilterPlaneStride,
                            .rows = filters,
                            .depth = tiling.get_tile_count(block),
                            .accumulate = false,
                            .next_left = left + workspace.chunks.stride});
    }
    inverse_transform_weight(workspace.filters, offset_nullable(args.scale, k), filters,
                             args.in.channels, accumulate, destination);
  }
}

}  // namespace

void winograd_conv(const ConvArgs& args) {
  const int64_t halo = args.transposed ? 2 - args.padding : args.padding;
  const Tiling tiling(args, args.in.channels);
  const int64_t panel_count = args.out.channels / kPanelWidth;
  for_each_thread_range(tiling.block_count * panel_count, [&](int64_t begin, int64_t end) {
    const Workspace workspace(tiling, args.in.channels);
    for (int64_t item = begin; item < end; ++item) {
      const int64_t block = item / panel_count;
      if (item == begin || item % panel_count == 0) {
        dispatch_feature_type(args, [&]<typename T>() {
          transform_chunks<kInputTileSize, T>({static_cast<const T*>(args.input), args.in, halo},
                                              tiling, block, workspace.chunks);
        });
      }
      convolve_panel(args, tiling, block, item % panel_count * kPanelWidth, workspace);
    }
  });
}

void winograd_weight_gradient(const ConvGradientArgs& args, KernelContext& context) {
  const int64_t size = args.out.channels * kFilterTaps * args.in.channels;

  // A layer with few channels has too few panels to occupy all threads, so its blocks are split
  // into partitions, whose partial sums take at most 16 MB in total.
  const Tiling tiling(args, args.out.channels);
  const auto partition_count =
      clamp<int64_t>(minimum(tiling.block_count / 4, 4'194'304 / size), 1, 16);
  float* partial_sums = partition_count == 1
                            ? args.grad_weight
                            : context.allocate_scratch<float>(partition_count * size);
  const int64_t panel_count = args.in.channels / kPanelWidth;
  for_each_thread_range(partition_count * panel_count, [&](int64_t begin, int64_t end) {
    const Workspace workspace(tiling, args.out.channels);
    for (int64_t partition = begin / panel_count; partition * panel_count < end; ++partition) {
      const int64_t first = partition * tiling.block_count / partition_count;
      for (int64_t block = first; block < (partition + 1) * tiling.block_count / partition_count;
           ++block) {
        dispatch_feature_type(args, [&]<typename T>() {
          transform_chunks<kOutputTileSize, T>({static_cast<const T*>(args.grad), args.out, 0},
                                               tiling, block, workspace.chunks);
        });
        const int64_t last_item = minimum(end, (partition + 1) * panel_count);
        for (int64_t item = maximum(begin, partition * panel_count); item < last_item; ++item) {
          compute_panel_weight_gradient(args, tiling, block, item % panel_count * kPanelWidth,
                                        workspace, block > first, partial_sums + partition * size);
        }
      }
    }
  });
  if (partition_count == 1) return;
  parallel_for(size, 4096, partition_count, [&](int64_t begin, int64_t end) {
    sum_rows(partial_sums + begin, partition_count, size, end - begin, args.grad_weight + begin);
  });
}

}  // namespace daod::DAOD_BACKEND
