// Dynamic scheduling on torch's intra-op thread pool.
#pragma once

#include <torch/csrc/stable/c/shim.h>

#include <atomic>
#include <stdexcept>

#include "common/scalar.h"

namespace daod::DAOD_BACKEND {

// A lock-free queue of the task indices 0 to count - 1.
class TaskQueue {
 public:
  explicit TaskQueue(int64_t count) : count_(count) {}

  template <typename Body>
  void process_all(const Body& body) {
    for (int64_t task = pop_task(); task < count_; task = pop_task()) body(task);
  }

 private:
  int64_t pop_task() { return next_.fetch_add(1, std::memory_order_relaxed); }

  int64_t count_;
  std::atomic<int64_t> next_{0};
};

inline int64_t get_thread_count() {
  uint32_t thread_count = 1;
  torch_get_num_threads(&thread_count);
  return thread_count;
}

// Runs worker(TaskQueue&) on up to one thread per kWorkPerThread of `work`, the approximate number
// of elements accessed. Task-to-thread assignment varies, so results must not depend on it.
template <typename Worker>
void run_workers(int64_t task_count, int64_t work, const Worker& worker) {
  constexpr int64_t kWorkPerThread = 1 << 16;
  TaskQueue queue(task_count);
  const int64_t thread_count =
      minimum(minimum(get_thread_count(), task_count), work / kWorkPerThread);
  if (thread_count <= 1) return worker(queue);

  auto job = [&] { worker(queue); };
  const auto callback = [](int64_t, int64_t, void* state) {
    (*static_cast<decltype(job)*>(state))();
  };
  if (torch_parallel_for(0, thread_count, 1, callback, &job) != AOTI_TORCH_SUCCESS) {
    throw std::runtime_error("A worker thread of a daod kernel failed, probably out of memory.");
  }
}

// Calls body(begin, end) on consecutive ranges of `grain` items that cover [0, count).
template <typename Body>
void parallel_for(int64_t count, int64_t grain_size, int64_t work_per_item, const Body& body) {
  run_workers(ceil_div(count, grain_size), count * work_per_item, [&](TaskQueue& queue) {
    queue.process_all(
        [&](int64_t task) { body(task * grain_size, minimum(count, (task + 1) * grain_size)); });
  });
}

}  // namespace daod::DAOD_BACKEND
