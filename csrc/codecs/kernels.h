// The kernels of codecs/jobs.h, for either back end.
#pragma once

#include "codecs/jobs.h"
#include "codecs/stages.h"
#include "core/rounding.h"

namespace scrimp::SCRIMP_TARGET {

SCRIMP_DEVICE void run_chunk(const Encode& kernel, const Encode::Job& job, Chunk chunk) {
  // Complemented, to stay apart from the keys that round weights and state.
  const uint64_t key = derive_key(~job.key, kernel.seed);
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    const Lookahead ahead(job.input, block);
    const Loaded x(job.input, block);
    const auto input = [&](int i) {
      ahead.fetch(i);
      return x[i] * kernel.scale;
    };
    encode_tile(input, job.residual, kernel.share, job.packet, Noise(key, job.start, block), block);
  }
}

SCRIMP_DEVICE void run_chunk(const Decode&, const Decode::Job& job, Chunk chunk) {
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    // Stores retire in order, so one that misses the cache holds up the next block's spills.
    const Lookahead ahead(job.output, block);
    SCRIMP_FOR_PARTS (i) ahead.fetch(i);
    Tile x;
    decode_mean(x, job.packets, block);
    store_floats(x, job.output, block);
  }
}

SCRIMP_DEVICE void run_chunk(const DecodeAdd& kernel, const DecodeAdd::Job& job, Chunk chunk) {
  const uint64_t key = derive_key(job.key, kernel.step);
  for (int b = 0; b < chunk.block_count; ++b) {
    const Block block = chunk.block(b);
    const Lookahead ahead(job.weights, block);
    SCRIMP_FOR_PARTS (i) ahead.fetch(i);
    Tile weights, update;
    load_floats(weights, job.weights, block);
    decode_mean(update, job.packets, block);
    SCRIMP_FOR_PARTS (i) weights.part[i] = weights.part[i] * kernel.keep + update.part[i];
    store_weights(weights, kernel.stochastic, Noise(key, job.start, block), job.weights, block);
  }
}

}  // namespace scrimp::SCRIMP_TARGET
