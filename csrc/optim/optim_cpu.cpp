#include "core/cpu_tile.h"
// The tile comes first, and the entry points last.
#include "optim/streaming_cpu.h"

#include "core/cpu_kernel.h"

SCRIMP_CPU_KERNEL(PrepareStep);
SCRIMP_CPU_KERNEL(OwnerStep);
SCRIMP_CPU_KERNEL(ConvertState);
SCRIMP_CPU_KERNEL(SumSquares);
SCRIMP_CPU_KERNEL(MeanSquares);

namespace scrimp::SCRIMP_TARGET {

template <>
void run_chunks(const Step& kernel, const Step::Job& job, int64_t first, int64_t last) {
  const int64_t whole_chunks = job.size / (Step::kChunkBlocks * kBlock);
  const int64_t streamed = last < whole_chunks ? last : whole_chunks;
  if (first < streamed && is_all_fp32(job)) {
    stream_blocks(kernel.rule, job, first * Step::kChunkBlocks, streamed * Step::kChunkBlocks);
    first = streamed;
  }
  run_each_chunk(kernel, job, first, last);
}

}  // namespace scrimp::SCRIMP_TARGET
