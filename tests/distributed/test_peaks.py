"""Building, saving and loading stay under a step's peak of resident memory. Linux is the judge."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import scrimp
from bench.memory.peak import Baseline
from scrimp import memory
from scrimp._pages import trim_heap
from scrimp.distributed import ShardedOptimizer, merge_state_dicts
from scrimp.distributed._checkpoint import rank_state
from scrimp.integrations import _glue, _lean, _rank_files
from tests.distributed.helpers import new_params, sharded, train
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal, assert_same_tree


class Phases(dict):
    """Each phase's peak, above what the process held at first."""

    def __init__(self):
        self._baseline = Baseline(torch.device("cpu"))

    def end(self, name):
        self[name] = max(self.get(name, 0), self._baseline.rise())
        self._baseline.forget_peak()

    def start_afresh(self):
        """Otherwise the next phase would begin with the step's freed gradients still resident."""
        trim_heap()
        self._baseline.forget_peak()


def _assert_under_the_step(phases):
    # Each phase starts from what the last one left, and pages in some code before it frees any.
    assert all(peak < 1.01 * phases["step"] for peak in phases.values()), str(phases)


def _loop(_, folder, is_resuming):
    # 96 MiB, which is several times what the heap may keep between two trims.
    params = [torch.randn(512, 1024, requires_grad=True) for _ in range(48)]
    phases, stem = Phases(), f"{folder}/optimizer"
    if dist.get_world_size() > 1:
        optimizer = ShardedOptimizer(params, scrimp.optim.AdamW, double_buffer=True)
    else:
        optimizer = scrimp.optim.AdamW(params)
    phases.end("build")
    sum(param.square().sum() for param in params).backward()
    optimizer.step()
    _glue.flush([optimizer])
    phases.end("step")
    optimizer.zero_grad()
    phases.start_afresh()
    if not is_resuming:
        _rank_files.write(optimizer, stem)
        phases.end("save a part")
        full = optimizer.full_state_dict(folder)
        if dist.get_rank() == 0:
            memory.save(full, folder / "full")
        dist.barrier()
        phases.end("save the full state")
    optimizer.load_state_dict(torch.load(folder / "full", mmap=True))
    phases.end("load the full state")
    with _rank_files.following_notes(optimizer, lambda: stem):
        optimizer.load_state_dict({"scrimp_rank_files": {"format_version": 1, "world_size": 2}})
    phases.end("load the ranks' files")
    return dict(phases)


def test_a_loop_s_peak_is_its_step(tmp_path):
    for ranks in (2, 1):
        for phases in on_ranks(_loop, ranks, tmp_path, ranks == 1):
            _assert_under_the_step(phases)


def _as_under_torchrun():
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")


def _under_trainer(_, folder, is_offloaded):
    import transformers

    _as_under_torchrun()
    rank = dist.get_rank()
    options = {"offload": folder} if is_offloaded else {"state_bits": 8}
    if is_offloaded:
        dist.destroy_process_group()
        del os.environ["LOCAL_RANK"]

    class Watch(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            phases.end("start")

        def on_step_end(self, *_, **__):
            phases.end("step")

        def on_save(self, *_, **__):
            phases.end("save")

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 10}
    config = transformers.LlamaConfig(vocab_size=64, num_attention_heads=2, **sizes)
    model = transformers.LlamaForCausalLM(config)
    model = memory.offload_weights(model, folder) if is_offloaded else model
    settings = transformers.TrainingArguments(
        str(folder), max_steps=2, save_steps=1, use_cpu=True, per_device_train_batch_size=1
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (4, 64))]
    trainer = scrimp.integrations.Trainer(
        model, settings, train_dataset=rows, callbacks=[Watch()], optimizer_options=options
    )
    phases = Phases()
    trainer.train()
    phases.end("end")
    expected = model.state_dict()
    torch.save(expected, folder / f"expected{rank}")
    del expected
    Baseline(torch.device("cpu"))  # That copy is not the trainer's.
    trainer.train(str(folder / "checkpoint-1"))
    assert_equal(model.state_dict(), torch.load(folder / f"expected{rank}"))
    if is_offloaded:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    return {name: peak / (4 * model.num_parameters()) for name, peak in phases.items()}


@pytest.mark.preloads("transformers.trainer")
def test_trainer_s_peak_is_its_step(tmp_path):
    for phases in on_ranks(_under_trainer, 2, tmp_path, False, fresh=True):
        _assert_under_the_step(phases)
        # Gradients, residuals and state come to 2.8 times the weights. DDP's buckets would add 1.
        assert phases["step"] < 3.7


@pytest.mark.preloads("transformers.trainer")
def test_trainer_saves_and_resumes_an_offloaded_run_in_pieces(tmp_path):
    [phases] = on_ranks(_under_trainer, 1, tmp_path, True, fresh=True)
    # The state alone is twice the weights.
    assert max(phases.values()) < 1.2, phases
    assert (tmp_path / "checkpoint-1/model.safetensors.index.json").exists()


def _wrapped(_, folder):
    import transformers

    _as_under_torchrun()
    torch.manual_seed(dist.get_rank())
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))
    model(torch.randn(8, 4))
    model[0].bias.requires_grad_(False)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    settings = transformers.TrainingArguments(str(folder), use_cpu=True)
    _lean.prepare_for_attaching(transformers.Trainer(model, settings).accelerator, model)
    assert [param.requires_grad for param in model.parameters()] == [True, False, True, True]
    return before, model.state_dict()


@pytest.mark.preloads("transformers.trainer")
def test_the_wrapper_gives_all_the_first_rank_s_weights_and_buffers(tmp_path):
    (first, _), (_, second) = on_ranks(_wrapped, 2, tmp_path, fresh=True)
    assert_equal(second, first)


def _with_a_directory(_, folder):
    params = [torch.randn(3, 64, 8, 8).to(memory_format=torch.channels_last).requires_grad_()]
    optimizer = ShardedOptimizer(params, scrimp.optim.AdamW)
    params[0].grad = torch.randn_like(params[0])
    optimizer.step()
    with pytest.raises((OSError, RuntimeError), match="nowhere"):
        optimizer.full_state_dict(folder / "nowhere" if dist.get_rank() else folder)
    return optimizer.state_dict(), optimizer.full_state_dict(), optimizer.full_state_dict(folder)


def test_a_directory_changes_no_value(tmp_path):
    parts, (expected, _), mapped = zip(*on_ranks(_with_a_directory, 2, tmp_path), strict=True)
    for full in (*mapped, merge_state_dicts(parts, tmp_path)):
        assert_same_tree(full, expected)


def _interrupted(_):
    params, others = new_params(), new_params()
    optimizer, other = sharded(params), sharded(others)
    train(optimizer, params, [0])
    train(other, others, [0])
    saved = optimizer.state_dict()
    with (
        mock.patch.object(rank_state, "trim_heap", side_effect=[None, KeyboardInterrupt]),
        pytest.raises(KeyboardInterrupt),
    ):
        optimizer.load_state_dict(saved)
    for call in (optimizer.step, optimizer.state_dict):
        with pytest.raises(RuntimeError, match="load the checkpoint again"):
            call()
    optimizer.load_state_dict(saved)
    assert_equal(train(optimizer, params, [1]), train(other, others, [1]))


def test_an_interrupted_load_has_to_be_done_again():
    on_ranks(_interrupted, 1)
