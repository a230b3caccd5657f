// Runs a CUDA grid on one CPU thread: blocks run sequentially, with one fiber per CUDA thread.
//
// A fiber runs until its next warp or block barrier, so execution is deterministic and barrier
// divergence is reported instead of deadlocking. ThreadSanitizer is informed of the fibers, with
// barriers as their only happens-before edges, so it detects every race within a block. This file
// is not instrumented.
#include <cuda_runtime.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>

// Null unless the thread sanitizer is loaded.
// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming)
extern "C" {
[[gnu::weak]] void __tsan_acquire(void* address);
[[gnu::weak]] void __tsan_release(void* address);
[[gnu::weak]] void* __tsan_create_fiber(unsigned flags);
[[gnu::weak]] void* __tsan_get_current_fiber();
[[gnu::weak]] void __tsan_switch_to_fiber(void* fiber, unsigned flags);
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
namespace {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMaxThreads = 1024;
constexpr size_t kStackBytes = size_t{256} << 10;
constexpr unsigned kNoSync = 1;  // a flag of __tsan_switch_to_fiber

enum class WaitReason : uint8_t { kWarp, kBlock, kExit };

struct Fiber {
  void* registers[5];  // for __builtin_setjmp, which unlike swapcontext makes no system call
  void* sanitizer;
  bool has_started;
  WaitReason wait;
  uint64_t value;
};

Fiber host;
Fiber fibers[kMaxThreads];
alignas(64) char stacks[kMaxThreads][kStackBytes];
void (*thread_body)(const void*);
const void* thread_state;
uint64_t lane_values[kWarpSize];
int vote_count;

// ThreadSanitizer synchronisation addresses. Barriers alternate between two addresses; otherwise a
// thread leaving one barrier late would be ordered after a thread that has reached the next.
char block_start, block_end, barriers[2];
unsigned barrier_count;

bool is_sanitized() {
  return &__tsan_acquire != nullptr;
}

void release(char& token) {
  if (is_sanitized()) __tsan_release(&token);
}

void acquire(char& token) {
  if (is_sanitized()) __tsan_acquire(&token);
}

[[noreturn]] void abort_with_error(const char* message) {
  std::fprintf(stderr, "CUDA emulator: %s in block (%u, %u, %u)\n", message, blockIdx.x, blockIdx.y,
               blockIdx.z);
  std::abort();
}

void run_fiber();

[[noreturn, gnu::noinline]] void resume_fiber(Fiber& fiber) {
  if (is_sanitized()) {
    if (fiber.sanitizer == nullptr) fiber.sanitizer = __tsan_create_fiber(0);
    __tsan_switch_to_fiber(fiber.sanitizer, kNoSync);
  }
  if (fiber.has_started) __builtin_longjmp(fiber.registers, 1);
  fiber.has_started = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = stacks[&fiber - fibers], .ss_flags = 0, .ss_size = kStackBytes};
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
  abort_with_error("a fiber did not start");
}

[[gnu::noinline]] void switch_fiber(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.registers) == 0) resume_fiber(to);
}

void wait_for(WaitReason wait, uint64_t value) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.wait = wait;
  fiber.value = value;
  switch_fiber(fiber, host);
}

void run_fiber() {
  while (true) {
    acquire(block_start);
    thread_body(thread_state);
    release(block_end);
    wait_for(WaitReason::kExit, 0);
  }
}

// Runs a warp to the next barrier or to its end.
void run_warp(unsigned first) {
  while (true) {
    unsigned waiting_count = 0;
    for (threadIdx.x = first; threadIdx.x < first + kWarpSize; ++threadIdx.x) {
      switch_fiber(host, fibers[threadIdx.x]);
      if (fibers[threadIdx.x].wait == WaitReason::kWarp) ++waiting_count;
    }
    if (waiting_count == 0) return;
    if (waiting_count < kWarpSize) abort_with_error("only some lanes reach a warp-wide operation");
    for (unsigned lane = 0; lane < kWarpSize; ++lane) {
      lane_values[lane] = fibers[first + lane].value;
    }
  }
}

void run_block() {
  release(block_start);
  while (true) {
    for (unsigned first = 0; first < blockDim.x; first += kWarpSize) run_warp(first);
    vote_count = 0;
    for (unsigned thread = 0; thread < blockDim.x; ++thread) {
      if (fibers[thread].wait != fibers[0].wait) {
        abort_with_error("only some threads reach a barrier");
      }
      vote_count += static_cast<int>(fibers[thread].value);
    }
    if (fibers[0].wait == WaitReason::kExit) break;
    ++barrier_count;
  }
  acquire(block_end);
}

}  // namespace

bool run_grid(dim3 grid, dim3 block, void (*thread)(const void*), const void* state) {
  if (grid.x == 0 || grid.y - 1 >= UINT16_MAX || grid.z - 1 >= UINT16_MAX) return false;
  if (block.x - 1 >= kMaxThreads) return false;
  if (block.x % kWarpSize != 0 || block.y * block.z != 1) {
    abort_with_error("blockDim must be one-dimensional and a multiple of 32");
  }
  gridDim = grid;
  blockDim = block;
  thread_body = thread;
  thread_state = state;
  host.has_started = true;
  if (is_sanitized()) host.sanitizer = __tsan_get_current_fiber();
  for (blockIdx.z = 0; blockIdx.z < grid.z; ++blockIdx.z) {
    for (blockIdx.y = 0; blockIdx.y < grid.y; ++blockIdx.y) {
      for (blockIdx.x = 0; blockIdx.x < grid.x; ++blockIdx.x) run_block();
    }
  }
  return true;
}

int sync_block(bool vote) {
  char& barrier = barriers[barrier_count % 2];
  release(barrier);
  wait_for(WaitReason::kBlock, vote ? 1 : 0);
  acquire(barrier);
  return vote_count;
}

const uint64_t* sync_warp(unsigned mask, uint64_t value) {
  if (mask != UINT32_MAX) abort_with_error("warp intrinsics require the full lane mask");
  wait_for(WaitReason::kWarp, value);
  return lane_values;
}

}  // namespace emulator
