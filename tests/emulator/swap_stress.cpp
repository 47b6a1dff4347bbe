// Several threads send, fetch and give up at random, on each of the engine's routes, under TSan.
//
// On the emulated GPU, "kernels" fill, check and spoil the memory as late as their stream allows,
// and memory is reused in stream order as torch does. So a missing event gives wrong bytes.
// usage: swap_stress DIRECTORY ROUTE
#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <list>
#include <random>
#include <thread>
#include <vector>

#include "emulator/emulator.h"
#include "emulator/streams.h"
#include "swap/engine.h"

namespace {

using namespace scrimp::swap;

constexpr int kThreads = 3, kRounds = 150, kBuffers = 4;
constexpr size_t kLongest = 2'500'000;

std::vector<char> noise(2 * kLongest);
std::atomic<int> checked = 0, wrong = 0;

struct Held {
  std::shared_ptr<Parcel> parcel;
  const char* expected;
};

class Trainer {
 public:
  Trainer(Engine& engine, bool is_gpu, int seed) : engine_(engine), random_(seed) {
    if (is_gpu) cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking);
    for (char*& buffer : buffers_) cudaMalloc(reinterpret_cast<void**>(&buffer), kLongest + kPage);
  }

  // Random work soon waits for everything, which hides these three hazards. Pinned memory only.
  void overtake() {
    const Memory from = {buffers_[0], kPage, stream_}, to = {buffers_[1], kPage, stream_};
    const auto send_noise = [&](size_t start) {
      kernel([=] { std::memcpy(from.data, &noise[start], kPage); });
      return engine_.send(from);
    };
    const auto expect = [&](Transfer& fetch, size_t start) {
      fetch.wait();
      ++checked, wrong += std::memcmp(to.data, &noise[start], kPage) != 0;
    };
    {  // A fetch overtakes the send.
      const Sent sent = send_noise(1);
      expect(*sent.parcel->fetch(0, to), 1);
    }
    {  // The source's next user overtakes a send that was let go.
      const auto parcel = send_noise(2).parcel;
      spoil(from);
      cudaStreamSynchronize(stream_);
      expect(*parcel->fetch(0, to), 2);
    }
    {  // A send into a dropped parcel's space overtakes the fetch from it.
      auto parcel = send_noise(3).parcel;
      const auto fetch = parcel->fetch(0, to);
      parcel.reset();
      send_noise(4).departure->wait();
      expect(*fetch, 3);
    }
  }

  void run() {
    for (int round = 0; round < kRounds; ++round) {
      const size_t choice = held_.empty() ? 0 : below(8);
      if (choice < 3) {
        send();
      } else if (choice < 7) {
        fetch();
      } else {
        held_.erase(std::next(held_.begin(), below(held_.size())));
      }
    }
    if (stream_) cudaStreamSynchronize(stream_);
  }

 private:
  size_t below(size_t limit) { return random_() % limit; }

  template <class Work>
  void kernel(Work work) {
    if (!stream_) return work();
    emulator::enqueue(stream_, [=] { return work(), std::string(); });
  }

  Memory allocate(size_t bytes, size_t phase) {
    char* const buffer = buffers_[below(kBuffers)];
    return {buffer + (phase - reinterpret_cast<uintptr_t>(buffer)) % kPage, bytes, stream_};
  }

  void spoil(Memory memory) {
    kernel([=] { std::memset(memory.data, -1, memory.bytes); });
  }

  void send() {
    const size_t limits[] = {2, 3 * kPage, 400'000, 400'000, kLongest};
    const Memory from = allocate(below(limits[below(std::size(limits))]), below(kPage));
    const char* const expected = &noise[below(kLongest)];
    kernel([=] { std::memcpy(from.data, expected, from.bytes); });
    Sent sent = engine_.send(from);
    if (below(5) > 0) {
      sent.departure->order_before(stream_);
      held_.push_back({sent.parcel, expected});
    }
    sent = {};
    spoil(from);
  }

  void fetch() {
    const auto held = std::next(held_.begin(), below(held_.size()));
    const size_t size = held->parcel->bytes, offset = below(2) ? 0 : below(size + 1);
    const size_t bytes = below(2) ? size - offset : below(size - offset + 1);
    const Memory to = allocate(bytes, below(2) ? held->parcel->phase() + offset : below(kPage));
    const char* const expected = held->expected + offset;
    auto transfer = held->parcel->fetch(offset, to);
    // Its space may be reused at once, by another thread too.
    if (below(3) == 0) held_.erase(held);
    if (below(5) > 0) {
      if (below(4) == 0) {
        while (!transfer->is_done()) std::this_thread::yield();
      } else {
        transfer->order_before(stream_);
      }
      kernel([=] { ++checked, wrong += std::memcmp(to.data, expected, bytes) != 0; });
    }
    transfer.reset();
    spoil(to);
  }

  Engine& engine_;
  std::mt19937 random_;
  cudaStream_t stream_ = nullptr;
  char* buffers_[kBuffers];
  std::list<Held> held_;
};

}  // namespace

int main(int, char** arguments) {
  const std::string directory = arguments[1], route = arguments[2];
  std::generate(noise.begin(), noise.end(), std::minstd_rand());
  const bool is_gpu = route.starts_with("gpu");
  const auto engine = route.ends_with("pinned")
                          ? to_pinned_memory(0, route == "gpu-whole-pinned")
                          : to_files(directory, is_gpu ? 0 : kHost, !route.ends_with("buffered"));
  if (route.ends_with("pinned")) Trainer(*engine, is_gpu, 0).overtake();
  std::vector<std::thread> threads;
  for (int seed = 0; seed < kThreads; ++seed) {
    threads.emplace_back([&, seed] { Trainer(*engine, is_gpu, seed).run(); });
  }
  for (std::thread& thread : threads) thread.join();
  std::printf("%d checked, %d wrong, %zu bytes left, %zu device waits\n", checked.load(),
              wrong.load(), engine->usage().held, emulator::device_waits());
}
