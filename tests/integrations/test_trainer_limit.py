"""`Trainer(memory=)`, against the same Trainer without it."""

import dataclasses
import os
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

from bench.memory.peak import status_bytes
from scrimp import integrations, memory
from scrimp._swap.port import is_in_memory
from scrimp.integrations._largest_batch import largest_batch
from scrimp.memory._job import decision
from scrimp.memory._job.choice import Measure, Sizes, cheapest
from tests.distributed.test_examples import example
from tests.integrations.test_trainers import as_a_machine_of_its_own
from tests.memory.language_models import batch, language_model, saved_with_a_tokenizer
from tests.memory.test_limit import MIB, resident
from tests.support.ranks import on_ranks

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:.*over its limit")
ROWS = [{"input_ids": batch(n, seed=n)["input_ids"][1].tolist()} for n in range(20, 68, 4)]


def pad(rows):
    tensors = [torch.tensor(row["input_ids"]) for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)}


def trainer(folder, model=None, rows=ROWS, options=None, **arguments):
    """Its model has 64 MiB of weights, half of them in the embedding."""
    model = model or language_model(vocab_size=16384, hidden_size=512, intermediate_size=2048)
    defaults = {
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "adam_epsilon": 1e-3,  # With a tiny one, Adam would magnify the rounding of tiny gradients.
        "learning_rate": 1e-2,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(str(folder), **defaults | arguments)
    return integrations.Trainer(model, args, pad, rows, ROWS[:2], **options or {})


def history(trained):
    keys = "loss", "grad_norm", "eval_loss"
    return [{k: log[k] for k in keys if k in log} for log in trained.state.log_history]


def digest(model):
    return {
        name: param.detach().flatten()[::97].clone() for name, param in model.named_parameters()
    }


def least_for(folder, **arguments):
    refused = trainer(folder, options={"memory": "1MiB"}, **arguments)
    with pytest.raises(memory.BudgetError, match="the least that can") as refusal:
        refused.train()
    assert refused.state.global_step == 0
    return refusal.value.lowest


@pytest.fixture
def always_offloading_weights(monkeypatch):
    """Memory that earlier tests left may be freed between two runs, and change the choice."""
    plain = decision.Decision._try

    def tried(self, loss, has_last_resort):
        chosen = plain(self, loss, has_last_resort)
        return None if has_last_resort else chosen

    monkeypatch.setattr(decision.Decision, "_try", tried)


@pytest.mark.usefixtures("always_offloading_weights")
@pytest.mark.parametrize(
    ("arguments", "verdict"),
    [
        ({"max_grad_norm": 0}, "yes: each gradient"),
        ({"max_grad_norm": 0.5, "gradient_accumulation_steps": 2}, "no: max_grad_norm=0.5"),
    ],
    ids=["plain", "clipping and accumulating"],
)
def test_the_least_limit_holds_through_evaluating_saving_and_resuming(
    tmp_path, capsys, arguments, verdict
):
    arguments = arguments | {"eval_strategy": "steps", "eval_steps": 2}
    plain = trainer(tmp_path, **arguments)
    plain.train()
    expected, weights = history(plain), digest(plain.model)
    del plain
    arguments |= {"save_strategy": "steps", "save_steps": 2}
    limit, runs = least_for(tmp_path, **arguments) + 8 * MIB, []
    for checkpoint in (None, str(tmp_path / "checkpoint-2")):
        limited = trainer(tmp_path, options={"memory": limit}, **arguments)
        resident()
        limited.train(checkpoint)
        assert status_bytes("VmHWM") <= limit
        assert "a chunked loss" in limited.job.measures
        runs.append((history(limited), digest(limited.model)))
        del limited
    assert f"stepping in the backward   {verdict}" in capsys.readouterr().out
    if not arguments["max_grad_norm"]:
        expected = [{k: v for k, v in log.items() if k != "grad_norm"} for log in expected]
    assert_close(runs[0][0], expected, rtol=1e-5, atol=0)
    assert_close(runs[0][1], weights, rtol=1e-4, atol=1e-6)
    assert_close(runs[1][1], runs[0][1], rtol=0, atol=0)
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3")
    assert_close(digest(saved), runs[0][1], rtol=0, atol=0)


def test_an_ample_limit_changes_no_bit_and_a_trainer_can_train_again(tmp_path):
    found = []
    for options in ({}, {"memory": "100GiB"}):
        each = trainer(tmp_path, language_model("gpt2"), options=options)
        each.train()
        each.train()
        found.append(digest(each.model))
    assert each.job.measures == () and each.plan is each.job.plan
    assert_close(*found, rtol=0, atol=0)


def test_what_reads_gradients_rules_out_stepping_in_the_backward(tmp_path):
    class Reader(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            pass

    for options, arguments, reason in [
        ({"callbacks": [Reader]}, {}, "Reader.on_pre_optimizer_step may read"),
        ({}, {"gradient_accumulation_steps": 3}, "gradients accumulate over 3"),
    ]:
        options["memory"] = "100GiB"
        each = trainer(tmp_path, language_model(), ROWS, options, max_grad_norm=0, **arguments)
        each.train()
        assert f"no: {reason}" in each.job.report()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        yield from self.rows


class Rereadable(Stream):
    __module__ = "datasets.iterable_dataset"


@pytest.mark.parametrize("count", [1, 2, 9, 12])
@pytest.mark.parametrize("kind", [list, Rereadable])
def test_the_largest_batch(kind, count):
    rows = ROWS[1:count:2] + ROWS[:count:2]
    found = largest_batch(DataLoader(kind(rows), collate_fn=list), 3)
    assert found == ROWS[:count][::-1][:3]


def test_gradients_are_kept_for_whatever_may_read_them(tmp_path):
    class Theirs(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            return super().training_step(*args, **kwargs)

    class Mine(integrations.Trainer, Theirs):
        pass

    each = trainer(tmp_path, language_model(), ROWS, {"memory": "100GiB"}, max_grad_norm=0)
    assert each._need_of_gradients() is None
    each.__class__ = Mine
    assert each._need_of_gradients().startswith("Theirs.training_step")


def test_after_training_a_backward_leaves_its_gradients(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        return outputs.logits.square().mean() / num_items_in_batch

    options = {"memory": "100GiB", "compute_loss_func": loss}
    each = trainer(tmp_path, language_model(), ROWS, options, max_grad_norm=0)
    with mock.patch.object(decision, "cheapest", return_value=[decision.Measure.BACKWARD]):
        each.train()
    assert "yes: each gradient" in each.job.report()
    each.model(**pad(ROWS[:2])).loss.backward()
    assert all(param.grad is not None for param in each.model.parameters())


def test_a_stream_loses_no_example(tmp_path):
    found = []
    for options in ({}, {"memory": "100GiB"}):
        each = trainer(tmp_path, language_model(), Rereadable(ROWS), options)
        each.train()
        found.append(digest(each.model))
    assert_close(*found, rtol=0, atol=0)
    with pytest.raises(TypeError, match="read only once"):
        trainer(tmp_path, language_model(), Stream(iter(ROWS)), options).train()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory": "1GiB", "budget": "50%"}, "drop one"),
        ({"offload": "."}, "pass that too"),
        ({"memory": "auto"}, "only memory.fit takes"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        trainer(tmp_path, language_model(), options=options)


@pytest.mark.parametrize("is_offloaded", [False, True])
@pytest.mark.parametrize("lora", [[], ["--lora"]])
def test_the_example_learns_a_text(tmp_path, monkeypatch, lora, is_offloaded):
    pytest.importorskip("peft")
    script, text = example("finetune_on_text"), tmp_path / "text"
    text.write_text("the quick brown fox jumps over a lazy dog\n" * 40)
    name = saved_with_a_tokenizer(tmp_path / "base", text.read_text())
    monkeypatch.setattr(script, "LIBRARIES", is_offloaded << 50)
    options = f"{text} {tmp_path}/tuned --model {name} --memory 100000 --steps 10 --length 16"
    trained = script.train(script.parser().parse_args([*options.split(), "--lr", "0.03", *lora]))
    assert ("offloaded weights" in trained.job.measures) == is_offloaded
    losses = [log["loss"] for log in history(trained) if "loss" in log]
    assert losses[-1] < losses[0] - 0.2
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    inputs = script.collate([torch.arange(1, 9)])
    assert_close(saved(**inputs).loss, trained.model(**inputs).loss)


def test_gradients_that_end_with_the_step_share_the_memory_of_the_activations():
    parts = {"base": 1000, "gradients": 500, "state": 0, "scratch": 0, "streaming": 0}
    parts |= {"floor": 150, "unplanned": 800, "logits": 0, "plans": 0, "between": 450}
    kept = Sizes(**{name: size * MIB for name, size in parts.items()})
    spent = dataclasses.replace(kept, keeping=(550 * MIB, 800 * MIB))
    assert cheapest(kept, {Measure.RECOMPUTATION, Measure.WEIGHTS}, 1700 * MIB) is None
    assert cheapest(spent, {Measure.RECOMPUTATION, Measure.WEIGHTS}, 1700 * MIB) is not None


def saving_local_steps(_, folder):
    as_a_machine_of_its_own()
    os.environ["WORLD_SIZE"] = "1"

    def run(**options):
        model = language_model(hidden_size=512, intermediate_size=2048, num_hidden_layers=8)
        arguments = {"save_strategy": "steps", "save_steps": 2}
        each = trainer(folder, model, options={"local_steps": 2, **options}, **arguments)
        each.train()
        return each

    ample = run(memory="100GiB")
    sizes, expected = ample.job._sizes, digest(ample.model)
    assert sizes.gradients <= sizes.keeping[0] < sizes.gradients + sizes.floor
    limit = sizes.need({Measure.LOSS, Measure.RECOMPUTATION}) + 64 * MIB
    del ample
    resident()
    limited = run(memory=limit)
    # The rounds' arrays are four times the weights, and a save reads them all.
    assert status_bytes("VmHWM") <= limit
    assert "offloaded weights" not in limited.job.measures
    assert_close(digest(limited.model), expected, rtol=1e-4, atol=1e-6)


def test_local_steps_keep_a_limit_while_they_exchange_and_save(tmp_path):
    if is_in_memory(str(tmp_path)):
        pytest.skip("it needs a disk")
    on_ranks(saving_local_steps, 1, tmp_path, fresh=True)
