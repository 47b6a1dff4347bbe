// The one-bit kernels of activations/jobs.h, for either back end.
#pragma once

#include "activations/jobs.h"
#include "core/tile.h"

namespace scrimp::SCRIMP_TARGET {

SCRIMP_DEVICE void run_chunk(const PackMask&, const PackMask::Job& job, Chunk chunk) {
  // Of the bit patterns. Negating makes the least one that is not zero the largest.
  uint32_t greatest = 0, negated_least = 0;
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    Tile x;
    if (job.input.bools) {
      load_integers(x, job.input.bools, block);
    } else {
      const Lookahead ahead(job.input.floats, block);
      load_floats(x, job.input.floats, block);
      const uint32_t high = tile_max([&](int i) {
        ahead.fetch(i);
        return bits_of(x.part[i]);
      });
      const uint32_t low = tile_max([&](int i) { return 0u - bits_of(x.part[i]); });
      if (high > greatest) greatest = high;
      if (low > negated_least) negated_least = low;
    }
    SCRIMP_FOR_PARTS (i) x.part[i] = bits_of(x.part[i]) != 0u ? splat(1.f) : splat(-1.f);
    store_signs(x, job.mask + block.index * kPlaneBytes);
  }
  if (job.input.bools || !is_leader()) return;
  const bool is_one_value = greatest == 0u - negated_least && greatest != 0x80000000u;
  job.constants[chunk.index] = __builtin_bit_cast(float, is_one_value ? greatest : 0x7fc00000u);
}

SCRIMP_DEVICE void run_chunk(const UnpackMask& kernel, const UnpackMask::Job& job, Chunk chunk) {
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    Tile x;
    load_signs(x, job.mask + block.index * kPlaneBytes, 0.f, kernel.constant);
    if (job.output.bools) {
      store_integers(x, job.output.bools, block);
    } else {
      store_floats(x, job.output.floats, block);
    }
  }
}

SCRIMP_DEVICE void run_chunk(const Relu&, const Relu::Job& job, Chunk chunk) {
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    const Lookahead ahead(job.input, block);
    const Loaded x(job.input, block);
    Tile y, passes;
    // As in torch, a NaN passes in both directions.
    SCRIMP_FOR_PARTS (i) {
      ahead.fetch(i);
      y.part[i] = x[i] < 0.f ? splat(0.f) : x[i];
      passes.part[i] = x[i] <= 0.f ? splat(-1.f) : splat(1.f);
    }
    store_signs(passes, job.mask + block.index * kPlaneBytes);
    store_floats(y, job.output, block);
  }
}

SCRIMP_DEVICE void run_chunk(const ApplyMask& kernel, const ApplyMask::Job& job, Chunk chunk) {
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    const Lookahead ahead(job.input, block);
    const Loaded x(job.input, block);
    Tile y;
    load_signs(y, job.mask + block.index * kPlaneBytes, 0.f, kernel.selects ? 1.f : kernel.scale);
    SCRIMP_FOR_PARTS (i) {
      ahead.fetch(i);
      y.part[i] = kernel.selects ? (y.part[i] > 0.f ? x[i] : splat(0.f)) : x[i] * y.part[i];
    }
    store_floats(y, job.output, block);
  }
}

}  // namespace scrimp::SCRIMP_TARGET
