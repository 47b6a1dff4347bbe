// The kernels of optim/muon_jobs.h, for either back end. The matrix products between them take
// nearly all of a step's time, so they have no common cases.
#pragma once

#include <math.h>

#include "optim/muon_jobs.h"
#include "optim/state.h"

namespace scrimp::SCRIMP_TARGET {

template <class Case>
SCRIMP_DEVICE void run_chunk(const Momentum& kernel, const Momentum::Job& job, Chunk chunk) {
  Coefficients coefficients = *job.coefficients;
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    Tile direction;
    if (coefficients.skip) {
      // The host cannot know, and will run the products anyway.
      fill(direction, 0.f);
      store_floats(direction, job.direction, block);
      continue;
    }
    Fetched fetched_gradient = fetch_floats(job.gradient, block);
    Fetched fetched_buffer = fetch_state(job.buffer, block);
    Lookahead gradient_ahead(job.gradient, block), buffer_ahead(job.buffer, block);
    Tile buffer;
    unpack_floats(direction, fetched_gradient);
    unpack_state<kAnyFormat, true>(buffer, fetched_buffer);
    SCRIMP_FOR_PARTS (i) {
      gradient_ahead.fetch(i);
      buffer_ahead.fetch(i);
      const Vec share = direction.part[i] * coefficients.grad_scale * kernel.gain;
      buffer.part[i] = buffer.part[i] * kernel.decay + share;
      direction.part[i] = kernel.nesterov ? buffer.part[i] * kernel.decay + share : buffer.part[i];
    }
    store_floats(direction, job.direction, block);
    Noise noise(coefficients.key, job.start, block);
    store_state<kAnyFormat, true>(buffer, job.buffer, noise.stream(1), block);
  }
}

template <class Case>
SCRIMP_DEVICE void run_chunk(const MatrixNorm& kernel, const MatrixNorm::Job& job, Chunk) {
  if (!is_leader()) return;
  double sum = 0;
  for (int64_t i = 0; i < kernel.chunks; ++i) sum += job.chunk_sums[i];
  *job.norm = static_cast<float>(sqrt(sum));
}

template <class Case>
SCRIMP_DEVICE void run_chunk(const Normalize& kernel, const Normalize::Job& job, Chunk chunk) {
  // A NaN norm stays one.
  const Vec norm = rounded_to(job.from.format, larger(splat(kernel.least_norm), splat(*job.norm)));
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    Tile x;
    load_floats(x, job.from, block);
    SCRIMP_FOR_PARTS (i) x.part[i] /= norm;
    store_floats(x, job.to, block);
  }
}

}  // namespace scrimp::SCRIMP_TARGET
