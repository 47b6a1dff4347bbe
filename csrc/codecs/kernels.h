// The kernels of codecs/jobs.h, for either back end.
#pragma once

#include "codecs/cases.h"
#include "codecs/stages.h"
#include "core/rounding.h"

namespace scrimp::SCRIMP_TARGET {

template <class Case>
SCRIMP_DEVICE void run_chunk(const Encode& kernel, const Encode::Job& job, Chunk chunk) {
  // Complemented, to stay apart from the keys that round weights and state.
  const uint64_t key = derive_key(~job.key, kernel.seed);
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    Lookahead ahead(job.input, block);
    Fetched fetched = fetch_floats(job.input, block), residual = fetch_floats(job.residual, block);
    Tile copy;
    Window x = open_floats(copy, fetched);
    const auto input = [&](Part i) {
      ahead.fetch(i);
      return x[i] * kernel.scale;
    };
    encode_tile<Case::kPacket, kMayHaveColumns<Case::kPacket>>(
        input, residual, kernel.share, job.packet, job.rows, Noise(key, job.start, block));
  }
}

template <class Case>
SCRIMP_DEVICE void run_chunk(const Decode&, const Decode::Job& job, Chunk chunk) {
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    // Stores retire in order, so one that misses the cache holds up the next block's spills.
    Lookahead ahead(job.output, block);
    SCRIMP_FOR_PARTS (i) ahead.fetch(i);
    Tile copy;
    Window output(copy, job.output, block);
    decode_mean<Case::kPacket>(output, job.packets, job.rows, block);
    close_floats(output, job.output, block);
  }
}

template <class Case>
SCRIMP_DEVICE void run_chunk(const DecodeAdd& kernel, const DecodeAdd::Job& job, Chunk chunk) {
  const uint64_t key = derive_key(job.key, kernel.step);
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    Lookahead ahead(job.weights, block);
    Fetched fetched = fetch_floats(job.weights, block);
    Tile copy, update;
    decode_mean<Case::kPacket>(update, job.packets, job.rows, block);
    Window weights = open_floats(copy, fetched);
    SCRIMP_FOR_PARTS (i) {
      ahead.fetch(i);
      weights.set(i, weights[i] * kernel.keep + update.part[i]);
    }
    close_weights(weights, kernel.stochastic, Noise(key, job.start, block), job.weights, block);
  }
}

template <class Case>
SCRIMP_DEVICE void run_chunk(const ColumnSquares&, const ColumnSquares::Job& job, Chunk chunk) {
  const int width = job.rows.width;
  const auto for_each_block = [&](auto visit) {
    SCRIMP_NO_UNROLL
    for (int column = 0; column < width; column += kBlock) {
      visit(Block{column / kBlock, width - column < kBlock ? width - column : kBlock}, column);
    }
  };
  SCRIMP_FOR_BLOCKS (b, chunk) {
    const int64_t group = chunk.first_block + b, groups = job.size / kBlock;
    const int64_t first = group * job.row_count / groups,
                  end = (group + 1) * job.row_count / groups;
    Array sums = {reinterpret_cast<uint8_t*>(job.sums + group * width), Format::kFloat32};
    Tile x, other;
    fill(x, 0.f);
    for_each_block([&](Block block, int) { store_floats(x, sums, block); });
    int taken = 0;
    SCRIMP_NO_UNROLL
    for (int64_t r = first;
         r < end && r - first < ColumnSquares::kRowsSearched && taken < ColumnSquares::kRowsTaken;
         ++r) {
      Array row = {job.input.data + r * width * float_bytes(job.input.format), job.input.format};
      TileSum sum;
      for_each_block([&](Block block, int column) {
        load_floats(x, row, block);
        Window inverses = balanced::open_columns(other, job.rows, column, true);
        SCRIMP_FOR_PARTS (i) {
          const Vec scaled = x.part[i] * inverses[i];
          sum.add(i, scaled * scaled);
        }
      });
      const float squares = sum.total();
      if (!(squares >= FLT_MIN && is_finite(squares))) continue;
      const float weight = job.rows.scales ? 1.f / squares : 1.f;
      for_each_block([&](Block block, int) {
        load_floats(x, row, block);
        load_floats(other, sums, block);
        SCRIMP_FOR_PARTS (i) other.part[i] += x.part[i] * weight * x.part[i];
        store_floats(other, sums, block);
      });
      ++taken;
    }
  }
}

}  // namespace scrimp::SCRIMP_TARGET
