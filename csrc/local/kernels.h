// The kernels of local/jobs.h, for either back end. Deltas have no scales for their columns.
#pragma once

#include "codecs/stages.h"
#include "local/cases.h"
#include "optim/state.h"

namespace scrimp::SCRIMP_TARGET {

template <class Case>
SCRIMP_DEVICE void run_chunk(const EncodeDelta& kernel, const EncodeDelta::Job& job, Chunk chunk) {
  // Complemented, to stay apart from the keys that round the anchor and the momentum.
  const uint64_t key = derive_key(~job.key, kernel.seed);
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    Lookahead weights_ahead(job.weights, block), anchor_ahead(job.anchor, block);
    Fetched fetched_weights = fetch_floats(job.weights, block);
    Fetched fetched_anchor = fetch_floats(job.anchor, block);
    Fetched residual = fetch_floats(job.residual, block);
    Tile weights_copy, anchor_copy;
    Window weights = open_floats(weights_copy, fetched_weights);
    Window anchor = open_floats(anchor_copy, fetched_anchor);
    const auto delta = [&](Part i) {
      weights_ahead.fetch(i);
      anchor_ahead.fetch(i);
      return (weights[i] - rounded_to(job.weights.format, anchor[i])) * kernel.scale;
    };
    encode_tile<Case::kPacket, false>(delta, residual, kernel.share, job.packet, job.rows,
                                      Noise(key, job.start, block));
  }
}

template <class Case>
SCRIMP_DEVICE void run_chunk(const OuterStep& kernel, const OuterStep::Job& job, Chunk chunk) {
  const uint64_t key = derive_key(job.key, kernel.round);
  const bool is_late = job.sent.exists();
  Array none = {};
  Rows rows = {nullptr, job.rows.width, job.rows.first_column};
  SCRIMP_FOR_BLOCKS (b, chunk) {
    Block block = chunk.block(b);
    Noise noise(key, job.start, block);
    Lookahead anchor_ahead(job.anchor, block), weights_ahead(job.weights, block);
    Lookahead sent_ahead(job.sent, block);
    Fetched fetched_anchor = fetch_floats(job.anchor, block);
    Fetched fetched_momentum = fetch_state(job.momentum, block);
    Fetched fetched_weights = fetch_floats(is_late ? job.weights : none, block);
    Fetched fetched_sent = fetch_floats(job.sent, block);
    Tile mean, anchor_copy, momentum_copy, weights_copy, sent_copy;
    decode_mean<Case::kPacket>(mean, job.packets, rows, block);
    Window anchor = open_floats(anchor_copy, fetched_anchor);
    StateWindow<Case::kFirst, 0> momentum(momentum_copy, fetched_momentum, RuleId::kSgd);
    SCRIMP_FOR_PARTS (i) {
      anchor_ahead.fetch(i);
      weights_ahead.fetch(i);
      sent_ahead.fetch(i);
      const Vec delta = mean.part[i];
      const Vec velocity = momentum.get(i) * kernel.decay + delta;
      momentum.set(i, velocity);
      anchor.set(i, anchor[i] + (delta + velocity * kernel.decay) * kernel.lr);
    }
    momentum.close(noise.stream(0));
    if (job.anchor.format != Format::kFloat32) {
      round_stochastically(anchor_copy, job.anchor.format, noise);
    }
    close_floats(anchor, job.anchor, block);

    Window weights(weights_copy, job.weights, block);
    if (is_late) {
      if (weights.is_copy) unpack_floats(weights_copy, fetched_weights);
      Window sent = open_floats(sent_copy, fetched_sent);
      SCRIMP_FOR_PARTS (i) {
        weights.set(i, rounded_to(job.weights.format, anchor[i]) + (weights[i] - sent[i]));
      }
    } else {
      SCRIMP_FOR_PARTS (i) weights.set(i, anchor[i]);
    }
    close_floats(weights, job.weights, block);
  }
}

}  // namespace scrimp::SCRIMP_TARGET
