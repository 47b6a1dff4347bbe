"""Checks of Trainer that test_as_stock.py runs on two ranks."""

import contextlib
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers

from scrimp import integrations
from scrimp.codecs import Exact
from tests.integrations.as_stock.common import (
    ADVICE,
    Stop,
    assert_near,
    assert_nothing_in_flight,
    export_on_the_first_rank,
    weights_of,
)
from tests.support.tensors import assert_equal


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


CHECKS = [
    trainer_endings,
    trainer_resumes_exactly_with_double_buffering,
    trainer_clips_beside_the_optimizers_own_limit_with_an_empty_group,
    trainer_conversion,
]
