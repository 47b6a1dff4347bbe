// The kernels of optim/jobs.h that serve a step, for either back end: norms, and changes of format.
#pragma once

#include "codecs/stages.h"
#include "optim/cases.h"
#include "optim/state.h"

namespace scrimp::SCRIMP_TARGET {

template <class Case>
SCRIMP_DEVICE void run_chunk(const ConvertState& kernel, const ConvertState::Job& job,
                             Chunk chunk) {
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    Tile x;
    unpack_state(x, fetch_state(job.from, block), kernel.is_signed);
    store_state(x, job.to, kernel.is_signed, Noise(derive_key(job.key, 0), 0, block), block);
  }
}

template <class Case>
SCRIMP_DEVICE void run_chunk(const SumSquares&, const SumSquares::Job& job, Chunk chunk) {
  Tile squares;
  fill(squares, 0.f);
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    Lookahead ahead(job.input, block);
    Tile copy;
    Window x = open_floats(copy, fetch_floats(job.input, block));
    SCRIMP_FOR_PARTS (i) {
      ahead.fetch(i);
      squares.part[i] += x[i] * x[i];
    }
  }
  const float sum = tile_sum(squares, [](Vec v) { return v; });
  if (is_leader()) job.chunk_sums[chunk.index] = sum;
}

template <class Case>
SCRIMP_DEVICE void run_chunk(const MeanSquares& kernel, const MeanSquares::Job& job, Chunk chunk) {
  const float share = 1.f / static_cast<float>(job.packets.count);
  const float own = kernel.cross_terms_only ? 0.f : 1.f;
  Tile squares;
  fill(squares, 0.f);
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    Tile earlier;
    fill(earlier, 0.f);
    balanced::BlockRows rows(job.rows, block);
    for_each_packet(job.packets, block, [&](Array packet) {
      Tile terms;
      decode_tile<Case::kPacket>(packet, rows, block, share,
                                 [&](Part i, Vec term) { terms.part[i] = term; });
      if constexpr (kMayHaveColumns<Case::kPacket>) {
        balanced::scale_columns(Window(terms, Array{}, block), job.rows, block);
      }
      zero_padding(terms, block);
      // (earlier + term)^2 - earlier^2, so that no large sums have to cancel.
      SCRIMP_FOR_PARTS (i) {
        const Vec term = terms.part[i];
        squares.part[i] += term * (earlier.part[i] * 2.f + term * own);
        earlier.part[i] += term;
      }
    });
  }
  const float sum = tile_sum(squares, [](Vec v) { return v; });
  if (is_leader()) job.chunk_sums[chunk.index] = sum;
}

}  // namespace scrimp::SCRIMP_TARGET
