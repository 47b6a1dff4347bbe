#include "emulator/streams.h"

#include <algorithm>
#include <deque>
#include <list>
#include <utility>
#include <vector>

#include "emulator/emulator.h"

namespace {

// The moment when a stream has finished its first `count` items.
struct Point {
  CUstream_st* stream = nullptr;
  size_t count = 0;
};

struct Item {
  std::vector<Point> after;
  std::function<std::string()> work;
};

}  // namespace

struct CUstream_st {
  bool joins_default = false;
  std::deque<Item> waiting;
  size_t finished = 0;
  size_t polled_count = 0;
  size_t last_use = 0;

  Point end() { return {this, finished + waiting.size()}; }
};

struct CUevent_st {
  Point recorded;
};

namespace emulator {
namespace {

// Never freed: events and other streams' items point into destroyed streams.
std::list<CUstream_st>& all_streams() {
  static auto* streams = new std::list<CUstream_st>(1);
  return *streams;
}

std::string fault_text;
bool has_fault = false;
size_t uses = 0, whole_device_waits = 0;

CUstream_st* resolve(cudaStream_t stream) {
  return !stream || stream == cudaStreamLegacy ? &all_streams().front() : stream;
}

bool has_passed(Point point) { return !point.stream || point.stream->finished >= point.count; }

void run_until(Point point) {
  while (!has_passed(point)) {
    const Item item = std::move(point.stream->waiting.front());
    point.stream->waiting.pop_front();
    for (const Point earlier : item.after) run_until(earlier);
    if (item.work && !has_fault) {
      const std::string text = item.work();
      if (!text.empty()) fault_text = text, has_fault = true;
    }
    ++point.stream->finished;
  }
}

// A real fault ends the context. Here it is reported once, so that other tests can go on.
cudaError_t wait_for(Point point) {
  run_until(point);
  return std::exchange(has_fault, false) ? cudaErrorLaunchFailure : cudaSuccess;
}

// The first poll of unfinished work says "not ready". The next runs it, so polling loops end.
cudaError_t poll(Point point) {
  if (has_passed(point) || point.stream->polled_count >= point.count) return wait_for(point);
  point.stream->polled_count = point.count;
  return cudaErrorNotReady;
}

Point push(cudaStream_t handle, Item item) {
  CUstream_st* const stream = resolve(handle);
  CUstream_st* const legacy = resolve(nullptr);
  // The legacy default stream and the streams made without cudaStreamNonBlocking wait for each
  // other.
  if (stream->joins_default) item.after.push_back(legacy->end());
  for (CUstream_st& other : all_streams()) {
    if (stream == legacy && other.joins_default) item.after.push_back(other.end());
  }
  stream->last_use = ++uses;
  stream->waiting.push_back(std::move(item));
  return stream->end();
}

}  // namespace

std::unique_lock<std::recursive_mutex> lock_runtime() {
  static std::recursive_mutex mutex;
  return std::unique_lock(mutex);
}

void enqueue(cudaStream_t stream, std::function<std::string()> work) {
  const auto lock = lock_runtime();
  push(stream, {{}, std::move(work)});
}

size_t device_waits() {
  const auto lock = lock_runtime();
  return whole_device_waits;
}

const std::string& last_fault() { return fault_text; }

}  // namespace emulator

using namespace emulator;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const auto lock = lock_runtime();
  *stream = &all_streams().emplace_back();
  (*stream)->joins_default = !(flags & cudaStreamNonBlocking);
  return cudaSuccess;
}

// Work that is already queued still runs.
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto lock = lock_runtime();
  return wait_for(resolve(stream)->end());
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto lock = lock_runtime();
  return poll(resolve(stream)->end());
}

// It waits for the record that is the latest now. Recording the event again changes nothing.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const auto lock = lock_runtime();
  push(stream, {{event->recorded}, nullptr});
  return cudaSuccess;
}

// The stream whose work was queued last goes first, which is the order least likely to be assumed.
cudaError_t cudaDeviceSynchronize() {
  const auto lock = lock_runtime();
  ++whole_device_waits;
  std::vector<CUstream_st*> streams;
  for (CUstream_st& stream : all_streams()) streams.push_back(&stream);
  std::sort(streams.begin(), streams.end(),
            [](auto* a, auto* b) { return a->last_use > b->last_use; });
  for (CUstream_st* stream : streams) run_until(stream->end());
  return wait_for({});
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lock_runtime();
  event->recorded = push(stream, {});
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto lock = lock_runtime();
  return wait_for(event->recorded);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = lock_runtime();
  return poll(event->recorded);
}
