// Runs the threads of a grid, and holds them at barriers.
#include <algorithm>
#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "emulator/emulator.h"
#include "emulator/fiber.h"

// The linker defines these around every __shared__ variable.
extern "C" __attribute__((weak)) char __start_emulated_shared[], __stop_emulated_shared[];

namespace emulator {

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace {

constexpr int kWarp = 32;

enum class Status { kReady, kAtWarpBarrier, kAtBlockBarrier, kDone };

struct Thread {
  Fiber fiber;
  Status status;
  int number, line;
  uint3 index;
  uint64_t offer;
};

struct Warp {
  uint64_t offers[kWarp];
};

Order order = Order::kForward;
std::mt19937 shuffler;
std::deque<Thread> threads;
Warp warps[1024 / kWarp];
Thread* current = nullptr;
const std::function<void()>* body = nullptr;
std::string stopped_by;

std::vector<int64_t> in_order(int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  if (order == Order::kReversed) std::reverse(numbers.begin(), numbers.end());
  if (order == Order::kShuffled) std::shuffle(numbers.begin(), numbers.end(), shuffler);
  return numbers;
}

uint3 index_in(dim3 shape, int64_t number) {
  return {static_cast<unsigned>(number % shape.x),
          static_cast<unsigned>(number / shape.x % shape.y),
          static_cast<unsigned>(number / shape.x / shape.y)};
}

void wait_as(Status status, int line) {
  current->status = status;
  current->line = line;
  current->fiber.suspend();
}

void thread_main() {
  (*body)();
  wait_as(Status::kDone, 0);
}

// Frees threads [first, last) if all of them wait at one barrier of this kind.
bool release(int first, int last, Status barrier) {
  const auto begin = threads.begin() + first, end = threads.begin() + last;
  const auto is_there = [&](const Thread& t) {
    return t.status == barrier && t.line == begin->line;
  };
  if (!std::all_of(begin, end, is_there)) return false;
  for (auto thread = begin; thread != end; ++thread) {
    thread->status = Status::kReady;
    warps[thread->number / kWarp].offers[thread->number % kWarp] = thread->offer;
  }
  return true;
}

std::string describe_divergence(int count) {
  const auto place = [](const Thread& t) {
    return "thread " + std::to_string(t.number) +
           (t.status == Status::kDone ? " has exited" : " waits at line " + std::to_string(t.line));
  };
  const auto begin = threads.begin(), end = begin + count;
  const auto waiting = std::find_if(begin, end, [](auto& t) { return t.status != Status::kDone; });
  const auto from =
      waiting->status == Status::kAtWarpBarrier ? waiting - waiting->number % kWarp : begin;
  const auto other = std::find_if(from, end, [&](auto& t) { return t.line != waiting->line; });
  return "divergent barrier: " + place(*waiting) + ", but " +
         (other == end ? "its warp is not whole" : place(*other));
}

// Shared memory starts undefined. NaN makes a read before the write show.
__attribute__((no_sanitize("address"))) void spoil_shared_memory() {
  for (volatile char* byte = __start_emulated_shared; byte != __stop_emulated_shared; ++byte) {
    *byte = -1;
  }
}

void run_block(int count) {
  spoil_shared_memory();
  for (int number = 0; number < count; ++number) {
    Thread& thread = threads[number];
    thread.number = number;
    thread.index = index_in(blockDim, number);
    thread.status = Status::kReady;
    thread.fiber.restart(thread_main);
  }
  const std::vector<int64_t> lanes = in_order(kWarp);
  do {
    // A warp runs as far as it can before the next one starts: the worst case for shared memory.
    for (const int64_t warp : in_order((count + kWarp - 1) / kWarp)) {
      const int first = warp * kWarp;
      do {
        for (const int64_t lane : lanes) {
          if (first + lane >= count || threads[first + lane].status != Status::kReady) continue;
          current = &threads[first + lane];
          threadIdx = current->index;
          current->fiber.resume();
          if (!stopped_by.empty()) return;
        }
      } while (first + kWarp <= count && release(first, first + kWarp, Status::kAtWarpBarrier));
    }
  } while (release(0, count, Status::kAtBlockBarrier));
  const auto is_done = [](const Thread& t) { return t.status == Status::kDone; };
  if (!std::all_of(threads.begin(), threads.begin() + count, is_done)) {
    stopped_by = describe_divergence(count);
  }
}

}  // namespace

void set_order(Order new_order, unsigned seed) {
  order = new_order;
  shuffler.seed(seed);
}

std::string run_grid(dim3 grid, dim3 block, const std::function<void()>& thread) {
  const int count = block.x * block.y * block.z;
  if (threads.size() < static_cast<size_t>(count)) threads.resize(count);
  gridDim = grid;
  blockDim = block;
  body = &thread;
  stopped_by.clear();
  for (const int64_t number : in_order(int64_t{grid.x} * grid.y * grid.z)) {
    blockIdx = index_in(grid, number);
    run_block(count);
    if (!stopped_by.empty()) break;
  }
  current = nullptr;
  return stopped_by;
}

int lane() { return current->number % kWarp; }

void meet_block(int line) { wait_as(Status::kAtBlockBarrier, line); }

const uint64_t* meet_warp(unsigned mask, uint64_t value, int line) {
  if (mask != 0xffffffffu) fault("the emulator runs warp collectives with a full mask only");
  current->offer = value;
  wait_as(Status::kAtWarpBarrier, line);
  return warps[current->number / kWarp].offers;
}

void fault(const std::string& what) {
  if (!current) {
    std::fprintf(stderr, "%s, in host code\n", what.c_str());
    std::abort();
  }
  stopped_by = what + " in thread " + std::to_string(current->number) + " of block " +
               std::to_string(blockIdx.x);
  wait_as(Status::kDone, 0);
  __builtin_unreachable();
}

}  // namespace emulator

// Kernels are compiled with -fsanitize=alignment, which calls this for an access that is not
// aligned to its type. A GPU faults on those, a float4's 16 bytes included.
struct MismatchSite {
  const char* file;
  uint32_t line;
};

extern "C" void __ubsan_handle_type_mismatch_v1_abort(void* data, void* address) {
  const auto* site = static_cast<const MismatchSite*>(data);
  emulator::fault((address ? "misaligned address at " : "null address at ") +
                  std::string(site->file) + ":" + std::to_string(site->line));
}
