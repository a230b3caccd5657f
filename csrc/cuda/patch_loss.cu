// The patch-wise domain loss, with one lane per channel pack. Each pass reads `hidden` from global
// memory once. Partial sums are reduced in a fixed order, so the results are deterministic.
#include "cuda/cuda_helpers.cuh"

namespace daod::cuda {
namespace {

constexpr int kPatchesPerWarp = 8;
constexpr int kOutputsPerBlock = 8;  // their weight gradients are held in registers

// N > 1 implies channels-last, so only N == 1 depends on the layout.
template <int N>
__device__ __forceinline__ int64_t get_hidden_offset(const PatchLossArgs& args, int64_t patch,
                                                     int64_t channel) {
  return N == 1 ? args.get_offset(patch) + channel * args.get_channel_stride()
                : patch * args.channels + channel;
}

template <typename T, int N>
__device__ __forceinline__ Pack<T, N> load_relu(const PatchLossArgs& args, int64_t patch,
                                                int64_t channel) {
  auto pack = Pack<T, N>::load(static_cast<const T*>(args.hidden) +
                               get_hidden_offset<N>(args, patch, channel));
#pragma unroll
  for (auto& value : pack.values) value = relu(value);
  return pack;
}

template <typename AccT, int N>
__device__ __forceinline__ Pack<AccT, N> load_weight(const PatchLossArgs& args, int64_t output,
                                                     int64_t channel) {
  return Pack<AccT, N>::load(static_cast<const AccT*>(args.weight) + output * args.channels +
                             channel);
}

// Each warp computes the dot products of kPatchesPerWarp patches, then one lane per patch computes
// its loss.
template <typename T, int N, typename AccT = AccType<T>>
__global__ void __launch_bounds__(kThreadsPerBlock, 3)
    patch_loss_forward_kernel(const __grid_constant__ PatchLossForwardArgs args,
                              AccT* warp_losses) {
  const int64_t warp = get_global_index() / kWarpSize;
  const int64_t first = warp * kPatchesPerWarp;
  if (first >= args.count_patches()) return;
  const int64_t patch = first + get_lane_index();
  const bool has_patch = get_lane_index() < kPatchesPerWarp && patch < args.count_patches();
  const bool is_valid = has_patch && args.is_valid(patch);
  const unsigned valid_mask = __ballot_sync(kFullMask, is_valid);

  for (int64_t d = 0; d < args.output_count; ++d) {
    AccT dots[kPatchesPerWarp] = {};
    for (int64_t c = int64_t{get_lane_index()} * N; c < args.channels;
         c += int64_t{kWarpSize} * N) {
      const auto weight = load_weight<AccT, N>(args, d, c);
#pragma unroll
      for (int p = 0; p < kPatchesPerWarp; ++p) {
        if (((valid_mask >> p) & 1) == 0) continue;
        const auto hidden = load_relu<T, N>(args, first + p, c);
#pragma unroll
        for (int n = 0; n < N; ++n) dots[p] = std::fma(hidden.values[n], weight.values[n], dots[p]);
      }
    }
    AccT lane_dot = 0;
#pragma unroll
    for (int p = 0; p < kPatchesPerWarp; ++p) {
      const AccT dot = warp_reduce_sum(dots[p]);
      if (p == get_lane_index()) lane_dot = dot;
    }
    if (has_patch) static_cast<AccT*>(args.probabilities)[patch * args.output_count + d] = lane_dot;
  }
  const AccT loss = warp_reduce_sum(is_valid ? compute_patch_loss<AccT>(args, patch) : AccT{0});
  if (get_lane_index() == 0) warp_losses[warp] = loss;
}

// Returns the sum of term(i) over [0, count) to every thread of the block.
template <typename Term>
__device__ __forceinline__ auto block_reduce_sum(int64_t count, const Term& term) {
  decltype(term(0)) sum = 0;
#pragma unroll 4
  for (int64_t i = get_thread_index(); i < count; i += kThreadsPerBlock) sum += term(i);
  return warp_reduce_sum(cross_warp_reduce_sum(sum));
}

// One block per image reduces its mean probability, and one extra block reduces the loss.
template <typename AccT>
__global__ void __launch_bounds__(kThreadsPerBlock)
    reduce_means_kernel(const __grid_constant__ PatchLossForwardArgs args,
                        const AccT* warp_losses) {
  const int64_t image = blockIdx.x;
  if (image == args.batch_size) {
    const int64_t count =
        block_reduce_sum(args.batch_size, [&](int64_t i) { return args.count_valid_patches(i); });
    const AccT loss = block_reduce_sum(ceil_div(args.count_patches(), kPatchesPerWarp),
                                       [&](int64_t i) { return warp_losses[i]; });
    if (get_thread_index() != 0) return;
    *args.valid_count = count;
    *static_cast<AccT*>(args.loss) = compute_mean(loss, count);
    return;
  }
  const AccT* values = static_cast<const AccT*>(args.probabilities) +
                       image * args.count_patches_per_image() * args.output_count;
  AccT* means = static_cast<AccT*>(args.mean_probability) + image * args.output_count;
  for (int64_t d = 0; d < args.output_count; ++d) {
    const AccT sum = block_reduce_sum(args.count_patches_per_image(),
                                      [&](int64_t i) { return values[i * args.output_count + d]; });
    if (get_thread_index() == 0) means[d] = compute_mean(sum, args.count_valid_patches(image));
  }
}

template <typename AccT>
struct Workspace {
  int64_t partition_count, partition_size;  // in patches
  bool* is_valid;                           // [patch_count]
  AccT* grad_logits;                        // [patch_count, output_count], where valid
  AccT* partial_sums;  // [partition_count, output_count, channels + 1]: weight, then bias
};

template <typename AccT>
__global__ void __launch_bounds__(kThreadsPerBlock)
    logit_backward_kernel(const __grid_constant__ PatchLossBackwardArgs args,
                          Workspace<AccT> workspace) {
  const int64_t patch = get_global_index();
  if (patch >= args.count_patches()) return;
  workspace.is_valid[patch] = args.is_valid(patch);
  if (workspace.is_valid[patch]) {
    compute_logit_gradients(args, patch, workspace.grad_logits + patch * args.output_count);
  }
}

// Grid: x is the patch partition, y a group of 32 channel packs, z a group of kOutputsPerBlock
// outputs. Blocks with z == 0 also write grad_hidden.
template <typename T, int N, typename AccT = AccType<T>>
__global__ void __launch_bounds__(kThreadsPerBlock, 2)
    linear_backward_kernel(const __grid_constant__ PatchLossBackwardArgs args,
                           Workspace<AccT> workspace) {
  const int64_t channel = (int64_t{blockIdx.y} * kWarpSize + get_lane_index()) * N;
  const bool has_channel = channel < args.channels;
  const int64_t first_output = int64_t{blockIdx.z} * kOutputsPerBlock;
  const auto output_count =
      static_cast<int>(minimum<int64_t>(kOutputsPerBlock, args.output_count - first_output));
  const int64_t begin = blockIdx.x * workspace.partition_size;
  const int64_t end = minimum(begin + workspace.partition_size, args.count_patches());
  Pack<AccT, N> grad_weight[kOutputsPerBlock] = {};
  AccT grad_bias = 0;  // of the output whose index equals the lane index

  for (int64_t patch = begin + get_warp_index(); patch < end; patch += kWarpsPerBlock) {
    const bool is_valid = workspace.is_valid[patch];
    const AccT* grad_logits = workspace.grad_logits + patch * args.output_count;
    if (is_valid && get_lane_index() < output_count) {
      grad_bias += grad_logits[first_output + get_lane_index()];
    }
    if (!has_channel) continue;
    const auto hidden = load_relu<T, N>(args, patch, channel);
#pragma unroll
    for (int d = 0; d < kOutputsPerBlock; ++d) {
      if (is_valid && d < output_count) {
        grad_weight[d].add_scaled(grad_logits[first_output + d], hidden);
      }
    }
    if (first_output > 0) continue;
    Pack<T, N> grad{};
    for (int64_t d = 0; is_valid && d < args.output_count; ++d) {
      grad.add_scaled(grad_logits[d], load_weight<AccT, N>(args, d, channel));
    }
#pragma unroll
    for (int n = 0; n < N; ++n) grad.values[n] = relu_backward(hidden.values[n], grad.values[n]);
    grad.store(static_cast<T*>(args.grad_hidden) + get_hidden_offset<N>(args, patch, channel));
  }

  const int64_t pitch = args.channels + 1;
  AccT* partial_sums =
      workspace.partial_sums + (blockIdx.x * args.output_count + first_output) * pitch;
#pragma unroll
  for (int i = 0; i < kOutputsPerBlock * N; ++i) {
    if (i / N >= output_count) continue;
    const AccT sum = cross_warp_reduce_sum(grad_weight[i / N].values[i % N]);
    if (get_warp_index() == 0 && has_channel) partial_sums[i / N * pitch + channel + i % N] = sum;
  }
  grad_bias = cross_warp_reduce_sum(grad_bias);
  if (blockIdx.y == 0 && get_thread_index() < output_count) {
    partial_sums[get_thread_index() * pitch + args.channels] = grad_bias;
  }
}

// One lane per weight or bias element. The partitions are distributed over the warps.
template <typename AccT>
__global__ void __launch_bounds__(kThreadsPerBlock)
    reduce_partials_kernel(const __grid_constant__ PatchLossBackwardArgs args,
                           Workspace<AccT> workspace) {
  const int64_t pitch = args.channels + 1;
  const int64_t count = args.output_count * pitch;
  const int64_t i = int64_t{blockIdx.x} * kWarpSize + get_lane_index();
  AccT sum = 0;
#pragma unroll 4
  for (int64_t partition = get_warp_index();
       partition < (i < count ? workspace.partition_count : 0); partition += kWarpsPerBlock) {
    sum += workspace.partial_sums[partition * count + i];
  }
  sum = cross_warp_reduce_sum(sum);
  if (get_warp_index() != 0 || i >= count) return;
  if (i % pitch == args.channels) {
    static_cast<AccT*>(args.grad_bias)[i / pitch] = sum;
  } else {
    static_cast<AccT*>(args.grad_weight)[i / pitch * args.channels + i % pitch] = sum;
  }
}

AlignmentChecker get_alignment(const PatchLossArgs& args) {
  AlignmentChecker alignment;
  alignment.add_pointer(args.hidden);
  alignment.add_pointer(args.weight);
  alignment.add_stride(args.is_nchw ? 1 : args.channels);
  return alignment;
}

}  // namespace

void patch_loss(const PatchLossForwardArgs& args, KernelContext& context) {
  get_alignment(args).dispatch_dtype(args.dtype, [&]<typename T, int N>() {
    using AccT = AccType<T>;
    const int64_t warp_count = ceil_div(args.count_patches(), kPatchesPerWarp);
    auto* warp_losses = context.allocate_scratch<AccT>(warp_count);
    launch_kernel(patch_loss_forward_kernel<T, N>, {ceil_div(warp_count, kWarpsPerBlock)},
                  kThreadsPerBlock, context, args, warp_losses);
    launch_kernel(reduce_means_kernel<AccT>, {args.batch_size + 1}, kThreadsPerBlock, context, args,
                  warp_losses);
  });
}

void patch_loss_backward(const PatchLossBackwardArgs& args, KernelContext& context) {
  constexpr int64_t kMaxPartitions = 512;
  constexpr int64_t kMinPartitionSize = 32;
  get_alignment(args).dispatch_dtype(args.dtype, [&]<typename T, int N>() {
    using AccT = AccType<T>;
    const int64_t patch_count = args.count_patches();
    const int64_t parameter_count = args.output_count * (args.channels + 1);
    Workspace<AccT> workspace{};
    workspace.partition_size = maximum(kMinPartitionSize, ceil_div(patch_count, kMaxPartitions));
    workspace.partition_count = ceil_div(patch_count, workspace.partition_size);
    workspace.is_valid = context.allocate_scratch<bool>(patch_count);
    workspace.grad_logits = context.allocate_scratch<AccT>(patch_count * args.output_count);
    workspace.partial_sums =
        context.allocate_scratch<AccT>(workspace.partition_count * parameter_count);
    const Grid grid{workspace.partition_count,
                    maximum<int64_t>(ceil_div(args.channels / N, kWarpSize), 1),
                    ceil_div(args.output_count, kOutputsPerBlock)};
    launch_kernel(logit_backward_kernel<AccT>, {ceil_div(patch_count, kThreadsPerBlock)},
                  kThreadsPerBlock, context, args, workspace);
    launch_kernel(linear_backward_kernel<T, N>, grid, kThreadsPerBlock, context, args, workspace);
    launch_kernel(reduce_partials_kernel<AccT>, {ceil_div(parameter_count, kWarpSize)},
                  kThreadsPerBlock, context, args, workspace);
  });
}

}  // namespace daod::cuda
