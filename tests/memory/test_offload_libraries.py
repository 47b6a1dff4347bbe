"""What transformers and peft do to a model gives the same model if its weights are offloaded."""

import copy
import ctypes
import importlib.util

import pytest
import torch
from torch import nn

from scrimp import memory
from scrimp._swap.tensor import is_offloaded
from tests.support.backends import missing
from tests.support.tensors import assert_equal

each_tying = pytest.mark.parametrize("is_tied", [False, True])


def _llama(is_tied):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 100, "hidden_size": 64, "intermediate_size": 64}
    config = LlamaConfig(
        **sizes, num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=is_tied
    )
    return LlamaForCausalLM(config).eval()


def _reloaded(model, folder):
    model.save_pretrained(folder, max_shard_size="40KB")
    return type(model).from_pretrained(folder)


def _assert_same_after(change, is_tied, folder):
    """`change` is given a model, a function that may offload one, and a folder."""
    results, tokens = [], torch.arange(16).view(2, 8)
    for name, offload in (
        ("plain", lambda m: m),
        ("offloaded", lambda m: memory.offload_weights(m, folder)),
    ):
        model = change(_llama(is_tied), offload, folder / name)
        results.append(
            (model(tokens).logits, [*model.parameters()], model.config.tie_word_embeddings)
        )
    assert_equal(*([logits, *(p.clone() for p in params)] for logits, params, _ in results))
    assert results[0][2] == results[1][2]


BY_TRANSFORMERS = {
    "cast": lambda model, offload, _: offload(model).to(torch.bfloat16),
    "copy": lambda model, offload, _: copy.deepcopy(offload(model)),
    "save": lambda model, offload, folder: _reloaded(offload(model).bfloat16(), folder),
}


@each_tying
@pytest.mark.parametrize("name", BY_TRANSFORMERS)
def test_transformers(name, is_tied, tmp_path):
    _assert_same_after(BY_TRANSFORMERS[name], is_tied, tmp_path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@each_tying
@pytest.mark.parametrize("targets", ["all-linear", ["lm_head"]])
@pytest.mark.parametrize("offloads_first", [False, True])
def test_peft_merges_and_the_result_is_saved(offloads_first, targets, is_tied, tmp_path):
    if not importlib.util.find_spec("peft"):
        missing("peft")
    import peft

    def merged(model, offload, folder):
        config = peft.LoraConfig(r=64, init_lora_weights=False, target_modules=targets)
        model = peft.get_peft_model(offload(model) if offloads_first else model, config)
        model = model if offloads_first else offload(model)
        return _reloaded(model.merge_and_unload(), folder)

    _assert_same_after(merged, is_tied, tmp_path)


def test_addresses_compare_as_pointers_do_and_cannot_be_used_as_one(tmp_path):
    model = memory.offload_weights(nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), tmp_path)
    first, second = model[0].weight, model[1].weight
    assert first.data_ptr() == first.detach().t().data_ptr() != second.data_ptr()
    assert first.data_ptr() + 256 == first[1].data_ptr() < first[2].data_ptr()
    assert len({first.data_ptr(), first.data.data_ptr(), second.data_ptr()}) == 2
    with pytest.raises(RuntimeError, match="no address"):
        ctypes.c_size_t(first.data_ptr())


def test_parameters_that_share_memory_go_on_sharing_it(tmp_path):
    model = nn.Sequential(nn.Linear(64, 128), nn.Linear(128, 64))
    model[1].weight = nn.Parameter(model[0].weight.t())
    expected = model[0].weight.detach() + 1
    memory.offload_weights(model, tmp_path)
    model[0].weight.data.add_(1)
    assert is_offloaded(model[1].weight)
    assert_equal(model[1].weight.t().clone(), expected)


def test_parameters_that_overlap_in_part_are_refused(tmp_path):
    model = nn.Sequential(nn.Linear(64, 128), nn.Linear(64, 64))
    model[1].weight = nn.Parameter(model[0].weight[64:])
    with pytest.raises(ValueError, match=r"0\.weight and 1\.weight share part"):
        memory.offload_weights(model, tmp_path)
    assert not any(map(is_offloaded, model.parameters()))
