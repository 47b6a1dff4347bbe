import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import scrimp
from scrimp._swap.cell import Cell
from scrimp._swap.tensor import is_offloaded
from scrimp.memory import offload_activations, offload_weights
from tests.memory.swap_models import MODELS, Language, gradients
from tests.support import swapping
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

MIB = 1 << 20


def twins(build, route):
    model = build()
    return copy.deepcopy(model).to(route.device), offload_weights(model, route.to, route.device)


def train(model, optimizer, autocast=False, clip=False):
    torch.manual_seed(1)
    device = next(model.parameters()).device
    for step in range(3):
        for part in range(1 if optimizer.defaults.get("step_in_backward") else 2):
            with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
                loss = model(2 * step + part)
            loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=False)
        optimizer.step()
        optimizer.zero_grad(set_to_none=step == 0 or not clip)
    return model.state_dict()


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("build", MODELS)
def test_training_gives_the_same_bits(route, build, autocast):
    plain, swapped = twins(build, route)
    expected = train(plain, scrimp.optim.AdamW(plain.parameters()), autocast)
    optimizer = scrimp.optim.AdamW(swapped.parameters(), offload=route.to)
    assert_equal(train(swapped, optimizer, autocast), expected)
    assert any(map(is_offloaded, swapped.parameters()))


@pytest.mark.parametrize(
    ("build", "clip"),
    [
        (lambda params: torch.optim.Adam(params, foreach=False), True),
        (lambda params: torch.optim.SGD(params, 0.1, momentum=0.9, foreach=True), False),
        (lambda params: scrimp.optim.SGD(params, 0.1), True),
        (lambda params: scrimp.optim.Adam(params, max_grad_norm=0.1), False),
        (lambda params: scrimp.optim.Adam(params, state_bits=8, step_in_backward=True), False),
    ],
)
def test_any_optimizer_and_clipping(tmp_path, build, clip):
    pair = twins(Language, swapping.Route(tmp_path, torch.device("cpu")))
    assert_equal(*(train(model, build(model.parameters()), clip=clip) for model in pair))


class Adapted(nn.Module):
    def __init__(self, is_frozen):
        super().__init__()
        self.base = nn.Linear(1024, 1024).requires_grad_(not is_frozen)
        self.down, self.up = nn.Linear(1024, 2), nn.Linear(2, 1024)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@pytest.mark.parametrize(("is_frozen", "autocast"), [(True, False), (True, True), (False, False)])
def test_only_a_few_layers_are_ever_resident(route, is_frozen, autocast):
    plain, swapped = twins(lambda: nn.Sequential(*(Adapted(is_frozen) for _ in range(24))), route)
    x = torch.randn(2, 1024, device=route.device)

    def step(model):
        with torch.autocast(route.device.type, torch.bfloat16, enabled=autocast):
            loss = model(x).square().sum()
        loss.backward()

    assert swapping.allocated(lambda: step(swapped), route.device).peak < 48 * MIB
    step(plain)
    assert_equal(gradients(swapped), gradients(plain))


def test_each_weight_is_prefetched_once_the_order_is_known(tmp_path, monkeypatch):
    layers = offload_weights(nn.ModuleList(nn.Linear(1024, 1024) for _ in range(9)), tmp_path)
    layers.requires_grad_(False)

    def step():
        x = torch.ones(1, 1024, requires_grad=True)
        for number in (4, 1, 7, 0, 8, 2, 1, 5, 3, 6):
            x = layers[number](x)
        x.sum().backward()

    def read(cell, span, **options):
        was_prefetched.append(span in cell._arrivals)
        return plain_read(cell, span, **options)

    step(), step()
    was_prefetched, plain_read = [], Cell.read
    monkeypatch.setattr(Cell, "read", read)
    step()
    assert was_prefetched == [True] * 20


def test_with_checkpointing_and_offloaded_activations(tmp_path):
    pair = twins(Language, swapping.Route(tmp_path, torch.device("cpu")))
    for model in pair:
        torch.manual_seed(1)
        with offload_activations(tmp_path):
            (checkpoint(model, 0, use_reentrant=False) + model(1)).backward()
    assert_equal(*map(gradients, pair))


def test_state_dicts_are_plain_snapshots_that_keep_ties(route):
    plain, swapped = twins(Language, route)
    saved, file = swapped.state_dict(), io.BytesIO()
    assert list(saved) == list(plain.state_dict())
    assert {type(tensor) for tensor in saved.values()} == {torch.Tensor}
    assert type(swapped.head.state_dict()["weight"]) is torch.Tensor
    assert saved["head.weight"].data_ptr() == saved["embedding.weight"].data_ptr()
    assert swapped.head.weight is swapped.embedding.weight
    torch.save([saved, swapped.blocks[0].state_dict()], file)
    file.seek(0)
    assert_equal(torch.load(file), [plain.state_dict(), plain.blocks[0].state_dict()])
    other = Language().state_dict()
    swapped.load_state_dict(other)
    assert_equal(swapped.state_dict(), other)
    assert_equal(saved["positions"], plain.positions)
    assert_equal(copy.deepcopy(swapped).state_dict(), other)


def test_a_state_dict_takes_little_memory(tmp_path):
    model = offload_weights(nn.Linear(4096, 4096), tmp_path)
    assert swapping.allocated(model.state_dict, torch.device("cpu")).peak < 17 * MIB


def test_a_model_can_start_on_the_meta_device(route):
    plain = Language().to(route.device)
    with torch.device("meta"):
        empty = Language()
    offload_weights(empty, route.to, route.device)
    with pytest.raises(RuntimeError, match="no values yet"):
        empty()
    nn.init.xavier_uniform_(empty.head.weight)
    empty.load_state_dict(plain.state_dict())
    assert_equal(*(train(m, scrimp.optim.Adam(m.parameters())) for m in (plain, empty)))


EDITS = {
    "slice": lambda layer: layer.weight[3:9, ::2].mul_(2),
    "data": lambda layer: layer.weight.data.clamp_(-0.01, 0.01),
    "assign": lambda layer: setattr(layer.weight, "data", layer.weight * 3),
    "with itself": lambda layer: layer.weight[:64].add_(layer.weight[64:]),
    "index": lambda layer: layer.weight.__setitem__(layer.weight > 0, 1.0),
    "out": lambda layer: torch.neg(layer.weight, out=layer.weight),
    "bits": lambda layer: layer.weight.view(torch.int16)[:, ::2].zero_(),
    "a cast is a copy": lambda layer: layer.weight.bfloat16().zero_(),
    "a copy of a cast": lambda layer: layer.weight.copy_(layer.weight.half().t().mul_(2)),
    "half": lambda layer: layer.bfloat16(),
    "double": lambda layer: layer.double(),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_edits_act_as_on_a_resident_weight(route, edit):
    pair = twins(lambda: nn.Linear(128, 128), route)
    casts = [layer.weight.half() for layer in pair]
    for layer in pair:
        EDITS[edit](layer)
    assert_equal(*(layer.state_dict() for layer in pair))
    assert casts[0].tolist() == casts[1].tolist()
    assert is_offloaded(pair[1].weight)


def test_changing_a_weight_before_the_backward_still_raises(tmp_path):
    layer = offload_weights(nn.Linear(128, 128), tmp_path)
    layer(torch.ones(1, 128)).sum().backward()
    loss = layer(torch.ones(1, 128, requires_grad=True)).sum()
    scrimp.optim.SGD(layer.parameters()).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_full_disk_leaves_a_model_that_works(tmp_path):
    model = Language().eval()
    expected = model().detach()
    with swapping.file_size_limit(MIB // 4), pytest.raises(OSError, match="too large"):
        offload_weights(model, tmp_path)
    assert_equal(model(), expected)
    assert {type(tensor) for tensor in model.state_dict().values()} == {torch.Tensor}
    assert_equal(offload_weights(model, tmp_path)(), expected)
    assert is_offloaded(model.blocks[1].linear2.weight)


def test_inference_mode(tmp_path):
    pair = twins(
        lambda: nn.MultiheadAttention(64, 4), swapping.Route(tmp_path, torch.device("cpu"))
    )
    x, y = torch.randn(2, 5, 3, 64)
    with torch.inference_mode():
        assert_equal(*([layer(x, y, y), layer.state_dict()] for layer in pair))


def test_a_scaler_loads_one_gradient_at_a_time(tmp_path):
    model = offload_weights(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12))), tmp_path)
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters())
    scaler.scale(model(torch.ones(1024)).sum()).backward()
    expected = model[0].weight.grad / scaler.get_scale()
    assert swapping.allocated(lambda: scaler.unscale_(optimizer), expected.device).peak < 24 * MIB
    assert_equal(model[0].weight.grad.clone(), expected)


def test_refusals(tmp_path):
    model = Language()
    loss = model()
    with pytest.raises(RuntimeError, match="live graph"):
        offload_weights(model, tmp_path)
    del loss
    with pytest.warns(UserWarning, match="saves nothing"):
        offload_weights(model, "cpu")
    offload_weights(model, tmp_path)
    with pytest.raises(ValueError, match="offloaded already"):
        offload_weights(model, tmp_path.parent)
    saved = model.state_dict()
    with pytest.raises(RuntimeError, match="assign=True"):
        model.load_state_dict(saved, assign=True)
    model.load_state_dict(saved)
    with pytest.raises(RuntimeError, match="cannot move to meta"):
        model.positions.data = torch.empty(1, device="meta")
    with pytest.raises(RuntimeError, match="no address"):
        int(model.positions.data_ptr())
    with pytest.raises(RuntimeError, match="cannot reshape"), torch.no_grad():
        model.positions.t_()
    with pytest.raises(ValueError, match="buffer running_mean is on the meta"):
        offload_weights(nn.BatchNorm1d(2, device="meta"), tmp_path)


def train_under_ddp(device, directory):
    torch.manual_seed(0)
    results = []
    for model in twins(Language, swapping.Route(directory, device)):
        wrapper = nn.parallel.DistributedDataParallel(model)
        optimizer = scrimp.optim.Adam(model.parameters())
        for step in range(3):
            torch.manual_seed(step)
            wrapper(torch.distributed.get_rank() + step).backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append(model.state_dict())
    assert_equal(*results)


def test_under_ddp(tmp_path):
    on_ranks(train_under_ddp, 2, tmp_path)


def test_weights_at_an_odd_address(tmp_path):
    """Some published safetensors files have them, and transformers maps those."""
    plain, odd = nn.Linear(128, 128), nn.Linear(128, 128, bias=False)
    memory = torch.frombuffer(bytearray(plain.weight.nbytes + 1), dtype=torch.float32, offset=1)
    odd.weight.data = memory.view(128, 128).copy_(plain.weight.detach())
    assert odd.weight.data_ptr() % 4
    assert_equal(scrimp.memory.Swapper(tmp_path).send(memory).get(), memory)
    offload_weights(odd, tmp_path)
    odd.weight.cell.store.port.settle(0)
    assert_equal(odd.weight.clone(), plain.weight)
