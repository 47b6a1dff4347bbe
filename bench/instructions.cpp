// Runs CPU kernels on one thread with AVX2, for bench/instructions.py to count their instructions.
// It prints each case's name, and calls counted() once for each, on kBlocks blocks.
#include <cstdio>
#include <deque>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "activations/jobs.h"
#include "codecs/cases.h"
#include "core/cpu_launch.h"
#include "optim/jobs.h"

using namespace scrimp;

extern "C" __attribute__((noinline)) void counted(const std::function<void()>& work) { work(); }

namespace {

constexpr int64_t kBlocks = 1000, kSize = kBlocks * kBlock;
constexpr Format kFloat32 = Format::kFloat32, kBFloat16 = Format::kBFloat16;

template <class Kernel>
void run(const Kernel& kernel, const typename Kernel::Job& job) {
  cpu::run_chunks(kernel, job, 0, chunk_count<Kernel>(job.size));
}

// The first run fills the state and the residual, which start at zero.
template <class Kernel>
void count(const std::string& name, const Kernel& kernel, const typename Kernel::Job& job) {
  std::puts(name.c_str());
  run(kernel, job);
  counted([&] { run(kernel, job); });
}

Array zeros(Format format, int64_t size = kSize) {
  static std::deque<std::vector<uint8_t>> arrays;
  return {arrays.emplace_back(array_bytes(format, size)).data(), format};
}

Array gaussian(Format format) {
  static const Array source = [] {
    const Array values = zeros(kFloat32);
    std::mt19937 generator;
    std::normal_distribution<float> normal;
    for (int64_t i = 0; i < kSize; ++i)
      reinterpret_cast<float*>(values.data)[i] = normal(generator);
    return values;
  }();
  const Array array = zeros(format);
  run(Encode{1, 1, 0}, {source, {}, array, {}, 0, 0, kSize});
  return array;
}

Packets from_ranks(Format format, int ranks) { return {gaussian(format), 0, ranks}; }

RuleJob rule_job(RuleId rule, Format weights, Format state) {
  static Coefficients coefficients;
  PrepareStep prepare = {};
  prepare.rule = rule;
  const double hyper[][kMaxHypers] = {{1e-3, 0, 0, 0, 0, 0.9},
                                      {1e-3, 0, 0, 0, 0, 0, 1e-10, 0.9},
                                      {},
                                      {1e-3, 1e-2, 1, 0, 0, 0.9, 0.999, 1e-8}};
  for (int i = 0; i < kMaxHypers; ++i) prepare.hyper[i].value = hyper[static_cast<int>(rule)][i];
  run(prepare, {&coefficients, nullptr, 2, 0});
  const Array second = rule == RuleId::kSgd ? Array{} : zeros(state);
  return {&coefficients, gaussian(weights), {zeros(state), second, {}}, 0, kSize};
}

void count_step(const std::string& name, RuleId rule, Format weights, Format state) {
  count(name, Step{rule, true}, {rule_job(rule, weights, state), gaussian(weights)});
}

void count_codec(const std::string& name, Format format, float share, RuleId rule, int ranks,
                 Rows rows = {}) {
  count("encode-" + name, Encode{1, share, 0},
        {gaussian(kFloat32), zeros(kFloat32), zeros(format), rows, 0, 0, kSize});
  count("decode-" + name, Decode{}, {from_ranks(format, 1), rows, zeros(kFloat32), kSize});
  count("decode-mean4-" + name, Decode{}, {from_ranks(format, 4), rows, zeros(kFloat32), kSize});
  count("decode-add-" + name, DecodeAdd{1, true, 0},
        {from_ranks(format, 1), {nullptr, rows.width}, gaussian(kFloat32), 0, 0, kSize});
  count("owner-step" + std::to_string(ranks) + "-" + name, OwnerStep{rule, share},
        {rule_job(rule, kFloat32, kFloat32), from_ranks(format, ranks), rows, zeros(kFloat32),
         zeros(format)});
}

}  // namespace

int main() {
  cpu::use_instruction_set("avx2");
  std::printf("%d\n", static_cast<int>(kBlocks));
  count_step("sgd-momentum", RuleId::kSgd, kFloat32, kFloat32);
  count_step("adagrad-momentum", RuleId::kAdagrad, kFloat32, kFloat32);
  count_step("adamw", RuleId::kAdam, kFloat32, kFloat32);
  count_step("adamw-16bit", RuleId::kAdam, kFloat32, kBFloat16);
  count_step("adamw-8bit", RuleId::kAdam, kFloat32, Format::kState8);
  count_step("adamw-4bit", RuleId::kAdam, kFloat32, Format::kState4);
  count_step("adamw-bf16-8bit", RuleId::kAdam, kBFloat16, Format::kState8);
  count_codec("onebit", Format::kOneBit, 1, RuleId::kAdagrad, 4);
  count_codec("rotated1", rotated_format(1), 0.1f, RuleId::kAdam, 8);
  const std::vector<float> scales(2 * column_table_length(576), 1.f);
  count_codec("balanced1", kWideBalanced, 0.1f, RuleId::kAdam, 8, {scales.data(), 576});
  const Records records = {zeros(kFloat32).data, kSize * 4, nullptr, 4};
  count("quantize4", Quantize{}, {gaussian(kFloat32), records, kSize});
  count("dequantize4", Dequantize{true, 0}, {records, zeros(kFloat32), kSize});
}
