// Selects the convolution algorithm, based only on the shape.
#include "cpu/conv.h"

#include "common/backend.h"
#include "cpu/parallel.h"

namespace daod::DAOD_BACKEND {
namespace {

// Winograd needs enough output pixels to amortise the weight transform.
bool should_use_winograd(const ConvShape& args) {
  return args.kernel_height == 3 && args.kernel_width == 3 && args.stride == 1 &&
         args.in.channels % kWinogradChannelStep == 0 &&
         args.out.channels % kWinogradChannelStep == 0 &&
         minimum(args.out.height, args.out.width) >= 3 &&
         args.batch_size * args.out.height * args.out.width >= 64;
}

void compute_bias_gradient(const ConvGradientArgs& args, KernelContext& context) {
  constexpr int64_t kPartitionSize = 512;
  const int64_t pixel_count = args.batch_size * args.out.height * args.out.width;
  const int64_t channels = args.out.channels;
  const int64_t partition_count = ceil_div(pixel_count, kPartitionSize);
  auto* partial_sums = context.allocate_scratch<float>(partition_count * channels);
  parallel_for(pixel_count, kPartitionSize, channels, [&](int64_t begin, int64_t end) {
    dispatch_feature_type(args, [&]<typename T>() {
      sum_rows(static_cast<const T*>(args.grad) + begin * channels, end - begin, channels, channels,
               partial_sums + begin / kPartitionSize * channels);
    });
  });
  sum_rows(partial_sums, partition_count, channels, channels, args.grad_bias);
}

}  // namespace

void conv(const ConvArgs& args, KernelContext& /*context*/) {
  if (args.batch_size == 0) return;
  should_use_winograd(args) ? winograd_conv(args) : direct_conv(args);
}

void conv_gradients(const ConvGradientArgs& args, KernelContext& context) {
  if (args.grad_bias != nullptr) compute_bias_gradient(args, context);
  if (args.batch_size == 0) {
    return fill_zeros(args.grad_weight, args.out.channels * args.kernel_height * args.kernel_width *
                                            args.in.channels);
  }
  should_use_winograd(args) ? winograd_weight_gradient(args, context)
                            : direct_weight_gradient(args);
}

}  // namespace daod::DAOD_BACKEND
