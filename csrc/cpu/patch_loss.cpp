// The patch-wise domain loss, vectorised over channels for NHWC and over patches for NCHW. Each
// pass reads `hidden` from memory once. Reductions are partitioned by shape only, so the results
// are bitwise identical at any thread count.
#include <vector>

#include "common/backend.h"
#include "cpu/parallel.h"
#include "cpu/vector.h"

namespace daod::DAOD_BACKEND {
namespace {

constexpr int kUnroll = 4;
constexpr int64_t kStripSize = 1024;  // NCHW patches processed together

// Returns the patches per partition: enough to amortise a task, with at most kMaxPartitions.
int64_t compute_partition_size(const PatchLossArgs& args) {
  constexpr int64_t kMaxPartitions = 64;
  constexpr int64_t kMinElements = 1 << 15;
  const int64_t min_size =
      args.is_nchw ? kStripSize / 2 : ceil_div(kMinElements, args.channels + 1);
  return maximum(ceil_div(args.count_patches(), kMaxPartitions), min_size);
}

// Splits [begin, end) into strips that lie within one image, and calls body(first, count) for each.
template <typename Body>
void for_each_strip(const PatchLossArgs& args, int64_t begin, int64_t end, const Body& body) {
  while (begin < end) {
    const int64_t remaining_in_image =
        args.count_patches_per_image() - begin % args.count_patches_per_image();
    const int64_t count = minimum(minimum(end - begin, remaining_in_image), kStripSize);
    body(begin, count);
    begin += count;
  }
}

// The dot product of relu(values) and weights.
template <typename T, typename AccT>
AccT compute_relu_dot(const T* values, const AccT* weights, int64_t count) {
  VecType<AccT> sums[kUnroll] = {};
  AccT tail_sum = 0;
  for_each_register_block<AccT, kUnroll>(
      count, [&]<typename V, int N>(int64_t first) DAOD_ALWAYS_INLINE {
        RegisterBlock<V, N>::template for_each_value<T>([&](int n, int64_t i) DAOD_ALWAYS_INLINE {
          const V value = relu(load<V>(values + first + i));
          if constexpr (std::is_arithmetic_v<V>) {
            tail_sum += value * weights[first + i];
          } else {
            sums[n] = multiply_add(value, load<V>(weights + first + i), sums[n]);
          }
        });
      });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3])) + tail_sum;
}

// project_patch and project_strip write the patches' dot products to args.probabilities.
template <typename T, typename AccT = AccType<T>>
void project_patch(const PatchLossArgs& args, int64_t patch) {
  const T* hidden = static_cast<const T*>(args.hidden) + patch * args.channels;
  for (int64_t d = 0; d < args.output_count; ++d) {
    static_cast<AccT*>(args.probabilities)[patch * args.output_count + d] = compute_relu_dot(
        hidden, static_cast<const AccT*>(args.weight) + d * args.channels, args.channels);
  }
}

template <typename T, typename AccT = AccType<T>>
void project_strip(const PatchLossArgs& args, int64_t first, int64_t count) {
  std::vector<AccT> dots(args.output_count * count);
  const T* plane = static_cast<const T*>(args.hidden) + args.get_offset(first);
  for (int64_t c = 0; c < args.channels; ++c, plane += args.get_channel_stride()) {
    for (int64_t d = 0; d < args.output_count; ++d) {
      const AccT weight = static_cast<const AccT*>(args.weight)[d * args.channels + c];
      AccT* sums = dots.data() + d * count;
      for_each_vector<AccT>(count, [=]<typename V>(int64_t i) {
        RegisterBlock<V, 1>{relu(load<V>(plane + i))}.add_scaled_to(sums + i, weight);
      });
    }
  }
  AccT* result = static_cast<AccT*>(args.probabilities) + first * args.output_count;
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t d = 0; d < args.output_count; ++d) *result++ = dots[d * count + i];
  }
}

template <typename T>
void run_forward(const PatchLossForwardArgs& args) {
  using AccT = AccType<T>;
  auto* probabilities = static_cast<AccT*>(args.probabilities);
  const int64_t size = compute_partition_size(args);
  std::vector<double> losses(ceil_div(args.count_patches(), size));
  parallel_for(args.count_patches(), size, args.channels * args.output_count,
               [&](int64_t begin, int64_t end) {
                 if (args.is_nchw) {
                   for_each_strip(args, begin, end, [&](int64_t first, int64_t count) {
                     project_strip<T>(args, first, count);
                   });
                 }
                 double loss = 0;
                 for (int64_t patch = begin; patch < end; ++patch) {
                   if (args.is_valid(patch)) {
                     if (!args.is_nchw) project_patch<T>(args, patch);
                     loss += compute_patch_loss<AccT>(args, patch);
                   } else {
                     fill_zeros(probabilities + patch * args.output_count, args.output_count);
                   }
                 }
                 losses[begin / size] = loss;
               });

  *args.valid_count = 0;
  for (int64_t image = 0; image < args.batch_size; ++image) {
    *args.valid_count += args.count_valid_patches(image);
    const AccT* values = probabilities + image * args.count_patches_per_image() * args.output_count;
    AccT* means = static_cast<AccT*>(args.mean_probability) + image * args.output_count;
    for (int64_t d = 0; d < args.output_count; ++d) {
      double sum = 0;
      for (int64_t i = 0; i < args.count_patches_per_image(); ++i) {
        sum += values[i * args.output_count + d];
      }
      means[d] = static_cast<AccT>(compute_mean(sum, args.count_valid_patches(image)));
    }
  }
  double loss = 0;
  for (const double partition_loss : losses) loss += partition_loss;
  *static_cast<AccT*>(args.loss) = static_cast<AccT>(compute_mean(loss, *args.valid_count));
}

// The backward pass for one partition of the patches. Writes their grad_hidden, and accumulates
// their contribution to grad_weight and grad_bias.
template <typename T>
class PartitionBackward {
 public:
  using AccT = AccType<T>;

  // `sums` receives the weight gradient, followed by the bias gradient.
  PartitionBackward(const PatchLossBackwardArgs& args, AccT* sums)
      : args_(args),
        grad_weight_(sums),
        grad_bias_(sums + args.output_count * args.channels),
        grad_logits_(args.output_count) {
    fill_zeros(sums, args.output_count * (args.channels + 1));
  }

  void process_patch(int64_t patch) {
    const int64_t channels = args_.channels;
    const int64_t output_count = args_.output_count;
    const T* hidden = static_cast<const T*>(args_.hidden) + patch * channels;
    T* grad_hidden = static_cast<T*>(args_.grad_hidden) + patch * channels;
    if (!prepare_patch(patch)) return fill_zeros(grad_hidden, channels);

    const auto* weight = static_cast<const AccT*>(args_.weight);
    const AccT* grad_logits = grad_logits_.data();
    AccT* grad_weight = grad_weight_;
    for_each_register_block<AccT, kUnroll>(
        channels, [=]<typename V, int N>(int64_t first) DAOD_ALWAYS_INLINE {
          using Values = RegisterBlock<V, N>;
          auto activations = Values::load_from(hidden + first);
          Values::template for_each_value<T>([&](int n, int64_t) DAOD_ALWAYS_INLINE {
            activations.values[n] = relu(activations.values[n]);
          });
          Values grad{};
          for (int64_t d = 0; d < output_count; ++d) {
            grad.add_scaled(grad_logits[d], Values::load_from(weight + d * channels + first));
            activations.add_scaled_to(grad_weight + d * channels + first, grad_logits[d]);
          }
          Values::template for_each_value<T>([&](int n, int64_t i) DAOD_ALWAYS_INLINE {
            store(grad_hidden + first + i, relu_backward(activations.values[n], grad.values[n]));
          });
        });
  }

  void process_strip(int64_t first, int64_t count) {
    const int64_t channels = args_.channels;
    const int64_t output_count = args_.output_count;
    std::vector<AccT> buffer((2 + output_count) * count);
    AccT* is_valid = buffer.data();
    AccT* activations = is_valid + count;
    AccT* grad_logits = activations + count;  // [output, patch]
    for (int64_t i = 0; i < count; ++i) {
      if (!prepare_patch(first + i)) continue;
      is_valid[i] = 1;
      for (int64_t d = 0; d < output_count; ++d) grad_logits[d * count + i] = grad_logits_[d];
    }

    for (int64_t c = 0; c < channels; ++c) {
      const int64_t offset = args_.get_offset(first) + c * args_.get_channel_stride();
      const T* hidden = static_cast<const T*>(args_.hidden) + offset;
      T* grad_hidden = static_cast<T*>(args_.grad_hidden) + offset;
      const AccT* weight = static_cast<const AccT*>(args_.weight) + c;
      for_each_vector<AccT>(count, [=]<typename V>(int64_t i) {
        const V value = load<V>(is_valid + i) != 0 ? load<V>(hidden + i) : V{};
        RegisterBlock<V, 1> grad{};
        for (int64_t d = 0; d < output_count; ++d) {
          grad.add_scaled(weight[d * channels],
                          RegisterBlock<V, 1>::load_from(grad_logits + d * count + i));
        }
        store(activations + i, value);
        store(grad_hidden + i, relu_backward(value, grad.values[0]));
      });
      for (int64_t d = 0; d < output_count; ++d) {
        grad_weight_[d * channels + c] +=
            compute_relu_dot(activations, grad_logits + d * count, count);
      }
    }
  }

 private:
  // Computes `grad_logits_` and adds it to the bias gradient. Returns false for a padding patch.
  bool prepare_patch(int64_t patch) {
    if (!args_.is_valid(patch)) return false;
    compute_logit_gradients(args_, patch, grad_logits_.data());
    for (int64_t d = 0; d < args_.output_count; ++d) grad_bias_[d] += grad_logits_[d];
    return true;
  }

  const PatchLossBackwardArgs& args_;
  AccT* grad_weight_;
  AccT* grad_bias_;
  std::vector<AccT> grad_logits_;
};

template <typename T>
void run_backward(const PatchLossBackwardArgs& args, KernelContext& context) {
  using AccT = AccType<T>;
  const int64_t size = compute_partition_size(args);
  const int64_t partition_count = ceil_div(args.count_patches(), size);
  const int64_t weight_count = args.output_count * args.channels;
  const int64_t stride = ceil_div(weight_count + args.output_count, 32) * 32;  // whole cache lines
  auto* partial_sums = context.allocate_scratch<AccT>(partition_count * stride);
  parallel_for(args.count_patches(), size, 2 * weight_count, [&](int64_t begin, int64_t end) {
    PartitionBackward<T> partition(args, partial_sums + begin / size * stride);
    if (args.is_nchw) {
      for_each_strip(args, begin, end,
                     [&](int64_t first, int64_t count) { partition.process_strip(first, count); });
    } else {
      for (int64_t patch = begin; patch < end; ++patch) partition.process_patch(patch);
    }
  });

  sum_rows(partial_sums, partition_count, stride, weight_count,
           static_cast<AccT*>(args.grad_weight));
  sum_rows(partial_sums + weight_count, partition_count, stride, args.output_count,
           static_cast<AccT*>(args.grad_bias));
}

}  // namespace

void patch_loss(const PatchLossForwardArgs& args, KernelContext& /*context*/) {
  dispatch_dtype(args.dtype, [&]<typename T>(T) { run_forward<T>(args); });
}

void patch_loss_backward(const PatchLossBackwardArgs& args, KernelContext& context) {
  dispatch_dtype(args.dtype, [&]<typename T>(T) { run_backward<T>(args, context); });
}

}  // namespace daod::DAOD_BACKEND
