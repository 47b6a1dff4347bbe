// A stack and a place to resume. swapcontext() makes a system call each time, and is 50 times
// slower.
#pragma once

#include <cstddef>
#include <memory>

namespace emulator {

class Fiber {
 public:
  Fiber();

  // Forgets what the fiber was doing. The next resume() calls `entry`, which must never return.
  void restart(void (*entry)());
  // Runs the fiber until it suspends.
  void resume();
  // From inside the fiber.
  void suspend();

 private:
  static void begin();

  std::unique_ptr<char[]> stack_;
  void (*entry_)() = nullptr;
  void* own_pointer_ = nullptr;
  void* caller_pointer_ = nullptr;
  const void* caller_stack_ = nullptr;
  size_t caller_stack_bytes_ = 0;
};

}  // namespace emulator
