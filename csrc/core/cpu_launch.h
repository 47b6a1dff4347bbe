// The CPU kernels' entry points, one copy for each instruction set, and the choice among them.
#pragma once

#include <string>
#include <vector>

#include "core/chunks.h"

namespace scrimp {

#define SCRIMP_DECLARE_TARGET(target)                                            \
  namespace target {                                                             \
  template <class Kernel>                                                        \
  void run_chunks(const Kernel&, const typename Kernel::Job&, int64_t, int64_t); \
  }
SCRIMP_DECLARE_TARGET(baseline)
SCRIMP_DECLARE_TARGET(avx2)
SCRIMP_DECLARE_TARGET(avx512)
#undef SCRIMP_DECLARE_TARGET

namespace cpu {

enum class InstructionSet { kBaseline, kAvx2, kAvx512 };

// Names of those that this processor runs, narrowest first. The widest is in use at the start.
std::vector<std::string> supported_instruction_sets();
InstructionSet instruction_set();
void use_instruction_set(const std::string& name);

// Runs chunks [first, last) of a job on the calling thread.
template <class Kernel>
void run_chunks(const Kernel& kernel, const typename Kernel::Job& job, int64_t first,
                int64_t last) {
#if defined(__x86_64__)
  switch (instruction_set()) {
    case InstructionSet::kAvx512: return avx512::run_chunks(kernel, job, first, last);
    case InstructionSet::kAvx2: return avx2::run_chunks(kernel, job, first, last);
    case InstructionSet::kBaseline: break;
  }
#endif
  baseline::run_chunks(kernel, job, first, last);
}

}  // namespace cpu
}  // namespace scrimp
