"""`local_steps=` in each trainer, against a plain loop over the same rows."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import scrimp
from scrimp import integrations
from scrimp._swap.port import is_in_memory
from scrimp.codecs import Exact
from scrimp.distributed import LocalSteps
from tests.distributed.local.helpers import assert_all_equal, network, weights
from tests.integrations.test_trainers import as_a_machine_of_its_own, tcp_bytes_sent
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

pytestmark = pytest.mark.preloads("transformers.trainer", "lightning")
STEPS, CLIP = 5, 0.5
# Two ranks take five steps of four rows in an epoch, so that it ends in mid-round.
ROWS = [{"x": x} for x in torch.randn(8 * STEPS, 24, generator=torch.Generator().manual_seed(0))]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.seen = network(), []

    def forward(self, x):
        self.seen.append((x, tcp_bytes_sent()))
        return {"loss": (self.layers(x)[:, 0] - x[:, 0]).square().mean()}


def adamw(model):
    return scrimp.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)


def with_trainer(folder, option, resumes, **more):
    from transformers import TrainingArguments

    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=4,
        max_steps=2 * STEPS,
        save_steps=STEPS,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        max_grad_norm=CLIP,
        use_cpu=True,
        logging_strategy="no",
        disable_tqdm=True,
    )
    trainer = integrations.Trainer(
        Model(), arguments, train_dataset=ROWS, local_steps=option, **more
    )
    trainer.train(str(folder / f"checkpoint-{STEPS}") if resumes else None)
    if "memory" in more and not is_in_memory(str(folder)):
        assert trainer._wrapped._rounds.store.directory == str(folder)
    if dist.get_rank() == 0:
        trainer.save_model(str(folder / "alone"))
    return trainer.model


def with_accelerate(folder, option, resumes):
    accelerator, plain = integrations.Accelerator(cpu=True, local_steps=option), Model()
    model, optimizer, loader = accelerator.prepare(plain, adamw(plain), DataLoader(ROWS, 4))
    if resumes:
        accelerator.load_state(folder)
    for epoch in range(resumes, 2):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
        if epoch == 0:
            accelerator.save_state(folder)
    return plain


def with_lightning(folder, option, resumes, make=adamw, **more):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return make(self)

    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        num_nodes=2,
        devices=1,
        max_epochs=2,
        gradient_clip_val=CLIP,
        logger=False,
        strategy=integrations.LightningStrategy(local_steps=option),
        callbacks=[saving],
        enable_progress_bar=False,
        enable_model_summary=False,
        **more,
    )
    sampler = torch.utils.data.DistributedSampler(ROWS, shuffle=False)
    loader = DataLoader(ROWS, 4, sampler=sampler)
    trainer.fit(module := Module(), loader, ckpt_path=folder / "epoch=0.ckpt" if resumes else None)
    return module.model


def replayed(seen, option, in_one_site):
    model = caller = Model()
    group = dist.group.WORLD if in_one_site else None
    if in_one_site:
        caller = nn.parallel.DistributedDataParallel(model)
    inner = scrimp.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0, max_grad_norm=CLIP)
    optimizer = LocalSteps(inner, site_group=group, **option)
    for step, (x, _) in enumerate(seen, 1):
        optimizer.zero_grad()
        caller(x)["loss"].backward()
        optimizer.step()
        if step % STEPS == 0:
            optimizer.flush()
    return model


def run(_, train, in_one_site, folder):
    as_a_machine_of_its_own()
    plain = {"every": 3, "codec": Exact()}
    option = plain | {"ranks_per_site": 1 + in_one_site}
    model = train(folder, option, False)
    assert len(model.seen) == 2 * STEPS
    # Lightning itself sends a flag in every step. The gradients would take 16 kB.
    allowed = 500 * (train is with_lightning)
    assert (model.seen[2][1] - model.seen[1][1] > allowed) == in_one_site
    assert_close(
        weights(model), weights(replayed(model.seen, plain, in_one_site)), rtol=0, atol=1e-5
    )
    assert_equal(weights(train(folder, option, True)), weights(model))
    return weights(model)


@pytest.mark.parametrize("in_one_site", [False, True])
@pytest.mark.parametrize("train", [with_trainer, with_accelerate, with_lightning])
def test_it_trains_as_a_plain_loop_does_and_resumes_exactly(train, in_one_site, tmp_path):
    assert_all_equal(on_ranks(run, 2, train, in_one_site, tmp_path, fresh=True))


def limited(_, folder):
    as_a_machine_of_its_own()
    option = {"every": 3, "overlap": True}
    found = [
        weights(with_trainer(folder, option, False, **more)) for more in ({}, {"memory": "50GiB"})
    ]
    assert_equal(*found)
    with pytest.raises(TypeError, match="as local_steps="):
        integrations.Accelerator(cpu=True).prepare(LocalSteps(adamw(Model())))


def evaluated(_, folder):
    from tests.integrations.test_trainer_limit import history, trainer
    from tests.memory.language_models import language_model

    as_a_machine_of_its_own()
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "max_steps": 1}
    trained = trainer(folder, language_model(), options={"local_steps": 2}, **every_step)
    trained.eval_dataset = trained.train_dataset[::3]
    trained.train()
    [during] = [log["eval_loss"] for log in history(trained) if "eval_loss" in log]
    assert during == trained.evaluate()["eval_loss"]


def test_the_validation_loss_is_the_same_during_training_and_after_it(tmp_path):
    on_ranks(evaluated, 2, tmp_path, fresh=True)


def mixed(_, folder):
    as_a_machine_of_its_own()
    with pytest.raises(ValueError, match="rank 0 has every=3"):
        integrations.Accelerator(cpu=True, local_steps=3 + dist.get_rank()).prepare(adamw(Model()))

    def make(module):
        return torch.optim.AdamW(module.parameters())

    return weights(with_lightning(folder, 3, False, make, precision="bf16-mixed"))


def test_lightning_clips_for_torchs_optimizer_in_mixed_precision(tmp_path):
    assert_all_equal(on_ranks(mixed, 2, tmp_path, fresh=True))


def alone_from(_, folder):
    as_a_machine_of_its_own()
    os.environ["WORLD_SIZE"] = "1"
    with_trainer(folder, {"every": 3, "overlap": True}, True)


def test_a_limit_another_world_size_and_the_export(tmp_path):
    on_ranks(limited, 2, tmp_path, fresh=True)
    integrations.export_checkpoint(tmp_path / f"checkpoint-{STEPS}", tmp_path / "plain")
    saved = torch.load(tmp_path / "plain/optimizer.pt")
    assert saved.keys() == {"state", "param_groups"} and saved["state"][0]["step"] == STEPS
    on_ranks(alone_from, 1, tmp_path, fresh=True)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (True, "such as 30"),
        (0, "every is 0"),
        ({"each": 3}, "each"),
        ({"ranks_per_site": 2, "manager": 1}, "drop"),
    ],
)
def test_bad_options(option, message):
    with pytest.raises((TypeError, ValueError), match=message):
        integrations.LightningStrategy(local_steps=option)
