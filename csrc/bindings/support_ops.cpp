// The ops around an optimizer step. python/scrimp/_ops.py describes their arguments.
#include <numeric>

#include "bindings/operands.h"
#include "bindings/registry.h"
#include "bindings/run.h"
#include "optim/jobs.h"

namespace scrimp::bindings {
namespace {

void convert_state(Tensor source, int64_t source_bits, Tensor target, int64_t target_bits,
                   int64_t size, bool is_signed, int64_t key) {
  if (size < 0 || size > INT64_MAX / 8) refuse("size is ", size, ", which no tensor has");
  const Operands operands(source);
  const Operand from =
      operands.state(source, {"source", 0}, state_format(source_bits), size, Access::kRead);
  const Operand to =
      operands.state(target, {"target", 0}, state_format(target_bits), size, Access::kWrite);
  require_separate({from, to});
  run(operands.device(), ConvertState{is_signed}, {{from, to, static_cast<uint64_t>(key), size}});
}

void sum_squares(Tensors inputs, Tensor total) {
  const Operands operands(total);
  auto* result = static_cast<double*>(
      operands.scalar(total, {"total", 0}, ScalarType::Double, Access::kWrite));
  int64_t chunks = 0;
  for (const Tensor& input : inputs) chunks += chunk_count<SumSquares>(input.numel());
  const Tensor scratch = operands.scratch(chunks * sizeof(double));
  double* const sums = static_cast<double*>(scratch.mutable_data_ptr());

  std::vector<SumSquares::Job> jobs;
  double* next = sums;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t size = inputs[i].numel();
    jobs.push_back({operands.floats(inputs[i], {"input", i}, size, Access::kRead), next, size});
    next += chunk_count<SumSquares>(size);
  }
  run(operands.device(), SumSquares{}, jobs);
  if (!runs_cuda_kernels(operands.device())) {
    *result = std::accumulate(sums, next, 0.0);
    return;
  }
#if SCRIMP_WITH_CUDA
  in_cuda_scope(operands.device(),
                [&](cuda::Stream stream) { cuda::launch_total(sums, chunks, result, stream); });
#endif
}

const Registration registration{
    {"convert_state(Tensor source, int source_bits, Tensor(a!) target, int target_bits, int size, "
     "bool is_signed, int key) -> ()",
     TORCH_BOX(&convert_state)},
    {"sum_squares(Tensor[] inputs, Tensor(a!) total) -> ()", TORCH_BOX(&sum_squares)},
};

}  // namespace
}  // namespace scrimp::bindings
