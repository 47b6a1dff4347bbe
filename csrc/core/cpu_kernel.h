// Turns a run_chunk(), declared before this header, into an entry point of core/cpu_launch.h.
// Files that include this are compiled once for each instruction set. They must not instantiate
// the standard library, whose copies the linker would share with baseline code.
#pragma once

#include "core/chunks.h"

namespace scrimp::SCRIMP_TARGET {

template <class Kernel>
void run_chunks(const Kernel& shared_kernel, const typename Kernel::Job& shared_job, int64_t first,
                int64_t last) {
  // Copies cannot alias the arrays, so their fields stay in registers across stores.
  const Kernel kernel = shared_kernel;
  const typename Kernel::Job job = shared_job;
  for (int64_t i = first; i < last; ++i) run_chunk(kernel, job, chunk_at<Kernel>(i, job.size));
}

}  // namespace scrimp::SCRIMP_TARGET

#define SCRIMP_CPU_KERNEL(Kernel)                                        \
  template void scrimp::SCRIMP_TARGET::run_chunks(const scrimp::Kernel&, \
                                                  const scrimp::Kernel::Job&, int64_t, int64_t)
