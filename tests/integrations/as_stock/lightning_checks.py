"""Checks of Lightning that test_as_stock.py runs on two ranks."""

import contextlib
import warnings
from functools import partial

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from scrimp import integrations
from tests.integrations.as_stock.common import (
    ADVICE,
    Stop,
    adamw,
    assert_near,
    assert_nothing_in_flight,
    export_on_the_first_rank,
    images,
    sgd,
)
from tests.support.tensors import assert_equal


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
    with pytest.warns(UserWarning, match=r"Call scrimp\.memory\.fit\(network"):
        fit(module, True, budget="1GiB")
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


CHECKS = [
    lightning_manual_clipping,
    lightning_manual_accumulation_with_overlap,
    lightning_two_optimizers,
    lightning_two_optimizers_with_overlap,
    lightning_clipping_that_the_module_configures,
    lightning_clipping_under_a_loss_scale,
    lightning_manual_steps_that_cannot_work,
    lightning_endings,
    lightning_conversion,
]
