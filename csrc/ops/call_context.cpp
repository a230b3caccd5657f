#include "ops/call_context.h"

#include <sys/mman.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <memory>
#include <stdexcept>

namespace daod::ops {
namespace {

std::string format_shape(std::span<const int64_t> shape) {
  std::string text;
  for (const int64_t size : shape) {
    text += (text.empty() ? "" : ", ") + (size == kAnySize ? "*" : std::to_string(size));
  }
  return "[" + text + "]";
}

std::vector<int64_t> compute_dense_strides(std::span<const int64_t> shape, bool channels_last) {
  std::vector<int64_t> strides(shape.size());
  int64_t stride = 1;
  const auto assign_stride = [&](size_t dim) {
    strides[dim] = stride;
    stride *= std::max<int64_t>(shape[dim], 1);
  };
  if (channels_last) {
    for (const size_t dim : {1, 3, 2, 0}) assign_stride(dim);
  } else {
    for (size_t dim = shape.size(); dim-- > 0;) assign_stride(dim);
  }
  return strides;
}

bool has_strides(const Tensor& tensor, const int64_t* strides) {
  const auto sizes = tensor.sizes();
  const auto actual_strides = tensor.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    if (sizes[dim] > 1 && actual_strides[dim] != strides[dim]) return false;
  }
  return true;
}

int32_t get_dtype_code(ScalarType type) {
  return torch::stable::detail::to<int32_t>(torch::stable::detail::from(type));
}

// The allocator mmaps each large tensor, and faulting it in 4 KB pages takes longer than the kernel
// that fills it. madvise is only a hint, so its result is ignored.
void advise_huge_pages([[maybe_unused]] const Tensor& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr size_t kHugePage = size_t{2} << 20;
  void* start = tensor.mutable_data_ptr();
  size_t bytes = tensor.numel() * tensor.element_size();
  if (bytes >= 2 * kHugePage && std::align(kHugePage, kHugePage, start, bytes) != nullptr) {
    madvise(start, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace

CallContext::CallContext(const char* op_name, const Tensor& first_input)
    : op_name_(op_name),
      is_cuda_(first_input.is_cuda()),
      device_index_(first_input.get_device_index()) {
  if (is_cuda_) guard_.emplace(device_index_);
}

void CallContext::throw_error(const std::string& message) const {
  throw std::runtime_error(std::string(op_name_) + ": " + message);
}

void CallContext::check_argument(bool condition, const char* message) const {
  if (!condition) throw_error(message);
}

std::span<const int64_t> CallContext::get_shape(const Tensor& tensor) {
  const auto sizes = tensor.sizes();
  return {sizes.data(), sizes.size()};
}

void CallContext::check_tensor(const char* name, const Tensor& tensor, ScalarType type,
                               std::span<const int64_t> shape) const {
  using torch::headeronly::toString;
  const auto matches = [](int64_t size, int64_t expected) {
    return expected == kAnySize || size == expected;
  };
  if (!std::ranges::equal(get_shape(tensor), shape, matches)) {
    throw_error(name + (" must have shape " + format_shape(shape)) + ", not " +
                format_shape(get_shape(tensor)));
  }
  if (tensor.scalar_type() != type) {
    throw_error(std::string(name) + " must be of type " + toString(type) + ", not " +
                toString(tensor.scalar_type()));
  }
  if (tensor.is_cuda() != is_cuda_ || (is_cuda_ && tensor.get_device_index() != device_index_)) {
    throw_error(std::string(name) + " must be on the same device as the other tensors");
  }
}

void CallContext::check_tensor(const char* name, const Tensor& tensor, ScalarType type,
                               Shape shape) const {
  check_tensor(name, tensor, type, std::span(shape));
}

DType CallContext::get_feature_dtype(const char* name, const Tensor& tensor) const {
  switch (tensor.scalar_type()) {
    case ScalarType::Float:
      return DType::kFloat;
    case ScalarType::Double:
      return DType::kDouble;
    case ScalarType::BFloat16:
      return DType::kBFloat16;
    case ScalarType::Half:
      return DType::kHalf;
    default:
      throw_error(std::string(name) + " must be float32, float64, bfloat16 or float16, not " +
                  torch::headeronly::toString(tensor.scalar_type()));
  }
}

const void* CallContext::get_dense_data(const Tensor& tensor, bool channels_last) {
  const auto shape = get_shape(tensor);
  if (has_strides(tensor, compute_dense_strides(shape, channels_last).data())) {
    return tensor.const_data_ptr();
  }
  return copy_to_temporary(tensor, empty(shape, tensor.scalar_type(), channels_last));
}

const void* CallContext::get_data_like(const Tensor& tensor, const Tensor& prototype) {
  if (has_strides(tensor, prototype.strides().data())) return tensor.const_data_ptr();
  return copy_to_temporary(tensor, empty_like(prototype));
}

const void* CallContext::copy_to_temporary(const Tensor& source, Tensor destination) {
  torch::stable::copy_(destination, source);
  return keep_alive(std::move(destination)).const_data_ptr();
}

Tensor CallContext::empty(std::span<const int64_t> shape, ScalarType type,
                          bool channels_last) const {
  const std::vector<int64_t> strides = compute_dense_strides(shape, channels_last);
  const int32_t device = is_cuda_ ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  AtenTensorHandle handle = nullptr;
  if (aoti_torch_empty_strided(std::ssize(shape), shape.data(), strides.data(),
                               get_dtype_code(type), device, device_index_,
                               &handle) != AOTI_TORCH_SUCCESS) {
    throw_error("out of memory for a tensor of shape " + format_shape(shape));
  }
  Tensor tensor(handle);
  if (!is_cuda_) advise_huge_pages(tensor);
  return tensor;
}

Tensor CallContext::empty_like(const Tensor& prototype) const {
  Tensor tensor = torch::stable::empty_like(prototype);
  if (!is_cuda_) advise_huge_pages(tensor);
  return tensor;
}

Tensor CallContext::empty(Shape shape, ScalarType type, bool channels_last) const {
  return empty(std::span(shape), type, channels_last);
}

const Tensor& CallContext::keep_alive(Tensor tensor) {
  return temporaries_.emplace_back(std::move(tensor));
}

void* CallContext::get_stream() const {
  return is_cuda_ ? get_backend().get_current_stream(device_index_) : nullptr;
}

void* CallContext::allocate(int64_t bytes) {
  return get_mutable_data(keep_alive(empty({bytes}, ScalarType::Byte)));
}

}  // namespace daod::ops
