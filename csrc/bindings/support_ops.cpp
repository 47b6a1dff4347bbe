// The ops around an optimizer step. python/scrimp/_ops.py describes their arguments.
#include <numeric>

#include "bindings/operands.h"
#include "bindings/registry.h"
#include "bindings/rows.h"
#include "bindings/run.h"
#include "optim/jobs.h"

namespace scrimp::bindings {
namespace {

void require_possible(int64_t size) {
  if (size < 0 || size > INT64_MAX / 8) refuse("size is ", size, ", which no tensor has");
}

void convert_state(Tensor source, int64_t source_bits, Tensor target, int64_t target_bits,
                   int64_t size, bool is_signed, int64_t key) {
  require_possible(size);
  const Operands operands(source);
  const Operand from =
      operands.state(source, {"source", 0}, state_format(source_bits), size, Access::kRead);
  const Operand to =
      operands.state(target, {"target", 0}, state_format(target_bits), size, Access::kWrite);
  require_separate({from, to});
  run(operands.device(), ConvertState{is_signed}, {{from, to, static_cast<uint64_t>(key), size}});
}

// Runs a kernel that writes a sum for each chunk, and adds those up.
template <class Kernel>
void add_up(const Operands& operands, const Kernel& kernel, std::vector<typename Kernel::Job> jobs,
            const Tensor& total) {
  auto* result = static_cast<double*>(
      operands.scalar(total, {"total", 0}, ScalarType::Double, Access::kWrite));
  int64_t chunks = 0;
  for (const auto& job : jobs) chunks += chunk_count<Kernel>(job.size);
  const Tensor scratch = operands.scratch(chunks * sizeof(double));
  double* const sums = static_cast<double*>(scratch.mutable_data_ptr());
  double* next = sums;
  for (auto& job : jobs) {
    job.chunk_sums = next;
    next += chunk_count<Kernel>(job.size);
  }
  run(operands.device(), kernel, jobs);
  if (!runs_cuda_kernels(operands.device())) {
    *result = std::accumulate(sums, next, 0.0);
    return;
  }
#if SCRIMP_WITH_CUDA
  in_cuda_scope(operands.device(),
                [&](cuda::Stream stream) { cuda::launch_total(sums, chunks, result, stream); });
#endif
}

void sum_squares(Tensors inputs, Tensor total) {
  const Operands operands(total);
  std::vector<SumSquares::Job> jobs;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t size = inputs[i].numel();
    jobs.push_back({operands.floats(inputs[i], {"input", i}, size, Access::kRead), nullptr, size});
  }
  add_up(operands, SumSquares{}, std::move(jobs), total);
}

void mean_squares(Tensors packets, std::string codec, Integers sizes, bool cross_terms_only,
                  Tensor total, Integers widths, Integers first_columns, Tensors scales) {
  const Format format = codec_format(codec);
  const RowOperands matrices({format}, packets.size(), widths, first_columns, scales);
  require_count("sizes", sizes.size(), packets.size());
  const Operands operands(total);
  std::vector<MeanSquares::Job> jobs;
  for (size_t i = 0; i < packets.size(); ++i) {
    require_possible(sizes[i]);
    const RowsOperand rows = matrices.at(operands, i);
    const PacketsOperand received =
        operands.packets(packets[i], {"packet", i}, rows.fit(format), sizes[i]);
    jobs.push_back({received.packets, rows.rows, nullptr, sizes[i]});
  }
  add_up(operands, MeanSquares{cross_terms_only}, std::move(jobs), total);
}

const Registration registration{
    {"convert_state(Tensor source, int source_bits, Tensor(a!) target, int target_bits, int size, "
     "bool is_signed, int key) -> ()",
     TORCH_BOX(&convert_state)},
    {"sum_squares(Tensor[] inputs, Tensor(a!) total) -> ()", TORCH_BOX(&sum_squares)},
    {with_rows("mean_squares(Tensor[] packets, str codec, int[] sizes, bool cross_terms_only, "
               "Tensor(a!) total"),
     TORCH_BOX(&mean_squares)},
};

}  // namespace
}  // namespace scrimp::bindings
