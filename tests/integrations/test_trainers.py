"""Each trainer on two ranks that stand for two machines with no disk in common."""

import contextlib
import importlib
import os
import re
import socket
import struct
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import scrimp
from scrimp.codecs import Exact
from scrimp.distributed import ShardedOptimizer
from tests.support.backends import ROOT
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

pytestmark = pytest.mark.preloads(
    "transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "lightning"
)

# The fields notsent_bytes, bytes_sent and bytes_retrans of Linux's tcp_info.
_TCP_INFO = struct.Struct("144xI52xQQ")


def tcp_bytes_sent():
    """All that this process has written to its sockets. Acknowledged bytes would lag behind."""
    total = 0
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith("socket:"):
                with socket.fromfd(int(link.name), socket.AF_INET, socket.SOCK_STREAM) as twin:
                    facts = twin.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 256)
                waiting, sent, sent_again = _TCP_INFO.unpack_from(facts)
                total += waiting + sent - sent_again
    return total


def as_a_machine_of_its_own():
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, GROUP_RANK=rank, LOCAL_RANK="0", WORLD_SIZE="2")
    os.environ.update(LOCAL_WORLD_SIZE="1", TORCHELASTIC_RUN_ID="test", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    sys.path.insert(0, str(ROOT / "examples"))


def move_to_own_disk(folder):
    """Lightning gives every rank the first one's path, which on real machines is another disk."""
    dist.barrier()
    folder.mkdir(parents=True, exist_ok=True)
    first = Path(str(folder).replace("machine1", "machine0"))
    for file in first.glob("*.ckpt.*rank1*") if dist.get_rank() == 1 else ():
        file.rename(folder / file.name)
    dist.barrier()


def run_the_example(name, folder):
    example, steps, plans = importlib.import_module(name), [], []

    def counted_step(optimizer, *arguments, **options):
        result = plain_step(optimizer, *arguments, **options)
        steps.append((tcp_bytes_sent(), float(optimizer.grad_norm)))
        return result

    def noted_fit(*arguments):
        plans.append(plain_fit(*arguments))
        return plans[-1]

    plain_step, plain_fit = ShardedOptimizer.step, scrimp.memory.fit
    with (
        mock.patch.object(ShardedOptimizer, "step", counted_step),
        mock.patch.object(scrimp.memory, "fit", noted_fit),
    ):
        whole = example.train(folder, False)
        count = len(steps)
        move_to_own_disk(folder)
        resumed = example.train(folder, True)
    assert len(steps) == count * 3 // 2
    assert_equal(resumed.state_dict(), whole.state_dict())
    assert re.search(r"total +\S+ \w*B +\d", plans[0].report()), "nothing was recomputed"
    # Between two steps of one epoch. DDP would send 4 bytes a parameter.
    assert 0 < steps[2][0] - steps[1][0] < sum(p.numel() for p in whole.parameters()) * 4 / 15
    assert steps[0][1] > 1
    return whole.state_dict()


def with_and_without(build_and_train):
    """With lossless traffic, it must give what the trainer gives with DDP and its clipping."""
    ours, theirs = build_and_train(True), build_and_train(False)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-6)


def sgd(model, is_ours):
    if is_ours:
        return ShardedOptimizer(
            model.parameters(), scrimp.optim.SGD, codec=Exact(), lr=0.5, momentum=0.9
        )
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def check_trainer(folder):
    import tiny_gpt
    import transformers

    folder = folder.parents[1] / "shared"

    def train(is_ours, resume=None, **options):
        options = {
            "max_steps": 3,
            "max_grad_norm": 0.1,
            "logging_steps": 1,
            "save_steps": 2,
        } | options
        arguments = transformers.TrainingArguments(str(folder), use_cpu=True, **options)
        model, kind = tiny_gpt.model(), (scrimp.integrations if is_ours else transformers).Trainer
        optimizers = sgd(model, is_ours), None
        trainer = kind(model, arguments, train_dataset=tiny_gpt.rows(), optimizers=optimizers)
        trainer.train(resume)
        dist.barrier()
        return model.state_dict(), [log["grad_norm"] for log in trainer.state.log_history[:3]]

    with_and_without(train)
    with_and_without(lambda is_ours: train(is_ours, str(folder / "checkpoint-2")))
    train(True)
    (folder / f"checkpoint-2/optimizer.rank{dist.get_rank()}-of-2").unlink()
    with pytest.raises(FileNotFoundError, match=r"saved by 2 ranks.*optimizer.rank"):
        train(True, str(folder / "checkpoint-2"))
    with pytest.raises(ValueError, match="optim="):
        arguments = transformers.TrainingArguments(str(folder), use_cpu=True, optim="sgd")
        scrimp.integrations.Trainer(tiny_gpt.model(), arguments)


def check_accelerate(_):
    import accelerate
    import tiny_gpt

    def train(is_ours):
        accelerator = (scrimp.integrations if is_ours else accelerate).Accelerator(cpu=True)
        model, norms = tiny_gpt.model(), []
        optimizer = accelerator.prepare(sgd(model, is_ours))
        wrapper = accelerator.prepare(model)
        for row in tiny_gpt.rows()[dist.get_rank() : 6 : 2]:
            accelerator.backward(wrapper(**{key: value[None] for key, value in row.items()}).loss)
            if len(norms) < 2:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), norms

    with_and_without(train)
    accelerator, model = scrimp.integrations.Accelerator(cpu=True), torch.nn.Linear(2, 2)
    with pytest.raises(TypeError, match=r"use scrimp\.distributed\.ShardedOptimizer"):
        accelerator.prepare(sgd(model, False))
    accelerator.prepare(sgd(model, True))
    with pytest.raises(ValueError, match="whole groups"):
        accelerator.clip_grad_norm_(model.weight, 1.0)
    with pytest.raises(ValueError, match="norm_type=1"):
        accelerator.clip_grad_norm_(model.parameters(), 1.0, 1)


def check_lightning(folder):
    import lightning
    import with_lightning

    def train(is_ours):
        module = with_lightning.Module()
        module.configure_optimizers = lambda: sgd(module, is_ours)
        trainer = lightning.Trainer(
            strategy=scrimp.integrations.LightningStrategy() if is_ours else "ddp",
            accelerator="cpu",
            num_nodes=2,
            max_steps=3,
            gradient_clip_val=0.1,
            accumulate_grad_batches=2,
            callbacks=lightning.pytorch.callbacks.ModelCheckpoint(
                folder / str(is_ours), every_n_train_steps=1
            ),
            logger=False,
        )
        trainer.fit(module)
        assert trainer.gradient_clip_val == 0.1
        return module.state_dict()

    with_and_without(train)
    move_to_own_disk(folder / "True")
    kept = sorted(file.name.removeprefix("epoch=0-step=3") for file in (folder / "True").iterdir())
    assert (
        kept
        == [[".ckpt", ".ckpt.optimizer0.rank0-of-2"], [".ckpt.optimizer0.rank1-of-2"]][
            dist.get_rank()
        ]
    )


def on_a_machine(_, work, root, *arguments):
    as_a_machine_of_its_own()
    return work(*arguments, root / f"machine{dist.get_rank()}" / "run")


def on_two_machines(work, root, *arguments):
    # The trainers keep settings for the whole process.
    return on_ranks(on_a_machine, 2, work, root, *arguments, fresh=True)


@pytest.mark.parametrize(
    "name", ["with_plain_loop", "with_trainer", "with_accelerate", "with_lightning"]
)
def test_an_example_compresses_clips_and_resumes_exactly(name, tmp_path):
    assert_equal(*on_two_machines(run_the_example, tmp_path, name))


@pytest.mark.parametrize("check", [check_trainer, check_accelerate, check_lightning])
def test_exact_traffic_gives_the_stock_trainers_result(check, tmp_path):
    on_two_machines(check, tmp_path)


def resume_alone(_, stem):
    from scrimp.integrations import _rank_files

    torch.manual_seed(0)
    model = torch.nn.Linear(99, 99)
    optimizer = ShardedOptimizer(model.parameters(), scrimp.optim.Adam)
    if dist.get_world_size() == 2:
        model(torch.full((99,), 1.0 + dist.get_rank())).sum().backward()
        optimizer.step()
        _rank_files.write(optimizer, stem)
    else:
        with _rank_files.following_notes(optimizer, lambda: stem):
            optimizer.load_state_dict({"scrimp_rank_files": {"format_version": 1, "world_size": 2}})
    return optimizer.full_state_dict()["state"]


def test_rank_files_load_at_another_world_size(tmp_path):
    assert_equal(*(on_ranks(resume_alone, ranks, f"{tmp_path}/optimizer")[0] for ranks in (2, 1)))


def test_no_trainer_is_a_dependency():
    program = """
import sys
sys.modules.update(accelerate=None, lightning=None, transformers=None)
import scrimp
scrimp.integrations.LightningStrategy
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stderr.endswith("LightningStrategy needs lightning: pip install lightning\n")
