#include "core/cpu_launch.h"

#include <algorithm>
#include <atomic>
#include <stdexcept>

namespace scrimp::cpu {
namespace {

std::atomic<InstructionSet>& in_use() {
  static std::atomic<InstructionSet> chosen{
      static_cast<InstructionSet>(supported_instruction_sets().size() - 1)};
  return chosen;
}

}  // namespace

std::vector<std::string> supported_instruction_sets() {
  std::vector<std::string> names = {"baseline"};
#if defined(__x86_64__)
  // Every processor with AVX2 has F16C and POPCNT, which that build also uses.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return names;
  names.push_back("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    names.push_back("avx512");
  }
#endif
  return names;
}

InstructionSet instruction_set() { return in_use().load(std::memory_order_relaxed); }

void use_instruction_set(const std::string& name) {
  const std::vector<std::string> names = supported_instruction_sets();
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) {
    std::string message = "this processor cannot run instruction set '" + name + "'; choose from";
    for (const std::string& known : names) message += " " + known;
    throw std::invalid_argument(message);
  }
  in_use() = static_cast<InstructionSet>(found - names.begin());
}

}  // namespace scrimp::cpu
