// daod._C: the op schemas, CPU instruction set dispatch, and build information.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <atomic>
#include <string>

#include "ops/ops.h"

namespace daod {

namespace baseline {
extern const KernelTable kKernels;
}
namespace avx2 {
extern const KernelTable kKernels;
}
namespace avx512 {
extern const KernelTable kKernels;
}
namespace avx512bf16 {
extern const KernelTable kKernels;
}

namespace {

struct InstructionSet {
  std::string name;
  const KernelTable* kernels;
  bool is_supported;
};

// Ordered from slowest to fastest. The feature checks match the compiler flags in CMakeLists.txt.
const std::vector<InstructionSet>& get_instruction_sets() {
  static const auto sets = [] {
    std::vector<InstructionSet> built{{"baseline", &baseline::kKernels, true}};
#ifdef __x86_64__
    __builtin_cpu_init();
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                          __builtin_cpu_supports("f16c");
    const bool has_avx512 =
        __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    built.push_back({"avx2", &avx2::kKernels, has_avx2});
    built.push_back({"avx512", &avx512::kKernels, has_avx2 && has_avx512});
    built.push_back({"avx512bf16", &avx512bf16::kKernels,
                     has_avx2 && has_avx512 && __builtin_cpu_supports("avx512bf16") &&
                         __builtin_cpu_supports("avx512vnni")});
#endif
    return built;
  }();
  return sets;
}

std::atomic<const InstructionSet*>& get_active_instruction_set() {
  static std::atomic<const InstructionSet*> active_set = [] {
    const InstructionSet* fastest = &get_instruction_sets().back();
    while (!fastest->is_supported) --fastest;
    return fastest;
  }();
  return active_set;
}

std::vector<std::string> list_instruction_sets(bool supported_only) {
  std::vector<std::string> result;
  for (const InstructionSet& set : get_instruction_sets()) {
    if (set.is_supported || !supported_only) result.push_back(set.name);
  }
  return result;
}

void set_instruction_set(const std::string& name) {
  for (const InstructionSet& set : get_instruction_sets()) {
    if (set.name == name && set.is_supported) return get_active_instruction_set().store(&set);
  }
  throw pybind11::value_error("This CPU does not support the instruction set '" + name + "'.");
}

}  // namespace

ops::Backend ops::get_backend() {
  return {.kernels = get_active_instruction_set().load()->kernels};
}

}  // namespace daod

STABLE_TORCH_LIBRARY(daod, library) {
  library.def(
      "roi_align(Tensor[] features, Tensor rois, Tensor? levels, int height, int width, "
      "float[] scales, int sampling_ratio, bool aligned, float canonical_size, "
      "int canonical_level, bool channels_last) -> Tensor");
  library.def(
      "roi_align_backward(Tensor grad, Tensor rois, Tensor? levels, SymInt images, "
      "SymInt[] map_sizes, float[] scales, int sampling_ratio, bool aligned, "
      "float canonical_size, int canonical_level, bool channels_last) -> Tensor[]");
  library.def(
      "segmented_nms(Tensor boxes, Tensor scores, Tensor? groups, float iou_threshold, "
      "SymInt max_output, float? score_threshold) -> (Tensor indices, Tensor counts)");
  library.def(
      "match_boxes(Tensor boxes, Tensor gt_boxes, Tensor gt_labels, float low, float high, "
      "bool allow_low_quality) -> Tensor");
  library.def("reverse_gradient(Tensor? detector, Tensor domain, Tensor coefficient) -> Tensor");
  library.def(
      "patch_domain_loss(Tensor hidden, Tensor weight, Tensor? bias, Tensor domains, "
      "Tensor? sizes, bool channels_last) -> (Tensor loss, Tensor mean_probability, "
      "Tensor probabilities, Tensor valid_count)");
  library.def(
      "patch_domain_loss_backward(Tensor grad_loss, Tensor grad_mean_probability, Tensor hidden, "
      "Tensor weight, Tensor domains, Tensor? sizes, Tensor probabilities, Tensor valid_count, "
      "bool channels_last) -> (Tensor grad_hidden, Tensor grad_weight, Tensor grad_bias)");
  library.def(
      "conv(Tensor input, Tensor weight, Tensor? scale, Tensor? bias, Tensor? residual, "
      "SymInt height, SymInt width, int stride, int padding, bool transposed, bool relu) -> "
      "Tensor");
  library.def(
      "conv_gradients(Tensor grad, Tensor input, Tensor? scale, SymInt kernel_height, "
      "SymInt kernel_width, int stride, int padding, bool bias) -> (Tensor weight, Tensor bias)");
  library.def("quantize_weight(Tensor weight) -> (Tensor words, Tensor scales)");
  library.def(
      "quantized_conv(Tensor input, Tensor words, Tensor scales, Tensor bias, Tensor? residual, "
      "int kernel_size, int stride, int padding, float? norm_epsilon, int activation) -> Tensor");
  library.def(
      "quantized_attention(Tensor query, Tensor key, Tensor value, Tensor? key_bias, "
      "float scale) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(daod, CPU, library) {
  daod::ops::register_kernels(library);
  library.impl("conv", TORCH_BOX(&daod::ops::conv));
  library.impl("conv_gradients", TORCH_BOX(&daod::ops::conv_gradients));
  library.impl("quantize_weight", TORCH_BOX(&daod::ops::quantize_weight));
  library.impl("quantized_conv", TORCH_BOX(&daod::ops::quantized_conv));
  library.impl("quantized_attention", TORCH_BOX(&daod::ops::quantized_attention));
}

PYBIND11_MODULE(_C, module) {
  module.attr("compiler") = DAOD_COMPILER;
  module.attr("torch_version") = DAOD_TORCH_VERSION;
  module.attr("cuda_version") = DAOD_CUDA_VERSION;
  module.attr("cuda_architectures") = DAOD_CUDA_ARCHITECTURES;
  module.def("built_instruction_sets", [] { return daod::list_instruction_sets(false); });
  module.def("supported_instruction_sets", [] { return daod::list_instruction_sets(true); });
  module.def("instruction_set", [] { return daod::get_active_instruction_set().load()->name; });
  module.def("set_instruction_set", &daod::set_instruction_set, pybind11::arg("name"));
}
