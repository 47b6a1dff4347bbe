// The two optimizer steps. python/scrimp/_ops.py describes their arguments.
#include "bindings/operands.h"
#include "bindings/registry.h"
#include "bindings/run.h"
#include "optim/jobs.h"

namespace scrimp::bindings {
namespace {

struct RuleInfo {
  const char* name;
  RuleId id;
  size_t own_hypers;
};

constexpr RuleInfo kRules[] = {{"sgd", RuleId::kSgd, 3},
                               {"adagrad", RuleId::kAdagrad, 3},
                               {"rmsprop", RuleId::kRmsprop, 4},
                               {"adam", RuleId::kAdam, 4}};

const RuleInfo& find_rule(const std::string& name) {
  std::string known;
  for (const RuleInfo& rule : kRules) {
    if (name == rule.name) return rule;
    known += std::string(" ") + rule.name;
  }
  refuse("unknown rule '", name, "'; choose from", known);
}

// What the two steps share: the rule, its hyperparameters, and each tensor's weights and state.
class RuleCall {
 public:
  struct Arguments {
    const std::string& rule;
    const std::vector<double>& hyper;
    const Tensors& weights;
    const Tensors* state[kSlots];
    int64_t state_bits;
    const Integers& keys;
    const Integers& starts;
  };

  explicit RuleCall(const Arguments& arguments)
      : operands(arguments.weights.at(0)),
        arguments_(arguments),
        scratch_(operands.scratch(arguments.weights.size() * sizeof(Coefficients))),
        coefficients_(static_cast<Coefficients*>(scratch_.mutable_data_ptr())) {
    const RuleInfo& rule = find_rule(arguments.rule);
    if (arguments.hyper.size() != kFirstOwnHyper + rule.own_hypers) {
      refuse("rule '", rule.name, "' takes ", kFirstOwnHyper + rule.own_hypers,
             " hyperparameters, but got ", arguments.hyper.size());
    }
    const size_t count = arguments.weights.size();
    for (const Tensors* slot : arguments.state) {
      if (!slot->empty()) require_count("states", slot->size(), count);
    }
    require_count("keys", arguments.keys.size(), count);
    require_count("starts", arguments.starts.size(), count);
    prepare.rule = rule.id;
    prepare.state_format = state_format(arguments.state_bits);
    for (size_t i = 0; i < arguments.hyper.size(); ++i) prepare.hyper[i].value = arguments.hyper[i];
  }

  Scalar live(const Tensor& tensor, Name name) const {
    const bool is_double = tensor.scalar_type() == ScalarType::Double;
    const ScalarType type = is_double ? ScalarType::Double : ScalarType::Float;
    return {0, operands.scalar(tensor, name, type, Access::kRead), is_double};
  }

  // Checks tensor i's weights and state, which must not share memory with the other operands.
  RuleJob add_job(size_t i, Access access, float* counter, int64_t step, const Operand& a,
                  const Operand& b = {}, const Operand& c = {}) {
    const int64_t size = arguments_.weights[i].numel();
    const Operand weights = operands.floats(arguments_.weights[i], {"weight", i}, size, access);
    Operand state[kSlots];
    for (int slot = 0; slot < kSlots; ++slot) {
      const Tensors& tensors = *arguments_.state[slot];
      if (tensors.empty()) continue;
      state[slot] =
          operands.state(tensors[i], {"state", i}, prepare.state_format, size, Access::kWrite);
    }
    require_separate({weights, state[0], state[1], state[2], a, b, c});
    const uint64_t key = arguments_.keys[i];
    prepare_jobs_.push_back({coefficients_ + i, counter, step, key});
    return {coefficients_ + i, weights, {state[0], state[1], state[2]}, arguments_.starts[i], size};
  }

  template <class Kernel>
  void launch(const Kernel& kernel, const std::vector<typename Kernel::Job>& jobs, size_t batch) {
    for (size_t j = 0; j < jobs.size(); j += batch) {
      run(operands.device(), prepare, &prepare_jobs_[j], batch);
      run(operands.device(), kernel, &jobs[j], batch);
    }
  }

  const Operands operands;
  PrepareStep prepare = {};

 private:
  const Arguments arguments_;
  // torch reuses this memory only for later work on the same stream, so it may go before the
  // kernels have run.
  const Tensor scratch_;
  Coefficients* const coefficients_;
  std::vector<PrepareStep::Job> prepare_jobs_;
};

void step(std::string rule, std::vector<double> hyper, Tensors weights, Tensors first,
          Tensors second, Tensors third, int64_t state_bits, Integers keys, Integers starts,
          Tensors gradients, Tensors counters, bool stochastic, Tensors live, Integers live_slots,
          std::optional<Tensor> grad_norm, std::optional<Tensor> loss_scale,
          std::optional<Tensor> found_inf) {
  require_count("gradients", gradients.size(), weights.size());
  require_count("step counters", counters.size(), weights.size());
  require_count("slots", live_slots.size(), live.size());
  RuleCall call({rule, hyper, weights, {&first, &second, &third}, state_bits, keys, starts});
  for (size_t i = 0; i < live.size(); ++i) {
    if (static_cast<uint64_t>(live_slots[i]) >= hyper.size()) {
      refuse("slot ", live_slots[i], " is not one of the ", hyper.size(), " hyperparameters");
    }
    call.prepare.hyper[live_slots[i]] = call.live(live[i], {"hyperparameter", i});
  }
  if (hyper[kMaxGradNorm] > 0 && !grad_norm) {
    refuse("max_grad_norm is ", hyper[kMaxGradNorm], ", so grad_norm must be given");
  }
  if (grad_norm) call.prepare.grad_norm = call.live(*grad_norm, {"grad_norm", 0});
  if (loss_scale) call.prepare.loss_scale = call.live(*loss_scale, {"loss_scale", 0});
  if (found_inf) call.prepare.found_inf = call.live(*found_inf, {"found_inf", 0});

  std::vector<Step::Job> jobs;
  jobs.reserve(weights.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    const Operand gradient =
        call.operands.floats(gradients[i], {"gradient", i}, weights[i].numel(), Access::kRead);
    auto* counter = static_cast<float*>(
        call.operands.scalar(counters[i], {"step counter", i}, ScalarType::Float, Access::kWrite));
    jobs.push_back({call.add_job(i, Access::kWrite, counter, 0, gradient), gradient});
  }
  call.launch(Step{call.prepare.rule, stochastic}, jobs,
              safe_batch_size<Step::Job>(jobs, &RuleJob::weights));
}

void owner_step(std::string rule, std::vector<double> hyper, Tensors weights, Tensors first,
                Tensors second, Tensors third, int64_t state_bits, Integers keys, Integers starts,
                Tensors gradients, std::string gradient_codec, Integers steps, Tensors residuals,
                Tensors updates, std::string update_codec, double scale, double share) {
  const Format gradient_format = codec_format(gradient_codec);
  const Format update_format = codec_format(update_codec);
  require_count("gradient packets", gradients.size(), weights.size());
  require_count("steps", steps.size(), weights.size());
  if (!residuals.empty()) require_count("residuals", residuals.size(), weights.size());
  require_count("update packets", updates.size(), weights.size());
  RuleCall call({rule, hyper, weights, {&first, &second, &third}, state_bits, keys, starts});
  if (hyper[kMaxGradNorm] > 0) {
    refuse("max_grad_norm is ", hyper[kMaxGradNorm],
           ", but the owner's step clips by `scale` alone");
  }
  call.prepare.loss_scale.value = 1 / scale;

  std::vector<OwnerStep::Job> jobs;
  for (size_t i = 0; i < weights.size(); ++i) {
    if (steps[i] < 1) refuse(Name{"step", i}, " is ", steps[i], ", but steps count from 1");
    const int64_t size = weights[i].numel();
    const PacketsOperand received =
        call.operands.packets(gradients[i], {"gradient packet", i}, gradient_format, size);
    const Operand residual = call.operands.residual(residuals, i, size);
    const Operand update =
        call.operands.packed(updates[i], {"update packet", i}, update_format, size, Access::kWrite);
    const RuleJob job =
        call.add_job(i, Access::kRead, nullptr, steps[i], received, residual, update);
    jobs.push_back({job, received.packets, residual, update});
  }
  call.launch(OwnerStep{call.prepare.rule, static_cast<float>(share)}, jobs, jobs.size());
}

std::string rule_arguments(const char* weights_type) {
  return std::string("(str rule, float[] hyper, ") + weights_type +
         " weights, Tensor(b!)[] first, Tensor(c!)[] second, Tensor(d!)[] third, int state_bits, "
         "int[] keys, int[] starts, Tensor[] gradients, ";
}

const Registration registration{
    {"step" + rule_arguments("Tensor(a!)[]") +
         "Tensor(e!)[] counters, bool stochastic, Tensor[] live, int[] live_slots, "
         "Tensor? grad_norm, Tensor? loss_scale, Tensor? found_inf) -> ()",
     TORCH_BOX(&step)},
    {"owner_step" + rule_arguments("Tensor[]") +
         "str gradient_codec, int[] steps, Tensor(e!)[] residuals, Tensor(f!)[] updates, "
         "str update_codec, float scale, float share) -> ()",
     TORCH_BOX(&owner_step)},
};

}  // namespace
}  // namespace scrimp::bindings
