"""A site that resumes under a manager is behind the rest, and both have to finish together."""

import time
from unittest import mock
from urllib.request import urlopen

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from scrimp import integrations
from scrimp.distributed._local.worker import Worker
from tests.distributed.local.helpers import assert_all_equal, weights
from tests.distributed.local.test_elastic import lighthouse, on_sites, site
from tests.integrations.test_local_steps import ROWS, Model, adamw
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.preloads("transformers.trainer", "lightning")
EVERY, STEPS = 2, 10


def with_trainer(model, folder, option, steps):
    from transformers import TrainingArguments

    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=4,
        max_steps=steps,
        save_steps=EVERY,
        use_cpu=True,
        logging_strategy="no",
        disable_tqdm=True,
    )
    trainer = integrations.Trainer(model, arguments, train_dataset=ROWS, local_steps=option)
    trainer.train(any(folder.glob("checkpoint-*")))


def with_lightning(model, folder, option, steps):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return adamw(self)

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=steps // EVERY,
        logger=False,
        strategy=integrations.LightningStrategy(local_steps=option),
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(folder)],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(ROWS[: 4 * EVERY], 4)
    trainer.fit(Module(), loader, ckpt_path=next(folder.glob("*.ckpt"), None))


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def one_of_two_asks_for_a_quorum(address):
    with urlopen(f"http://{address}/status") as page:
        return b"[1/1 participants healthy][2 heartbeating]" in page.read()


def one_site(_, train, folder, address, returns, overlap):
    def trained(model, address, steps):
        with site(address, f"site{returns}", timeout=60) as manager:
            option = {"every": EVERY, "overlap": overlap, "manager": manager}
            train(model, folder / str(returns), option, steps)

    def let_the_other_return(model, _):
        if len(model.seen) == 3 * EVERY:
            (folder / "ahead").touch()
            # A heartbeat is not enough, since the last quorum's sites get their next one at once.
            wait_for(lambda: one_of_two_asks_for_a_quorum(address))

    assert dist.get_world_size() == 1
    model = Model()
    if returns:
        with lighthouse(1) as earlier:
            trained(Model(), earlier, EVERY)
        wait_for((folder / "ahead").exists)
    else:
        model.register_forward_pre_hook(let_the_other_return)
    with mock.patch.object(Worker, "_heal", autospec=True, side_effect=Worker._heal) as heal:
        trained(model, address, STEPS)
    assert heal.call_count == returns
    assert len(model.seen) == STEPS - EVERY * returns
    return weights(model)


@pytest.mark.parametrize(
    ("train", "overlap"), [(with_trainer, False), (with_trainer, True), (with_lightning, False)]
)
def test_it_is_healed_once_and_ends_with_the_others(train, overlap, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def work(returns):
        return on_ranks(one_site, 1, train, tmp_path, address, returns, overlap, fresh=True)[0]

    with lighthouse(1) as address:
        assert_all_equal(on_sites(work, 2))
