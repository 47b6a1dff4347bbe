import re

import pytest
import torch
from torch import nn

from bench.models import Transformer, convolutional, perceptron
from scrimp.optim import Muon, muon_groups


def routes(model, **options):
    """The names of the matrices that AdamW gets, and Muon's groups by the names in them."""
    names = {param: name for name, param in model.named_parameters()}
    groups = muon_groups(model, **options)
    listed = [names[param] for group in groups for param in group["params"]]
    assert sorted(listed) == sorted(name for param, name in names.items() if param.requires_grad)
    Muon(copy_of := [dict(group) for group in groups])
    left = {names[p] for g in copy_of if not g["use_muon"] for p in g["params"] if p.dim() > 1}
    return left, {names[p]: g for g in groups if g["use_muon"] for p in g["params"]}


def holding(**members):
    model = nn.Module()
    for name, member in members.items():
        setattr(model, name, nn.Parameter(torch.ones(member)) if type(member) is tuple else member)
    return model


def blocks(count=2):
    return nn.ModuleList(nn.TransformerEncoderLayer(8, 2, 16) for _ in range(count))


def tied():
    model = holding(out=nn.Linear(8, 50), inp=nn.Embedding(50, 8), mix=nn.Linear(8, 12))
    model.out.weight = model.inp.weight
    return model


PLAIN = {
    "bare tables": (Transformer, {"words", "positions", "head.1.weight"}),
    "perceptron": (lambda: perceptron((4, 8, 8, 3), nn.ReLU), {"4.weight"}),
    "convolutions": (convolutional, {"8.2.weight"}),
    "tied": (tied, {"out.weight"}),
    "head first": (
        lambda: holding(out=nn.Linear(8, 50), inp=nn.Embedding(50, 8), body=blocks()),
        {"out.weight", "inp.weight"},
    ),
    "the table is the head": (
        lambda: holding(e=nn.Embedding(50, 8), up=nn.Linear(8, 16), down=nn.Linear(16, 8)),
        {"e.weight"},
    ),
    "as many words as channels": (
        lambda: nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)),
        {"0.weight", "2.weight"},
    ),
    "no head": (lambda: holding(inp=nn.Linear(3, 8), body=blocks(1)), set()),
    "last": (lambda: holding(body=blocks(), fc=nn.Linear(8, 3)), {"fc.weight"}),
    "two heads": (
        lambda: holding(
            value_head=nn.Linear(8, 2),
            policy_head=perceptron((8, 8, 4), nn.ReLU),
            f=nn.Linear(8, 8),
        ),
        {"value_head.weight", "policy_head.2.weight"},
    ),
    "vision": (
        lambda: holding(
            cls=(1, 1, 8),
            grid=(1, 5, 8),
            lookup=(5, 8),
            patch_embed=holding(proj=nn.Conv2d(3, 8, 4)),
            depthwise=nn.Conv2d(8, 8, 3, groups=8),
            norm=nn.LayerNorm((4, 4), bias=False),
            body=blocks(),
        ),
        {"cls", "grid", "lookup", "patch_embed.proj.weight", "depthwise.weight", "norm.weight"},
    ),
    "experts and a recurrent layer": (
        lambda: holding(
            moe=holding(up=(4, 16, 8), up_bias=(4, 16)), rnn=nn.LSTM(8, 8), fc=nn.Linear(8, 3)
        ),
        {"moe.up_bias", "fc.weight"},
    ),
}


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("wrap", [False, True])
def test_plain_models(name, wrap):
    build, expected = PLAIN[name]
    left, _ = routes(holding(module=build()) if wrap else build())
    assert left == {"module." * wrap + name for name in expected}


def test_a_conv1d_is_flattened_and_experts_are_not():
    conv, normed = nn.Conv1d(4, 8, 3), nn.utils.parametrizations.weight_norm(nn.Conv1d(8, 8, 3))
    moe = holding(w1=(4, 8, 8), w2=(2, 2, 8, 8))
    _, groups = routes(holding(conv=conv, normed=normed, moe=moe, head=nn.Linear(8, 2)))
    assert {name: group.get("flatten") for name, group in groups.items()} == {
        "conv.weight": True,
        "normed.parametrizations.weight.original1": True,
        "moe.w1": None,
        "moe.w2": False,
    }


def hugging_face(kind, task, **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(kind, **sizes, **options)
    with torch.device("meta"):
        return getattr(transformers, f"AutoModel{task}").from_config(config)


@pytest.mark.parametrize(
    ("kind", "task", "options", "expected"),
    [
        ("llama", "ForCausalLM", {}, {"embed_tokens", "lm_head"}),
        ("llama", "ForCausalLM", {"tie_word_embeddings": True}, {"embed_tokens"}),
        ("llama", "", {}, {"embed_tokens"}),
        ("llama", "ForSequenceClassification", {}, {"embed_tokens", "score"}),
        ("mixtral", "ForCausalLM", {"num_key_value_heads": 2}, {"embed_tokens", "lm_head"}),
        ("gpt2", "ForCausalLM", {}, {"wte", "wpe"}),
        ("distilbert", "ForMaskedLM", {}, {"word_embeddings", "position_embeddings"}),
        ("vit", "ForImageClassification", {}, {"embeddings", "projection", "classifier"}),
        ("t5", "ForSeq2SeqLM", {}, {"shared", "relative_attention_bias"}),
    ],
)
def test_hugging_face_models(kind, task, options, expected):
    left, groups = routes(hugging_face(kind, task, **options))
    assert {name.split(".")[-2] for name in left} == expected
    assert {group.get("transposed", False) for group in groups.values()} == {kind == "gpt2"}


def test_lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "embed_tokens", "lm_head"], r=4)
    left, groups = routes(peft.get_peft_model(hugging_face("llama", "ForCausalLM"), config))
    assert len(left) == 4 and all(re.search("embed_tokens|lm_head", name) for name in left)
    assert len(groups) == 4 and all("q_proj.lora_" in name for name in groups)


def test_overrides():
    model = Transformer()
    left, groups = routes(
        model,
        muon=[model.head, model.positions],
        adamw=["blocks.*.project_out", "blocks.1.mix.1.0.weight"],
    )
    assert {"positions", "head.1.weight"} <= groups.keys()
    assert left == {"words", "blocks.1.mix.1.0.weight"} | {
        f"blocks.{i}.project_out.weight" for i in (0, 1)
    }
    optimizer = Muon(muon_groups(model, adamw_options={"lr": 0.5, "eps": 0.1}), lr=0.02)
    assert [(g["lr"], g["eps"]) for g in optimizer.param_groups] == [(0.02, 1e-7), (0.5, 0.1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adamw": "haed"}, "'haed', which selects nothing"),
        ({"adamw": nn.Linear(2, 2)}, "Linear, which selects nothing"),
        ({"muon": "*.bias"}, "only vectors"),
        ({"muon": "head", "adamw": "*.1.weight"}, "both"),
    ],
)
def test_an_override_that_cannot_be_meant_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        muon_groups(Transformer(), **options)


def test_it_needs_a_model_with_shapes():
    with pytest.raises(TypeError, match="pass the model itself"):
        muon_groups(Transformer().parameters())
    with pytest.raises(ValueError, match="run the model once"):
        muon_groups(nn.Sequential(nn.LazyLinear(3)))


def test_it_prints_its_choices_only_when_asked(capsys):
    muon_groups(tied())
    assert not capsys.readouterr().out
    muon_groups(tied(), verbose=True)
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "AdamW out.weight 50 x 8 embedding and head",
        "AdamW out.bias 50 vector",
        "Muon mix.weight 12 x 8 matrix",
        "AdamW mix.bias 12 vector",
        "Muon: 96 elements, AdamW: 462 elements",
    ]
