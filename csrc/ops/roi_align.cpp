#include "ops/call_context.h"

namespace daod::ops {
namespace {

constexpr int64_t kMaxSize = 1 << 20;
constexpr int64_t kMaxSamplingRatio = 1 << 10;

FeatureMap make_feature_map(const CallContext& context, const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  const auto strides = tensor.strides();
  context.check_argument(sizes[2] <= kMaxSize && sizes[3] <= kMaxSize,
                         "the height and width of features and output_size must be at most 2^20");
  return {.data = const_cast<void*>(tensor.const_data_ptr()),
          .image_stride = strides[0],
          .channel_stride = strides[1],
          .row_stride = strides[2],
          .column_stride = strides[3],
          .height = static_cast<int>(sizes[2]),
          .width = static_cast<int>(sizes[3])};
}

// The arguments shared by the forward and backward passes.
struct PoolingOptions {
  const Tensor& rois;
  const OptionalTensor& levels;
  const std::vector<double>& scales;
  int64_t sampling_ratio;
  bool aligned;
  double canonical_size;
  int64_t canonical_level;
};

RoiAlignArgs make_args(CallContext& context, const std::vector<Tensor>& feature_maps,
                       const Tensor& pooled, const PoolingOptions& options) {
  context.check_argument(!feature_maps.empty() && feature_maps.size() <= kMaxLevels,
                         "features must contain 1 to 8 feature maps");
  context.check_argument(options.scales.size() == feature_maps.size(),
                         "scales must have one entry per feature map");
  context.check_argument(options.sampling_ratio <= kMaxSamplingRatio,
                         "sampling_ratio must be at most 1024");
  context.check_argument(options.canonical_size > 0, "canonical_size must be positive");

  RoiAlignArgs args{};
  args.dtype = context.get_feature_dtype("features", pooled);
  args.level_count = static_cast<int>(feature_maps.size());
  args.pooled = make_feature_map(context, pooled);
  context.check_argument(pooled.size(2) * pooled.size(3) <= kMaxSize,
                         "output_size must have at most 2^20 bins");
  args.batch_size = feature_maps[0].size(0);
  args.channels = pooled.size(1);
  args.roi_count = pooled.size(0);
  for (int level = 0; level < args.level_count; ++level) {
    context.check_tensor("features", feature_maps[level], pooled.scalar_type(),
                         {args.batch_size, args.channels, kAnySize, kAnySize});
    args.levels[level] = make_feature_map(context, feature_maps[level]);
    args.scales[level] = options.scales[level];
    context.check_argument(args.scales[level] > 0 && std::isfinite(args.scales[level]),
                           "scales must be positive");
  }
  args.rois = context.get_checked_data("boxes", options.rois, get_acc_type(args.dtype),
                                       {args.roi_count, 5});
  args.roi_levels = context.get_checked_data<int64_t>("levels", options.levels, ScalarType::Long,
                                                      {args.roi_count});
  args.sampling_ratio = static_cast<int>(maximum<int64_t>(options.sampling_ratio, 0));
  args.aligned = options.aligned;
  args.canonical_size = static_cast<float>(options.canonical_size);
  args.canonical_level = static_cast<int>(options.canonical_level);
  args.first_level = static_cast<int>(std::lround(-std::log2(args.scales[0])));
  return args;
}

}  // namespace

Tensor roi_align(const std::vector<Tensor>& features, const Tensor& rois,
                 const OptionalTensor& levels, int64_t height, int64_t width,
                 const std::vector<double>& scales, int64_t sampling_ratio, bool aligned,
                 double canonical_size, int64_t canonical_level, bool channels_last) {
  CallContext context("roi_align", rois);
  context.check_argument(!features.empty(), "features must contain 1 to 8 feature maps");
  context.check_argument(height > 0 && width > 0, "output_size must be positive");
  const ScalarType type = features[0].scalar_type();
  context.check_tensor("features", features[0], type, {kAnySize, kAnySize, kAnySize, kAnySize});
  context.check_tensor("boxes", rois, rois.scalar_type(), {kAnySize, 5});

  Tensor pooled =
      context.empty({rois.size(0), features[0].size(1), height, width}, type, channels_last);
  const PoolingOptions options{rois,    levels,         scales,         sampling_ratio,
                               aligned, canonical_size, canonical_level};
  const RoiAlignArgs args = make_args(context, features, pooled, options);
  if (pooled.numel() > 0) get_backend().kernels->roi_align(args, context);
  return pooled;
}

std::vector<Tensor> roi_align_backward(const Tensor& grad, const Tensor& rois,
                                       const OptionalTensor& levels, int64_t batch_size,
                                       const std::vector<int64_t>& map_sizes,
                                       const std::vector<double>& scales, int64_t sampling_ratio,
                                       bool aligned, double canonical_size, int64_t canonical_level,
                                       bool channels_last) {
  CallContext context("roi_align_backward", grad);
  context.check_tensor("grad", grad, grad.scalar_type(), {kAnySize, kAnySize, kAnySize, kAnySize});
  context.check_argument(grad.size(2) > 0 && grad.size(3) > 0, "output_size must be positive");
  context.check_argument(map_sizes.size() == 2 * scales.size(),
                         "map_sizes must have a height and a width per entry of scales");

  std::vector<Tensor> feature_maps;
  for (size_t i = 0; i < map_sizes.size(); i += 2) {
    feature_maps.push_back(context.empty({batch_size, grad.size(1), map_sizes[i], map_sizes[i + 1]},
                                         grad.scalar_type(), channels_last));
  }
  const RoiAlignArgs args =
      make_args(context, feature_maps, grad,
                {rois, levels, scales, sampling_ratio, aligned, canonical_size, canonical_level});
  if (args.channels > 0) get_backend().kernels->roi_align_backward(args, context);
  return feature_maps;
}

}  // namespace daod::ops
