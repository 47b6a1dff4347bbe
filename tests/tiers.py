"""Which tests each target runs.

    make test-quick    QUICK and QUICK_EMULATED, in under two minutes on two cores
    make test          all but SLOW, so a new test is here unless it is listed below
    make test-all      everything, as CI does

A pattern is the start of a test's id after `tests/`, and `*` in it stands for any text.
test_tiers.py fails if a pattern matches nothing, or if a folder or a public name has no quick test.
"""

import functools
import re

import pytest

# Each of these takes a core for 15 seconds or more.
SLOW = (
    "bench/test_commands.py::test_convergence",
    "bench/test_commands.py::test_linux_counts_the_bytes_on_the_link",
    "bench/test_commands.py::test_methods",
    "bench/test_commands.py::test_pipelines",
    "bench/test_finetune.py",
    "bench/test_headline.py",
    "bench/test_local_steps.py",
    "distributed/test_nodes.py",
    "gpu_check/test_gpu_check.py::test_a_rehearsal",
    "packaging/test_arm.py",
)

# These are quick on the CPU. Their runs on the emulator and on a GPU are not.
QUICK = (
    "autograd/test_binomial.py",
    "autograd/test_fixed_point.py",
    "autograd/test_odeint.py",
    "bench/test_drift.py",
    "bench/test_figures.py",
    "bench/test_microbenchmark.py::test_every_op_is_checked_and_timed[float32]",
    "codecs/",
    "distributed/local/test_elastic.py::test_a_new_site",
    "distributed/local/test_elastic.py::test_refusals",
    "distributed/local/test_rounds.py",
    "distributed/test_batch_size.py::test_a_search_leaves_no_trace[{}]",
    "distributed/test_batch_size.py::test_it_keeps",
    "distributed/test_batch_size.py::test_the_rate_climbs",
    "distributed/test_checkpoints.py",
    "distributed/test_compress.py::test_a_resumed_run",
    "distributed/test_compress.py::test_the_gradients_and_what_is_pending",
    "distributed/test_double_buffer.py",
    "distributed/test_edits.py",
    "distributed/test_exchange.py",
    "distributed/test_faults.py",
    "distributed/test_forecast.py",
    "distributed/test_fsdp.py::test_checkpoints",
    "distributed/test_fsdp.py::test_with_exact_packets",
    "distributed/test_gpu_paths.py",
    "distributed/test_hazards.py",
    "distributed/test_model_parallel.py::test_dtensors_train*[{'overlap': True}",
    "distributed/test_model_parallel.py::test_pipelines_train*1F1B",
    "distributed/test_muon.py",
    "distributed/test_offload.py::test_offloaded_state_and_weights[cpu-file-{}]",
    "distributed/test_options.py",
    "distributed/test_private.py",
    "distributed/test_released_formats.py",
    "distributed/test_resharding.py::test_another_world_size",
    "distributed/test_resharding.py::test_distributed_checkpoint",
    "distributed/test_scales.py::*[sharded",
    "distributed/test_sharded.py",
    "gpu_check/test_gpu_check.py::test_a_failing",
    "integrations/test_as_stock.py::test_the_command_converts",
    "integrations/test_trainers.py::test_exact_traffic",
    "memory/fit/test_compiled.py::test_where_a_graph",
    "memory/fit/test_distributed.py",
    "memory/fit/test_loops.py::test_unusual_backwards",
    "memory/fit/test_new_shapes.py::test_a_step_that_belies",
    "memory/fit/test_planner.py",
    "memory/fit/test_private.py",
    "memory/fit/test_programs.py::*[0-",
    "memory/test_checkpoint_reruns.py",
    "memory/test_chunk_loss.py::test_no_whole_logits*this torch-llama",
    "memory/test_compress.py",
    "memory/test_gpu_branches.py",
    "memory/test_limit.py::test_it_takes_the_cheapest*[185",
    "memory/test_linear_cross_entropy.py",
    "memory/test_loading.py::test_a_model_is_built_as_usual",
    "memory/test_loading.py::test_a_run_resumes_to_the_same_bits",
    "memory/test_loading.py::test_from_pretrained_gives_transformers_model[llama-float32-whole]",
    "memory/test_offload_activations.py::test_checkpoint_passes",
    "memory/test_offload_activations.py::test_gradients_keep_their_bits",
    "memory/test_offload_weights.py::test_training_gives_the_same_bits",
    "memory/test_packing.py",
    "memory/test_quantize.py",
    "memory/test_swapper.py::test_a_tensor_comes_back",
    "methods/test_auxnet.py",
    "methods/test_interlocked",
    "methods/test_lifted.py",
    "methods/test_multilevel.py",
    "nn/test_four_bit.py",
    "nn/test_rewiring.py",
    "nn/test_sparse.py",
    "ops/*[baseline",
    "ops/test_refusals.py",
    "optim/test_backward.py",
    "optim/test_checkpoints.py",
    "optim/test_drop_in.py::test_grad_scaler",
    "optim/test_drop_in.py::test_groups_schedulers",
    "optim/test_drop_in.py::test_the_signature",
    "optim/test_extras.py::test_clipping",
    "optim/test_fsdp.py::test_it_matches_torch",
    "optim/test_kfac.py",
    "optim/test_lion_ademamix.py",
    "optim/test_listed.py",
    "optim/test_muon.py",
    "optim/test_muon_groups.py",
    "optim/test_offload.py::test_results_equal",
    "packaging/test_machine_code.py",
    "pipeline/test_budget.py::test_early_stages",
    "pipeline/test_graph.py::*[unet]",
    "pipeline/test_pairs.py::test_clipping",
    "pipeline/test_partition.py",
    "pipeline/test_schedules.py",
    "pipeline/test_search.py",
    "pipeline/test_stage.py::test_an_error",
    "pipeline/test_stage.py::test_exact_packets",
    "pipeline/test_stage.py::test_shapes_may_change",
    "support/test_ranks.py::test_calls_of_any_size",
    "test_autograd.py",
    "test_docs.py",
    "test_one_bit_functions.py",
    "test_public_names.py",
    "test_reference.py",
    "test_tiers.py",
    "test_torch_private.py",
)

# These are quick on the emulator too.
QUICK_EMULATED = (
    "distributed/test_transports.py",
    "emulator/test_planted.py::*-shuffled]",
    "test_selfcheck.py::test_each_check",
)

PATTERNS = SLOW + QUICK + QUICK_EMULATED
# Every test that was collected, before `-m` or `-k` chose among them.
COLLECTED = pytest.StashKey()


@functools.cache
def _expression(patterns):
    choices = (re.escape(pattern).replace(r"\*", ".*") for pattern in patterns)
    return re.compile(f"tests/(?:{'|'.join(choices)})")


def matches(item, patterns):
    return _expression(patterns).match(item.nodeid) is not None


def tier_of(item):
    """The mark that a test gets: "slow", "quick" or None."""
    if matches(item, SLOW):
        return "slow"
    patterns = QUICK_EMULATED if "emulated" in item.name else QUICK + QUICK_EMULATED
    return "quick" if matches(item, patterns) and not item.get_closest_marker("cuda") else None
