#include "emulator/fiber.h"

#include <sanitizer/asan_interface.h>

#include <cstdint>

// Saves the registers that the x86-64 System V ABI preserves, and changes stacks.
extern "C" void emulator_switch_stack(void** save, void* restore);
asm(R"(
  .pushsection .text
  .type emulator_switch_stack, @function
emulator_switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace emulator {
namespace {

// Not a multiple of the page size, so that the stacks' tops fall in different cache sets.
constexpr size_t kStackBytes = (128 << 10) + 320;
constexpr int kSavedRegisters = 6;

Fiber* resumed = nullptr;

#ifdef __SANITIZE_ADDRESS__
void leaving_for(const void* stack, size_t bytes) {
  __sanitizer_start_switch_fiber(nullptr, stack, bytes);
}
void arrived_from(const void** stack, size_t* bytes) {
  __sanitizer_finish_switch_fiber(nullptr, stack, bytes);
}
#else
void leaving_for(const void*, size_t) {}
void arrived_from(const void**, size_t*) {}
#endif

}  // namespace

Fiber::Fiber() : stack_(new char[kStackBytes]) {}

void Fiber::restart(void (*entry)()) {
  char* const top = stack_.get() + kStackBytes;
  // Frames that never returned have left their red zones behind.
  if (own_pointer_)
    ASAN_UNPOISON_MEMORY_REGION(own_pointer_, top - static_cast<char*>(own_pointer_));
  entry_ = entry;
  // begin() is entered by a `ret`, with the stack aligned as after a call.
  auto* frame = reinterpret_cast<uintptr_t*>(top) - 2;
  frame[0] = reinterpret_cast<uintptr_t>(&begin);
  frame[1] = 0;
  own_pointer_ = frame - kSavedRegisters;
}

void Fiber::begin() {
  arrived_from(&resumed->caller_stack_, &resumed->caller_stack_bytes_);
  resumed->entry_();
}

void Fiber::resume() {
  resumed = this;
  leaving_for(stack_.get(), kStackBytes);
  emulator_switch_stack(&caller_pointer_, own_pointer_);
  arrived_from(nullptr, nullptr);
}

void Fiber::suspend() {
  leaving_for(caller_stack_, caller_stack_bytes_);
  emulator_switch_stack(&own_pointer_, caller_pointer_);
  arrived_from(&caller_stack_, &caller_stack_bytes_);
}

}  // namespace emulator
