// Takes the place of gpu.cu in a build without CUDA.
#include <stdexcept>
#include <string>

#include "swap/gpu.h"

namespace scrimp::swap::gpu {
namespace {

[[noreturn]] void refuse() {
  throw std::runtime_error(std::string("cannot swap a GPU's tensor: ") + cuda::kHowToRebuild);
}

}  // namespace

DeviceScope::DeviceScope(int) { refuse(); }
DeviceScope::~DeviceScope() = default;

void use_device(int) { refuse(); }
Owned new_stream() { refuse(); }
Owned new_pinned(size_t) { refuse(); }
Owned new_event(Stream) { refuse(); }
bool has_passed(const Owned&) { refuse(); }
void wait_for(const Owned&) { refuse(); }
void queue_wait(Stream, const Owned&) { refuse(); }
void queue_copy_out(Stream, char*, const char*, size_t) { refuse(); }
void queue_copy_in(Stream, char*, const char*, size_t) { refuse(); }

}  // namespace scrimp::swap::gpu
