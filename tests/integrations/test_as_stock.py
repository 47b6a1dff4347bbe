"""Each trainer against its stock class: clipping, accumulation, every ending, and conversion.

The checks that need two ranks share one launch, since importing the trainers takes so long.
"""

import copy
import gc
import os
import subprocess
import sys
import traceback
from functools import partial

import pytest
import torch
import torch.distributed as dist

import scrimp
from scrimp import integrations
from tests.integrations.as_stock import accelerate_checks, lightning_checks, trainer_checks
from tests.integrations.as_stock.accelerate_checks import loop, prepared
from tests.integrations.as_stock.common import ADVICE, assert_near, weights_of
from tests.integrations.as_stock.trainer_checks import classifier, new_trainer, trained
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

ON_TWO_RANKS = [*lightning_checks.CHECKS, *trainer_checks.CHECKS, *accelerate_checks.CHECKS]


def run_checks(_, root):
    rank, failures = str(dist.get_rank()), {}
    os.environ.update(RANK=rank, GROUP_RANK=rank, LOCAL_RANK="0", WORLD_SIZE="2")
    os.environ.update(LOCAL_WORLD_SIZE="1", TORCHELASTIC_RUN_ID="test", OMP_NUM_THREADS="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    gc.freeze()  # Or each search for a DDP wrapper walks through all that was imported.
    for check in ON_TWO_RANKS:
        try:
            check(root / check.__name__)
        except (Exception, pytest.fail.Exception):
            failures[check.__name__] = traceback.format_exc()
        dist.barrier()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    return on_ranks(run_checks, 2, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("name", [check.__name__ for check in ON_TWO_RANKS])
def test_on_two_ranks(failures, name):
    for found in failures:
        assert name not in found, found[name]


# One process


@pytest.mark.parametrize("accumulation", [1, 3])
def test_trainer_steps_in_the_backward(tmp_path, accumulation):
    options = {"max_grad_norm": 0, "gradient_accumulation_steps": accumulation, "max_steps": 6}
    ours = new_trainer(tmp_path, {"step_in_backward": True}, logging_steps=1, **options)
    assert_near(trained(ours), trained(new_trainer(tmp_path, None, **options)))
    assert "grad_norm" not in ours.state.log_history[0]


def test_trainer_refuses_to_clip_or_scale_before_a_step_in_the_backward(tmp_path):
    trainer = new_trainer(tmp_path, {"step_in_backward": True})
    with pytest.raises(ValueError, match=r"change max_grad_norm=1\.0 to 0"):
        trainer.train()
    trainer.args.max_grad_norm, trainer.accelerator.scaler = 0, torch.amp.GradScaler("cpu")
    with pytest.raises(ValueError, match="loss scale"):
        trainer.train()
    assert_equal(weights_of(trainer.model), weights_of(classifier()))


def test_trainer_counts_gradients_outside_the_optimizer_as_the_stock_one_does(tmp_path):
    def run(package, extras):
        model = classifier()
        optimizer = package.SGD(model.bert.parameters(), lr=1.0)
        return trained(new_trainer(tmp_path, extras, model, optimizer, max_grad_norm=0.01))

    assert_near(run(scrimp.optim, {}), run(torch.optim, None))


@pytest.mark.parametrize("bits", [32, 16, 8, 4])
def test_the_stock_trainer_resumes_or_says_how(tmp_path, bits):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2}
    expected = trained(new_trainer(tmp_path, {"state_bits": bits}, **options))
    path = str(tmp_path / "checkpoint-2")
    assert_equal(trained(new_trainer(tmp_path, {"state_bits": bits}, max_steps=3), path), expected)
    if bits <= 8:
        with pytest.raises(ValueError, match=ADVICE):
            trained(new_trainer(tmp_path, None, max_steps=3), path)
        integrations.export_checkpoint(path, path := str(tmp_path / "plain"))
    # A step works from the unpacked state, so the next one agrees at any width.
    assert_near(trained(new_trainer(tmp_path, None, max_steps=3), path), expected)


def test_accelerate_accumulates_for_a_step_in_the_backward():
    def run(build):
        return loop(*prepared(build, gradient_accumulation_steps=3))

    stepping = partial(scrimp.optim.Adam, step_in_backward=True)
    assert_near(run(stepping), run(torch.optim.Adam))
    accelerator, model, *_ = prepared(stepping)
    for clip in (accelerator.clip_grad_norm_, accelerator.clip_grad_value_):
        with pytest.raises(ValueError, match="clipping needs every gradient"):
            clip(model.parameters(), 1.0)


@pytest.mark.parametrize("norm_type", [1, 2])
def test_accelerate_clips_two_sets_of_parameters_each_by_its_own_norm(norm_type):
    def run(package):
        parts = prepared(lambda params: package.SGD([{"params": p} for p in params], lr=0.1))

        def clip(params):
            for param in params:
                parts[0].clip_grad_norm_(param, 0.1, norm_type)

        return loop(*parts, clip=clip)

    assert_near(run(scrimp.optim), run(torch.optim))


def test_accelerate_clips_after_each_of_several_backwards():
    def run(package):
        parts = prepared(partial(package.SGD, lr=0.1), gradient_accumulation_steps=2)
        return loop(*parts, clip=partial(parts[0].clip_grad_norm_, max_norm=0.1))

    assert_near(run(scrimp.optim), run(torch.optim))


def test_the_command_converts_complex_and_strided_state_and_overwrites_nothing(tmp_path):
    accelerator = integrations.Accelerator(cpu=True)
    params = [torch.randn(3, dtype=torch.complex64), torch.randn(5, 7).t(), torch.ones(2)]
    optimizer = accelerator.prepare(scrimp.optim.RMSprop(params, momentum=0.5, state_bits=4))
    for param in params[:2]:
        param.grad = torch.randn_like(param)
    optimizer.step()
    accelerator.save_state(tmp_path / "state")
    command = [sys.executable, "-m", "scrimp.integrations", tmp_path / "state", tmp_path / "plain"]
    subprocess.run(command, check=True)
    expected = optimizer.optimizer.export_state_dict()
    assert_equal(torch.load(tmp_path / "plain/optimizer.bin")["state"], expected["state"])
    with pytest.raises(FileExistsError, match="choose another name"):
        integrations.export_checkpoint(tmp_path / "state", tmp_path / "plain")
    twin = scrimp.optim.RMSprop(copy.deepcopy(params))
    twin.load_state_dict(torch.load(tmp_path / "state/optimizer.bin"))
    assert_equal(twin.state_dict()["state"][0], expected["state"][0])
