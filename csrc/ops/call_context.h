#pragma once

#include <torch/csrc/stable/accelerator.h>

#include <initializer_list>
#include <span>
#include <string>

#include "ops/ops.h"

namespace daod::ops {

using torch::headeronly::ScalarType;
using Shape = std::initializer_list<int64_t>;

constexpr int64_t kAnySize = -1;  // wildcard in an expected shape

// The state of one op call. Sets the current device to that of `first_input`, validates the other
// arguments, and keeps temporary copies and scratch memory alive until the kernel is launched.
class CallContext final : public KernelContext {
 public:
  CallContext(const char* op_name, const Tensor& first_input);

  // Throws "<op_name>: <message>" if `condition` is false.
  void check_argument(bool condition, const char* message) const;
  void check_tensor(const char* name, const Tensor& tensor, ScalarType type,
                    std::span<const int64_t> shape) const;
  void check_tensor(const char* name, const Tensor& tensor, ScalarType type, Shape shape) const;
  DType get_feature_dtype(const char* name, const Tensor& tensor) const;

  // Validates an argument and returns its data in row-major order, copying it if necessary.
  template <typename T = void>
  const T* get_checked_data(const char* name, const Tensor& tensor, ScalarType type, Shape shape) {
    check_tensor(name, tensor, type, shape);
    return static_cast<const T*>(get_dense_data(tensor, false));
  }

  template <typename T = void>
  const T* get_checked_data(const char* name, const OptionalTensor& tensor, ScalarType type,
                            Shape shape) {
    return tensor ? get_checked_data<T>(name, *tensor, type, shape) : nullptr;
  }

  // Returns the data of `tensor` in row-major or channels-last order, copying it if necessary.
  const void* get_dense_data(const Tensor& tensor, bool channels_last);

  // Returns the data of `tensor` with the strides of `prototype`, a dense tensor of equal shape.
  const void* get_data_like(const Tensor& tensor, const Tensor& prototype);

  Tensor empty(std::span<const int64_t> shape, ScalarType type, bool channels_last = false) const;
  Tensor empty(Shape shape, ScalarType type, bool channels_last = false) const;
  Tensor empty_like(const Tensor& prototype) const;

  // Keeps `tensor` alive until the call ends.
  const Tensor& keep_alive(Tensor tensor);

  void* get_stream() const override;

  static std::span<const int64_t> get_shape(const Tensor& tensor);

 private:
  void* allocate(int64_t bytes) override;
  const void* copy_to_temporary(const Tensor& source, Tensor destination);
  [[noreturn]] void throw_error(const std::string& message) const;

  const char* op_name_;
  bool is_cuda_;
  int32_t device_index_;
  std::optional<torch::stable::accelerator::DeviceGuard> guard_;
  std::vector<Tensor> temporaries_;
};

inline ScalarType get_acc_type(DType dtype) {
  return dtype == DType::kDouble ? ScalarType::Double : ScalarType::Float;
}

template <typename T = void>
T* get_mutable_data(const Tensor& tensor) {
  return static_cast<T*>(tensor.mutable_data_ptr());
}

}  // namespace daod::ops
