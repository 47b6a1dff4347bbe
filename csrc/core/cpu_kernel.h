// Turns a run_chunk(), declared before this header, into an entry point of core/cpu_launch.h.
// Files that include this are compiled once for each instruction set. They must not instantiate
// the standard library, whose copies the linker would share with baseline code.
#pragma once

#include "core/chunks.h"

namespace scrimp::SCRIMP_TARGET {

// By value: copies cannot alias the arrays, so their fields stay in registers across stores.
template <class Kernel>
SCRIMP_DEVICE void run_each_chunk(const Kernel kernel, const typename Kernel::Job job,
                                  int64_t first, int64_t last) {
  for (int64_t i = first; i < last; ++i) run_chunk(kernel, job, chunk_at<Kernel>(i, job.size));
}

template <class Kernel>
void run_chunks(const Kernel& kernel, const typename Kernel::Job& job, int64_t first,
                int64_t last) {
  run_each_chunk(kernel, job, first, last);
}

}  // namespace scrimp::SCRIMP_TARGET

#define SCRIMP_CPU_KERNEL(Kernel)                                        \
  template void scrimp::SCRIMP_TARGET::run_chunks(const scrimp::Kernel&, \
                                                  const scrimp::Kernel::Job&, int64_t, int64_t)
