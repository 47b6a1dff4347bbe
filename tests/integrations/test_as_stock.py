"""Each trainer against its stock class: clipping, accumulation, every ending, and conversion.

The checks that need two ranks share one launch, since importing the trainers takes so long.
"""

import contextlib
import copy
import gc
import os
import subprocess
import sys
import traceback
import warnings
from functools import partial
from unittest import mock

import accelerate
import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import scrimp
from scrimp import integrations
from scrimp.codecs import Exact
from scrimp.distributed import ShardedOptimizer
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

ADVICE = "python -m scrimp.integrations CHECKPOINT NEW_CHECKPOINT"
assert_near = partial(assert_close, rtol=1e-4, atol=1e-6)


class Stop(Exception):
    pass


def sgd(params, is_ours, **options):
    if is_ours:
        return ShardedOptimizer(params, scrimp.optim.SGD, codec=Exact(), lr=0.1, **options)
    return torch.optim.SGD(params, lr=0.1)


def adamw(params, is_ours, **options):
    settings = {"lr": 0.01, "eps": 1e-3}
    if is_ours:
        return ShardedOptimizer(params, scrimp.optim.AdamW, codec=Exact(), **settings, **options)
    return torch.optim.AdamW(params, **settings)


def weights_of(model):
    return [param.detach().clone() for param in model.parameters()]


def assert_nothing_in_flight(model, optimizer, seen=None):
    seen = seen or weights_of(model)
    optimizer.flush()
    assert_equal(weights_of(model), seen)


def export_on_the_first_rank(source, destination):
    dist.barrier()
    if dist.get_rank() == 0:
        integrations.export_checkpoint(source, destination)
    dist.barrier()
    return str(destination)


# Lightning


def images():
    return DataLoader(torch.randn(16, 1, 4, 4, generator=torch.Generator().manual_seed(1)), 2)


class Module(pl.LightningModule):
    def __init__(self, build):
        super().__init__()
        torch.manual_seed(0)
        self.maker = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Conv2d(2, 1, 1))
        self.critic = nn.Sequential(nn.Flatten(), nn.Linear(16, 1))
        self.build, self.seen = build, []

    def loss(self, x):
        return (self.critic(self.maker(x)) - self.critic(x) + 1).square().mean()

    def training_step(self, x):
        return self.loss(x)

    def configure_optimizers(self):
        return self.build(self.parameters())


class ClipsSometimes(Module):
    def configure_gradient_clipping(self, optimizer, gradient_clip_val, gradient_clip_algorithm):
        if self.global_step % 2:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)


class Manual(Module):
    automatic_optimization = False

    def training_step(self, x):
        optimizer = self.optimizers()
        optimizer.zero_grad(set_to_none=False)
        with optimizer.toggle_model(sync_grad=False):
            self.manual_backward(self.loss(x * 2))
        with self.trainer.model.no_sync():
            self.manual_backward(self.loss(x * 3))
        self.manual_backward(self.loss(x))
        self.clip(optimizer)
        optimizer.step()

    def clip(self, optimizer):
        self.clip_gradients(optimizer, 0.1, "norm")


class Gan(Manual):
    def training_step(self, x):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(sign * self.loss(x))
                self.clip(optimizer)
                optimizer.step()

    def configure_optimizers(self):
        return [self.build(part.parameters()) for part in (self.maker, self.critic)]


def fit(module, is_ours, resume=None, budget=None, **options):
    kind = partial(integrations.LightningStrategy, budget=budget)
    strategy = (kind if is_ours else pl.strategies.DDPStrategy)(find_unused_parameters=True)
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    defaults = {"strategy": strategy, "max_epochs": 1, "enable_checkpointing": False, **quiet}
    trainer = pl.Trainer(accelerator="cpu", num_nodes=2, **defaults | options)
    plugin, callbacks = trainer.precision_plugin, list(trainer.callbacks)
    validation = images() if "val_check_interval" in options else None
    with contextlib.suppress(Stop):
        trainer.fit(module, images(), validation, ckpt_path=resume)
    assert trainer.precision_plugin is plugin and trainer.callbacks == callbacks
    assert trainer.strategy.model is module
    return trainer


def as_with_ddp(kind, extras=None, **options):
    ours, theirs = (
        kind(partial(sgd, is_ours=True, **extras or {})),
        kind(partial(sgd, is_ours=False)),
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "gradients were edited|a backward followed")
        fit(ours, True, **options)
    fit(theirs, False, **options)
    assert_near(ours.state_dict(), theirs.state_dict())


def lightning_manual_clipping(_):
    as_with_ddp(Manual)


def lightning_manual_accumulation_with_overlap(_):
    as_with_ddp(Manual, {"overlap": True})


def lightning_two_optimizers(_):
    as_with_ddp(Gan)


def lightning_two_optimizers_with_overlap(_):
    as_with_ddp(Gan, {"overlap": True})


def lightning_clipping_that_the_module_configures(_):
    as_with_ddp(ClipsSometimes, gradient_clip_val=0.1, accumulate_grad_batches=2)


def lightning_clipping_under_a_loss_scale(_):
    def run(is_ours):
        module = Module(partial(sgd, is_ours=is_ours))
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
        plugin = pl.plugins.MixedPrecision("16-mixed", "cpu", scaler)
        fit(module, is_ours, plugins=plugin, gradient_clip_val=0.1, max_steps=1)
        return module.state_dict()

    assert_near(run(True), run(False))


def lightning_manual_steps_that_cannot_work(_):
    module = Manual(partial(sgd, is_ours=True))
    module.clip = lambda optimizer: module.clip_gradients(optimizer, 0.1, "value")
    with pytest.raises(ValueError, match="clip by norm"):
        fit(module, True)
    module.clip = lambda _: nn.utils.clip_grad_norm_(module.parameters(), 0.1)
    with pytest.warns(UserWarning, match="gradients were edited.*self.clip_gradients"):
        fit(module, True)
    with pytest.raises(ValueError, match="ddp_comm_hook would never run"):
        fit(module, True, strategy=integrations.LightningStrategy(ddp_comm_hook=print))
    with pytest.raises(ValueError, match=r"call scrimp\.memory\.fit\(network"):
        fit(module, True, budget="50%")
    module.configure_optimizers = lambda: sgd(module.maker.parameters(), True)
    with pytest.raises(ValueError, match=r"critic\.1\.weight is in no optimizer"):
        fit(module, True)


def lightning_endings(_):
    class Ends(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            if trainer.global_step == 2 and ending == "error":
                raise Stop
            trainer.should_stop = trainer.global_step == 2 and ending == "early"

        def look(self, trainer, module, *_):
            assert_nothing_in_flight(module, trainer.optimizers[0])
            looks.append(trainer.global_step)

        on_train_end = on_exception = on_validation_start = look

    endings = {
        "early": ({}, [2]),
        "error": ({}, [2]),
        "max_steps": ({"max_steps": 3}, [3]),
        "validation": ({"val_check_interval": 3, "num_sanity_val_steps": 0}, [3, 4]),
    }
    for ending, (options, expected) in endings.items():
        module, looks = Module(partial(sgd, is_ours=True, double_buffer=True)), []
        if ending == "validation":
            module.validation_step = lambda *_: None
        fit(module, True, callbacks=Ends(), **options)
        assert looks == expected


def lightning_conversion(folder):
    def run(is_ours, resume=None, **extras):
        module = Gan(partial(adamw, is_ours=is_ours, **extras))
        return module, fit(module, is_ours, resume, max_epochs=2 if resume else 1)

    path = str(folder / "gan.ckpt")
    module = Gan(partial(adamw, is_ours=True, double_buffer=True))
    saving = pl.callbacks.ModelCheckpoint(folder, "gan", every_n_train_steps=8)
    fit(module, True, callbacks=saving, enable_checkpointing=True)
    with pytest.raises(ValueError, match=ADVICE):
        run(False, path)
    plain = export_on_the_first_rank(path, folder / "plain.ckpt")
    assert_equal(torch.load(plain)["state_dict"]["critic.1.weight"], module.critic[1].weight)
    assert_near(*(run(*how)[0].state_dict() for how in ((False, plain), (True, path))))


# Trainer


def classifier():
    torch.manual_seed(0)
    sizes = {"vocab_size": 30, "hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(
        num_hidden_layers=1, max_position_embeddings=6, **sizes, **dropout
    )
    return transformers.BertForSequenceClassification(config)


def new_trainer(folder, extras, model=None, optimizer=None, **options):
    """Ours with `extras` for its optimizer, or with None the stock class."""
    tokens = torch.randint(30, (26, 6), generator=torch.Generator().manual_seed(1))
    rows = [{"input_ids": row, "labels": row[0] % 2} for row in tokens]
    settings = {"max_steps": 4, "per_device_train_batch_size": 2, "save_strategy": "no"}
    settings |= {"learning_rate": 0.01, "adam_epsilon": 1e-3, "optim": "adamw_torch"}
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=True, disable_tqdm=True, **settings | options
    )
    kind = transformers.Trainer
    if extras is not None:
        kind = partial(integrations.Trainer, optimizer_options=extras)
    data = {"train_dataset": rows, "eval_dataset": rows[:4]}
    return kind(model or classifier(), arguments, optimizers=(optimizer, None), **data)


def trained(trainer, resume=None):
    trainer.train(resume)
    if dist.is_initialized():
        dist.barrier()
    return weights_of(trainer.model)


def trainer_endings(folder):
    class Ends(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2 and ending == "error":
                raise Stop
            control.should_training_stop |= state.global_step == 2 and ending == "early"

        def look(self, args, state, *_, model, optimizer, **__):
            assert_nothing_in_flight(model, optimizer.optimizer)
            looks.append(state.global_step)

        on_train_end = on_evaluate = on_save = look

    endings = {
        "early": ({}, [2]),
        "error": ({}, []),
        "evaluation": ({"eval_strategy": "steps", "eval_steps": 3}, [3, 4, 4]),
        "saving": ({"save_strategy": "steps", "save_steps": 3}, [3, 4, 4]),
    }
    for ending, (options, expected) in endings.items():
        trainer, looks = new_trainer(folder / ending, {"double_buffer": True}, **options), []
        trainer.add_callback(Ends())
        with contextlib.suppress(Stop):
            trainer.train()
        assert looks == expected
        assert_nothing_in_flight(trainer.model, trainer.optimizer.optimizer)


def trainer_resumes_exactly_with_double_buffering(folder):
    def run(resume=None):
        options = {"save_strategy": "steps", "save_steps": 2}
        return trained(new_trainer(folder, {"double_buffer": True}, **options), resume)

    assert_equal(run(), run(str(folder / "checkpoint-2")))


def trainer_clips_beside_the_optimizers_own_limit_with_an_empty_group(folder):
    def run(extras, **options):
        model = classifier().requires_grad_(False)
        model.classifier.weight.requires_grad_()  # The group without weight decay is then empty.
        return trained(new_trainer(folder, extras, model, **options))

    assert_near(run({"codec": Exact(), "max_grad_norm": 0.01}), run(None, max_grad_norm=0.01))


def trainer_conversion(folder):
    saving = {"save_strategy": "steps", "save_steps": 2}
    expected = trained(new_trainer(folder, {"codec": Exact()}, **saving))
    with pytest.raises(ValueError, match=ADVICE):
        trained(new_trainer(folder, None), str(folder / "checkpoint-2"))
    plain = export_on_the_first_rank(folder / "checkpoint-2", folder / "plain")
    assert_near(trained(new_trainer(folder, None), plain), expected)
    assert not list((folder / "plain").glob("*rank*"))
    if dist.get_rank() == 0:
        (folder / "checkpoint-2/optimizer.rank1-of-2").unlink()
        before = sorted(folder.iterdir())
        with pytest.raises(FileNotFoundError, match="saved by 2 ranks"):
            integrations.export_checkpoint(folder / "checkpoint-2", folder / "cut")
        assert sorted(folder.iterdir()) == before


# Accelerate


def prepared(build, is_ours=True, **options):
    accelerator = (integrations if is_ours else accelerate).Accelerator(cpu=True, **options)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(27, 1))
    return accelerator, *accelerator.prepare(model, build(model.parameters()), images())


def loop(accelerator, model, optimizer, batches, steps=None, clip=None):
    for step, x in enumerate(batches, 1):
        with accelerator.accumulate(model):
            accelerator.backward((model(x) - 1).square().mean())
            if clip:
                clip(model.parameters())
            optimizer.step()
            optimizer.zero_grad()
        if step == steps:
            break
    return weights_of(model)


def accelerate_endings(folder):
    def evaluate():
        with torch.inference_mode():
            model.eval()(torch.ones(1, 1, 4, 4))

    def end_training():
        with mock.patch.object(dist, "destroy_process_group"):
            accelerator.end_training()

    endings = [
        evaluate,
        lambda: accelerator.wait_for_everyone(),
        lambda: accelerator.unwrap_model(model.eval()),
        lambda: accelerator.save_model(model, folder / "model"),
        lambda: accelerator.save_state(folder / "state"),
        lambda: accelerator.free_memory(),
        lambda: loop(accelerator, model, optimizer, batches),
        end_training,
    ]
    for end in endings:
        accelerator, model, optimizer, batches = prepared(
            partial(sgd, is_ours=True, double_buffer=True)
        )
        before = loop(accelerator, model, optimizer, batches, steps=2)
        end()
        assert not torch.equal(weights_of(model)[0], before[0])
        assert_nothing_in_flight(model, optimizer.optimizer)


def accelerate_leaves_weights_that_a_backward_or_a_saved_state_needs(_):
    accelerator, model, optimizer, batches = prepared(
        partial(sgd, is_ours=True, double_buffer=True)
    )
    before = loop(accelerator, model, optimizer, batches, steps=2)
    loss = model(torch.ones(1, 1, 4, 4)).sum()
    accelerator.wait_for_everyone()
    accelerator.backward(loss)
    optimizer.state_dict()
    assert_equal(list(accelerator.get_state_dict(model).values()), before)


def accelerate_clipping_that_cannot_work(_):
    parts = prepared(partial(sgd, is_ours=True))
    with pytest.warns(UserWarning, match="gradients were edited"):
        loop(*parts, clip=partial(nn.utils.clip_grad_norm_, max_norm=0.1))
    parts = prepared(partial(sgd, is_ours=True), gradient_accumulation_steps=2)
    with pytest.warns(UserWarning, match="a backward followed the clipping"):
        loop(*parts, clip=partial(parts[0].clip_grad_norm_, max_norm=0.1))


def accelerate_conversion(folder):
    def build(params):
        return ShardedOptimizer(params, torch.optim.AdamW, codec=Exact(), lr=0.01, eps=1e-3)

    ours, theirs = prepared(build), prepared(partial(adamw, is_ours=False), is_ours=False)
    loop(*ours)
    ours[0].save_state(folder / "state")
    with pytest.raises(ValueError, match=ADVICE):
        theirs[0].load_state(folder / "state")
    theirs[0].load_state(export_on_the_first_rank(folder / "state", folder / "plain"))
    assert_near(loop(*theirs), loop(*ours))


ON_TWO_RANKS = [
    lightning_manual_clipping,
    lightning_manual_accumulation_with_overlap,
    lightning_two_optimizers,
    lightning_two_optimizers_with_overlap,
    lightning_clipping_that_the_module_configures,
    lightning_clipping_under_a_loss_scale,
    lightning_manual_steps_that_cannot_work,
    lightning_endings,
    lightning_conversion,
    trainer_endings,
    trainer_resumes_exactly_with_double_buffering,
    trainer_clips_beside_the_optimizers_own_limit_with_an_empty_group,
    trainer_conversion,
    accelerate_clipping_that_cannot_work,
    accelerate_conversion,
    accelerate_leaves_weights_that_a_backward_or_a_saved_state_needs,
    accelerate_endings,
]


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
