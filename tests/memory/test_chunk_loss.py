"""`chunk_loss` on models from transformers, against the same models without it."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from scrimp import memory, optim
from tests.memory.fit.helpers import allocations
from tests.memory.language_models import (
    FAMILIES,
    batch,
    gradients,
    language_model,
)
from tests.memory.test_linear_cross_entropy import torch_version  # noqa: F401
from tests.support.ranks import on_ranks

transformers = pytest.importorskip("transformers")
ROUNDING = {"rtol": 1e-5, "atol": 1e-6}


def step(model, inputs=None):
    model.zero_grad()
    torch.manual_seed(1)
    loss = model(**inputs or batch()).loss
    loss.backward()
    return loss.detach(), gradients(model)


def assert_same_step(model, inputs=None):
    expected = step(model, inputs)
    memory.chunk_loss(model)
    assert_close(step(model, inputs), expected, **ROUNDING)


@pytest.mark.usefixtures("torch_version")
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_its_loss_and_gradients(family):
    assert_same_step(language_model(family))


def test_an_encoder_and_decoder_with_a_bias_after_the_head():
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "ffn_dim")
    }
    config = transformers.BartConfig(vocab_size=1003, d_model=32, **sizes)
    model = transformers.BartForConditionalGeneration(config)
    model.final_logits_bias.normal_()
    assert_same_step(model)


@pytest.mark.parametrize(
    "more",
    [
        {"num_items_in_batch": torch.tensor(100)},
        {"shift_labels": batch(seed=1)["labels"]},
        {"ignore_index": 7, "labels": batch()["input_ids"]},
        {"logits_to_keep": 5, "labels": batch()["labels"][:, -5:]},
    ],
    ids=lambda more: next(iter(more)),
)
def test_the_options_of_the_loss(more):
    assert_same_step(language_model(), batch() | more)


@pytest.mark.usefixtures("torch_version")
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
def test_no_whole_logits_and_one_dense_gradient(family):
    model = language_model(family, vocab_size=32768, hidden_size=64)
    weight = model.get_output_embeddings().weight

    def peak():
        model.zero_grad()
        return allocations(lambda: model(**batch(64)).loss.backward())[0] / weight.nbytes

    assert peak() > 6  # The logits are twice the weight's size.
    chunked = memory.chunk_loss(model)
    assert isinstance(chunked, memory.ChunkedLoss)
    assert peak() < 1.9


def test_removing_it_restores_every_bit_and_a_second_call_replaces_the_first():
    model = language_model()
    expected = step(model)
    memory.chunk_loss(model)
    memory.chunk_loss(model).remove()
    assert_close(step(model), expected, rtol=0, atol=0)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("autocast", [False, True])
def test_logits_that_are_read_have_their_bits(family, mode, autocast):
    model, outputs = language_model(family), []
    for _ in range(2):
        with mode(), torch.autocast("cpu", enabled=autocast):
            outputs.append(model(**batch()).logits)
        memory.chunk_loss(model)
    expected, logits = outputs
    described = [(t.shape, t.dtype, t.requires_grad, len(t)) for t in outputs]
    assert described[0] == described[1]
    assert torch.equal(logits, expected)
    assert torch.equal(torch.cat([logits.float()]), expected.float())
    assert type(logits[:, :-1]) is torch.Tensor
    assert torch.equal(pickle.loads(pickle.dumps(logits)), expected)


def test_a_second_loss_on_the_logits_has_its_gradient():
    model, found = language_model(), []
    for _ in range(2):
        model.zero_grad()
        output = model(**batch())
        with torch.no_grad():
            output.logits.argmax(-1)
        (output.loss + output.logits.square().mean()).backward()
        found.append(gradients(model))
        memory.chunk_loss(model)
    assert_close(found[1], found[0], **ROUNDING)


def test_logits_cannot_silently_be_stale_or_lose_their_gradient():
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda _, x: 2 * x)

    model = language_model()
    memory.chunk_loss(model)
    with pytest.raises(RuntimeError, match="custom autograd function"):
        Double.apply(model(**batch()).logits).sum().backward()
    output = model(**batch())
    output.loss.backward()
    optim.AdamW(model.parameters()).step()
    with pytest.raises(RuntimeError, match="before the optimizer's step"):
        output.logits.sum()


def test_calls_without_labels_do_not_change():
    model, ids = language_model(), batch()["input_ids"][1:]
    expected = model.generate(ids, max_new_tokens=3)
    memory.chunk_loss(model)
    assert torch.equal(model.generate(ids, max_new_tokens=3), expected)
    assert type(model(ids).logits) is torch.Tensor


def test_autocast_differs_by_no_more_than_its_own_rounding():
    model = language_model()

    def under_autocast():
        model.zero_grad()
        with torch.autocast("cpu"):
            loss = model(**batch()).loss
        loss.backward()
        return gradients(model) | {"loss": loss}

    loss, true = step(model)
    theirs = under_autocast()
    memory.chunk_loss(model)
    for name, ours in under_autocast().items():
        errors = [(each - true.get(name, loss)).norm() for each in (ours, theirs[name])]
        assert errors[0] <= 1.5 * errors[1] + 1e-6, name


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_peft(saved):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, modules_to_save=saved)
    model = peft.get_peft_model(language_model("phi"), config)
    assert_same_step(model)
    assert type(model(**batch()).logits) is not torch.Tensor


def test_a_wrapper_that_passes_the_hooks_by_keeps_the_loss_chunked():
    model = language_model(vocab_size=32768)
    memory.chunk_loss(model)
    _, largest = allocations(lambda: model.forward(**batch(64)).loss.backward())
    assert largest < 2 * 64 * 32768 * 4 / 2
    with pytest.warns(UserWarning, match="give memory.chunk_loss the wrapper"):
        model.forward(batch()["input_ids"]).logits.sum()


def test_what_cannot_be_chunked_is_refused_by_name():
    peft = pytest.importorskip("peft")
    with pytest.raises(TypeError, match="Linear has no head"):
        memory.chunk_loss(nn.Linear(2, 2))
    adapted = peft.get_peft_model(
        language_model("phi"), peft.LoraConfig(target_modules=["lm_head"])
    )
    with pytest.raises(TypeError, match=r"head of PeftModel is a peft\..*Linear"):
        memory.chunk_loss(adapted)

    model = language_model()
    memory.chunk_loss(model)
    model.loss_function = lambda logits, **_: logits.logsumexp(-1).mean()
    with pytest.raises(TypeError, match="LlamaForCausalLM calls logsumexp on its logits"):
        step(model)
    model.lm_head.register_forward_pre_hook(lambda _, args: 2 * args[0])
    with pytest.raises(TypeError, match=r"LlamaForCausalLM .* changes its input"):
        step(model)
    model.lm_head = nn.Linear(32, 1003)
    with pytest.raises(TypeError, match="LlamaForCausalLM has replaced its head"):
        step(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_hooks_of_its_own(clone):
    model = language_model()
    chunked = memory.chunk_loss(model)
    twin, expected = clone(model), step(model)
    chunked.remove()
    assert_close(step(twin), expected, rtol=0, atol=0)
    assert type(twin(**batch()).logits) is not torch.Tensor


@pytest.mark.parametrize("offloaded", [False, True])
@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("budget", [None, "75%"])
def test_accumulation_with_the_other_measures(tmp_path, offloaded, in_backward, budget):
    def train(model, **options):
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9, **options)
        for number, length in enumerate([128, 120, 100]):
            with optimizer.accumulate():
                model(**batch(length, seed=number)).loss.backward()
            model(**batch(length, seed=9)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    model = language_model()
    if offloaded:
        memory.offload_weights(model, tmp_path)
    memory.chunk_loss(model)
    if budget:
        memory.fit(model, budget)
    assert_close(train(model, step_in_backward=in_backward), train(language_model()), **ROUNDING)


@pytest.mark.usefixtures("torch_version")
def test_it_lowers_the_floor_of_fit_and_fit_keeps_its_bits():
    model, inputs = language_model(vocab_size=32768, hidden_size=64), batch(64)

    def floor():
        memory.fit(model, "64KiB")
        with pytest.raises(memory.BudgetError) as refusal:
            step(model, inputs)
        return refusal.value.lowest

    before = floor()
    memory.chunk_loss(model)
    after = floor()
    assert after < before / 3
    memory.fit(model, "100%").remove()
    expected = step(model, inputs)
    memory.fit(model, after)
    for _ in range(3):
        assert_close(step(model, inputs), expected, rtol=0, atol=0)
    model.zero_grad()
    assert allocations(lambda: model(**inputs).loss.backward())[0] <= after


def test_the_models_own_checkpoints_and_a_hook_that_moves_inputs():
    model = language_model()
    expected = step(model)
    memory.chunk_loss(model)
    model.activation_checkpointing_enable()
    model.lm_head.register_forward_pre_hook(lambda _, args: args[0].to("cpu"))
    assert_close(step(model), expected, **ROUNDING)


def test_compiled():
    model = language_model(num_hidden_layers=1)
    expected = step(model)
    memory.chunk_loss(model)
    compiled = torch.compile(model, backend="aot_eager")
    model.zero_grad()
    output = compiled(**batch())
    output.loss.backward()
    assert_close((output.loss, gradients(model)), expected, **ROUNDING)
    assert output.logits._computed is None


def _under_ddp(_):
    for finds_unused in (False, True):
        model = DistributedDataParallel(language_model(), find_unused_parameters=finds_unused)
        inputs = batch(seed=torch.distributed.get_rank())
        assert_same_step(model, inputs)
        assert model(**inputs).logits._computed is None


@pytest.mark.preloads("transformers.models.llama.modeling_llama")
def test_ddp():
    on_ranks(_under_ddp, 2)
