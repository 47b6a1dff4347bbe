"""Models and checkpoints go to and from offloaded weights, and are never whole in memory."""

import json
import mmap
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import scrimp
from bench.memory.peak import peak_rise
from scrimp import _pages, memory
from scrimp._swap.tensor import is_offloaded
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal, assert_same_tree

_SIZES = {"vocab_size": 300, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
FAMILIES = {
    "llama": _SIZES | _HEADS | {"tie_word_embeddings": True},
    # Its experts are merged as they load.
    "mixtral": _SIZES | _HEADS | {"num_local_experts": 2},
    # A buffer that is in no file takes the model's dtype.
    "gemma2": _SIZES | _HEADS | {"head_dim": 32},
    "gpt2": {"vocab_size": 300, "n_embd": 64, "n_layer": 1, "n_head": 2},
}


def _saved(family, folder, *, dtype=torch.bfloat16, shard="1GB", **sizes):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **FAMILIES[family] | sizes)
    model = AutoModelForCausalLM.from_config(config).to(dtype)
    model.generation_config.max_new_tokens = 7
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def _tensors(model):
    return {name: t.clone() for name, t in (*model.named_parameters(), *model.named_buffers())}


def _assert_same_model(actual, expected):
    assert type(actual) is type(expected)
    assert_equal(_tensors(actual), _tensors(expected))
    assert all(is_offloaded(p) for p in actual.parameters() if p.nbytes >= 1 << 14)
    assert not any(map(is_offloaded, actual.buffers()))


@pytest.mark.parametrize("shard", ["1GB", "40KB"], ids=["whole", "shards"])
@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.parametrize("family", FAMILIES)
def test_from_pretrained_gives_transformers_model(family, dtype, shard, tmp_path):
    from transformers import AutoModelForCausalLM as Auto

    _saved(family, folder := tmp_path / "model", shard=shard)
    plain = Auto.from_pretrained(folder, dtype=dtype, use_cache=False)
    model = scrimp.integrations.from_pretrained(
        Auto, folder, tmp_path, dtype=dtype, use_cache=False
    )
    _assert_same_model(model, plain)
    assert model.config.to_dict() == plain.config.to_dict()
    assert (model.name_or_path, model.generation_config.max_new_tokens) == (str(folder), 7)
    tokens = torch.arange(16).view(2, 8)
    for each in (model, plain):
        each(tokens, labels=tokens).loss.backward()
    assert_equal(*([p.grad.clone() for p in each.parameters()] for each in (model, plain)))
    assert all(is_offloaded(p.grad) for p in model.parameters() if is_offloaded(p))
    model.save_pretrained(tmp_path / "again", max_shard_size="40KB")
    assert_equal(_tensors(Auto.from_pretrained(tmp_path / "again")), _tensors(plain))


def test_a_new_head_and_a_file_of_torch_s(tmp_path):
    from transformers import LlamaForSequenceClassification as Classifier

    state = _saved("llama", tmp_path).state_dict()
    (tmp_path / "model.safetensors").unlink()
    torch.save(state, tmp_path / "pytorch_model.bin")
    options = {"num_labels": 200, "output_loading_info": True}
    torch.manual_seed(1)
    plain, expected = Classifier.from_pretrained(tmp_path, **options)
    torch.manual_seed(1)
    model, info = scrimp.integrations.from_pretrained(Classifier, tmp_path, tmp_path, **options)
    assert info == expected and info["missing_keys"] == {"score.weight"}
    _assert_same_model(model, plain)


def test_what_from_pretrained_refuses(tmp_path):
    from transformers import AutoModel

    with pytest.raises(ValueError, match="device_map cannot be combined"):
        scrimp.integrations.from_pretrained(AutoModel, tmp_path, tmp_path, device_map="auto")
    with pytest.raises(FileNotFoundError, match="found none of"):
        scrimp.integrations.from_pretrained(AutoModel, tmp_path, tmp_path)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        # Larger than a window, and no multiple of it.
        self.embed, self.head = nn.Embedding(17_000, 64), nn.Linear(64, 17_000)
        self.head.weight = self.embed.weight
        shared = torch.empty(64, 64)
        self.left, self.right = nn.Parameter(shared), nn.Parameter(shared)
        self.rnn, self.norm = nn.GRU(64, 64), nn.BatchNorm1d(64)
        shared.normal_()
        self.register_buffer("angles", torch.rand(64), persistent=False)
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens):
        hidden = self.rnn(self.embed(tokens) @ self.left @ self.right * self.angles)[0]
        return self.head(self.norm(hidden)).square().mean()


def _net(seed, folder=None):
    torch.manual_seed(seed)
    return Net() if folder is None else memory.build_offloaded(Net, folder)


def test_a_model_is_built_as_usual(tmp_path):
    model, plain = _net(0, tmp_path), _net(0)
    _assert_same_model(model, plain)
    assert model.head.weight is model.embed.weight and model.left.cell is model.right.cell
    assert_equal(model(torch.arange(4)), plain(torch.arange(4)))
    assert not is_offloaded(_net(0).embed.weight)
    with pytest.raises(TypeError, match="pass a function"):
        memory.build_offloaded(plain, tmp_path)


def _write(kind, state, folder):
    if kind == "torch":
        torch.save(state, path := folder / "weights.pt")
        return path
    # safetensors takes one name of each tied weight.
    state = {name: value for name, value in state.items() if name not in ("head.weight", "right")}
    files = {name: f"part{i % 2}.safetensors" for i, name in enumerate(state)}
    for file in set(files.values()):
        save_file({name: state[name] for name in state if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


@pytest.mark.parametrize("is_resident", [False, True])
@pytest.mark.parametrize("kind", ["torch", "shards"])
def test_weights_are_loaded_and_cast(kind, is_resident, tmp_path):
    state, plain = _net(1).half().state_dict(), _net(0)
    model = _net(0, None if is_resident else tmp_path)
    assert memory.load_weights(model, _write(kind, state, tmp_path)) == ([], [])
    plain.load_state_dict(state)
    assert_equal(_tensors(model), _tensors(plain))


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    model, state, path = _net(0, tmp_path), _net(1).state_dict(), tmp_path / "weights.pt"
    del state["norm.bias"]
    for value, strict, message in (
        (state, True, r"lacks 1 .*norm\.bias"),
        (state | {"norm.bias": torch.ones(3)}, False, r"norm.bias has shape \(3,\)"),
        ([], True, "holds a list"),
    ):
        torch.save(value, path)
        with pytest.raises(ValueError, match=message):
            memory.load_weights(model, path, strict=strict)
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match="it is cut"):
        memory.load_weights(model, path)
    _assert_same_model(model, _net(0))
    torch.save(state | {"extra": 1}, path)
    assert memory.load_weights(model, path, strict=False) == (["norm.bias"], ["extra"])


def test_a_run_resumes_to_the_same_bits(tmp_path):
    def start():
        model = _net(0, tmp_path)
        return model, scrimp.optim.AdamW(model.parameters(), state_bits=8, offload=tmp_path)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(torch.arange(4)).backward()
        optimizer.step()
        return model.state_dict(), optimizer.state_dict()

    first, second = start(), start()
    for name, state in zip(("model", "optimizer"), step(*first), strict=True):
        memory.save(state, tmp_path / name)
    memory.load_weights(second[0], tmp_path / "model")
    second[1].load_state_dict(torch.load(tmp_path / "optimizer", mmap=True))
    assert_same_tree(step(*second), step(*first))


def test_a_save_that_fails_leaves_the_earlier_file(tmp_path):
    memory.save([1], tmp_path / "file")
    with pytest.raises(TypeError, match="pickle"):
        memory.save([(n for n in ())], tmp_path / "file")
    assert [torch.load(path) for path in tmp_path.iterdir()] == [[1]]


def test_releasing_pages_loses_no_write(tmp_path):
    torch.save(torch.ones(1 << 18), tmp_path / "file")
    edited = torch.load(tmp_path / "file", mmap=True)
    private = torch.frombuffer(mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE), dtype=torch.float32)
    for tensor in (edited, private):
        tensor[100_000] = 5
        _pages.release_mapped(tensor)
        assert tensor[100_000] == 5


def _swapped_rises(_, folder):
    """Each tensor has 2 MiB, which glibc would keep, and a plain step saves 64 of them."""
    model = nn.Sequential(*(each for _ in range(64) for each in (nn.Linear(64, 64), nn.Tanh())))
    batch = torch.randn(8192, 64)

    def steps(context):
        for _ in range(2):
            with context():
                loss = model(batch).sum()
            loss.backward()

    contexts = (
        lambda: memory.offload_activations(folder, max_in_flight=4 << 20),
        lambda: memory.compress_activations(2),
    )
    rises = []
    for context in contexts:
        with context():
            model(batch[:128]).sum().backward()  # Code is paged in as it first runs.
        _pages.trim_heap()
        rises.append(peak_rise(partial(steps, context), torch.device("cpu")) / (64 * batch.nbytes))
    return rises


def test_what_swapping_and_compression_free_leaves_the_process(tmp_path):
    [rises] = on_ranks(_swapped_rises, 1, tmp_path)
    assert max(rises) < 0.5, rises


def _rises(_, folder):
    """Each as a share of the weights, which are 150 MiB in tensors of 4."""
    from transformers import AutoModelForCausalLM as Auto

    sizes = {"hidden_size": 256, "intermediate_size": 4096, "num_hidden_layers": 12}
    nbytes = 4 * _saved("llama", folder / "model", **sizes).num_parameters()
    rises, made = {}, []

    def measure(name, work):
        rises[name] = peak_rise(lambda: made.append(work()), torch.device("cpu")) / nbytes
        return made.pop()

    def load():
        return scrimp.integrations.from_pretrained(Auto, folder / "model", folder, dtype="float32")

    def plain():
        return Auto.from_pretrained(folder / "model", dtype="float32")

    config = measure("plain", plain).config
    measure("built", lambda: memory.build_offloaded(lambda: Auto.from_config(config), folder))
    model = measure("from_pretrained", load)
    optimizer = scrimp.optim.SGD(model.parameters(), momentum=0.9, offload=folder)
    model(torch.arange(4)[None]).logits.sum().backward()
    optimizer.step()
    measure("save", lambda: memory.save(model.state_dict(), folder / "weights"))
    measure("save state", lambda: memory.save(optimizer.state_dict(), folder / "state"))
    measure("save shards", lambda: model.save_pretrained(folder / "shards", max_shard_size="20MB"))
    measure("load", lambda: memory.load_weights(model, folder / "weights"))
    measure("load shards", lambda: memory.load_weights(model, folder / "shards"))
    measure(
        "load state", lambda: optimizer.load_state_dict(torch.load(folder / "state", mmap=True))
    )
    return rises


def test_the_model_is_never_whole_in_memory(tmp_path):
    [rises] = on_ranks(_rises, 1, tmp_path)
    assert rises.pop("plain") > 0.9
    assert max(rises.values()) < 0.5, rises
