#include "planner/eviction.h"

#include <algorithm>

namespace scrimp::planner {
namespace {

constexpr std::size_t kLongestWalk = 64;
// A swap leaves the backward every choice. Where one is possible, a replay or the packed values may
// take only this share of the spare room, since nothing yet tells how much the backward needs.
constexpr double kCommittedShare = 1.0 / 16;

struct Option {
  double price;  // Seconds for each byte freed.
  Form form;
  Bytes committed;  // The memory that it obliges the backward to find.
};

void add_stored_forms(const Candidate& value, const Rates& rates, Bytes window, Bytes stored_bytes,
                      std::vector<Option>& options) {
  for (const auto& [form, left] : value.sizes) {
    // Nothing is replayed from a lossy copy, so what a replay reads needs another source.
    const bool strands_a_replay = form == kLossy && value.is_read && !value.is_replayable;
    if (left >= value.freed || strands_a_replay) continue;
    const Stash stash = rates.price(form, value.bytes, left, window);
    // A step that is short of memory waits for its copies.
    const double waiting = static_cast<double>(value.bytes) * rates.transfer_seconds_per_byte;
    const double seconds =
        stash.store_seconds + stash.load_seconds + (form == kSwapped ? waiting : 0);
    options.push_back(
        {seconds / static_cast<double>(value.freed - left), form, left ? left + stored_bytes : 0});
  }
}

}  // namespace

std::optional<std::pair<int, Form>> EvictionQueue::pop(const RunningForward& forward, Bytes window,
                                                       Bytes spare, Bytes stored_bytes) {
  const double most_committed = std::max(0.0, kCommittedShare * static_cast<double>(spare));
  while (!offers_.empty()) {
    const auto [quoted, index] = offers_.top();
    offers_.pop();
    const Candidate value = forward.value(index);
    if (value.freed == 0) continue;

    std::vector<Option> options;
    Merger replays;
    if (value.is_replayable) {
      replays = merger(forward, index, value.op);
      const auto [seconds, bytes] = replays.total;
      options.push_back({seconds / static_cast<double>(value.freed), kAbsent, bytes});
    }
    if (!value.is_stored) add_stored_forms(value, rates_, window, stored_bytes, options);
    if (std::ranges::count(options, kSwapped, &Option::form) || (value.is_stored && window)) {
      std::erase_if(options, [&](const Option& option) {
        return static_cast<double>(option.committed) > most_committed;
      });
    }
    if (options.empty()) continue;

    const Option best = std::ranges::min(options, {}, &Option::price);
    if (best.price > quoted) {
      offers_.emplace(best.price, index);
      continue;
    }
    if (best.form == kAbsent) {
      merge(replays, value.op);
    } else {
      offer(index);  // It may yet be dropped altogether.
    }
    return std::pair(index, best.form);
  }
  return std::nullopt;
}

EvictionQueue::Merger EvictionQueue::merger(const RunningForward& forward, int value, int op) {
  Merger result;
  for (int reader : readers_[value]) result.groups.insert(group_of(reader));
  std::vector<int> waiting{op};
  while (!waiting.empty() && result.ops.size() < kLongestWalk) {
    const int next = waiting.back();
    waiting.pop_back();
    if (parents_.contains(next)) {
      result.groups.insert(group_of(next));
    } else if (!result.ops.contains(next)) {
      Replay replay = forward.op(next);
      result.total.seconds += kReplaySeconds + replay.seconds;
      result.total.bytes += replay.bytes;
      result.ops[next] = std::move(replay.inputs);
      waiting.insert(waiting.end(), replay.needs.begin(), replay.needs.end());
    }
  }
  double joined_seconds = 0;
  for (int group : result.groups) {
    joined_seconds += groups_.at(group).seconds;
    result.total.bytes += groups_.at(group).bytes;
  }
  result.total.seconds += joined_seconds;
  return result;
}

void EvictionQueue::merge(const Merger& merger, int root) {
  for (int group : merger.groups) {
    groups_.erase(group);
    parents_[group] = root;
  }
  for (const auto& [op, inputs] : merger.ops) {
    parents_[op] = root;
    for (int input : inputs) readers_[input].push_back(op);
  }
  parents_[root] = root;
  groups_[root] = merger.total;
}

int EvictionQueue::group_of(int op) {
  for (int parent = parents_.at(op); parent != op; parent = parents_.at(op)) {
    parents_[op] = parents_.at(parent);
    op = parent;
  }
  return op;
}

}  // namespace scrimp::planner
