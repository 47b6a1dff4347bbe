import copy
import io
from functools import partial

import pytest
import torch
from torch import nn

from scrimp import _ops, optim
from scrimp._swap.tensor import is_offloaded
from scrimp.optim import _state, _streaming
from tests.support import swapping
from tests.support.tensors import assert_equal

MIB = 1 << 20
RULES = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adagrad": partial(optim.Adagrad, momentum=0.5, initial_accumulator_value=0.3),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "adam": partial(optim.Adam, amsgrad=True),
    "adamw": partial(optim.AdamW, max_grad_norm=1.0),
}


@pytest.fixture
def _small_windows(monkeypatch):
    for module in (_state, _streaming):
        monkeypatch.setattr(module, "WINDOW", 1 << 15)


def new_params(device, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = (), (0,), (7,), (301, 333), (1 << 15,), (9000,), (9001,), (64, 32, 3, 5)
    tensors = [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
    tensors[-1] = tensors[-1].to(memory_format=torch.channels_last)
    tensors += [torch.randn(200, 400, dtype=dtype, device=device)[:, ::2]]
    return list(map(nn.Parameter, tensors))


def take_steps(optimizer, steps):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        torch.manual_seed(step)
        for number, param in enumerate(params):
            param.grad = None if (number, step) == (5, 1) else torch.randn_like(param)
            param.data.mul_(0.99)
        optimizer.param_groups[0]["lr"] *= 0.9
        optimizer.step()
    return params, optimizer.state_dict()["state"]


@pytest.mark.usefixtures("_small_windows")
@pytest.mark.parametrize(
    ("rule", "bits", "dtype"),
    [
        *((rule, 32, torch.float32) for rule in RULES),
        ("adamw", 16, torch.bfloat16),
        ("adam", 8, torch.float16),
        ("adagrad", 4, torch.float32),
        ("adam", 32, torch.complex64),
    ],
)
def test_results_equal_the_resident_optimizers(route, rule, bits, dtype):
    resident, swapped = (
        RULES[rule](new_params(route.device, dtype), state_bits=bits, offload=to)
        for to in (None, route.to)
    )
    assert_equal(take_steps(swapped, range(3)), take_steps(resident, range(3)))
    assert any(map(is_offloaded, swapped.state[swapped.param_groups[0]["params"][3]].values()))


@pytest.mark.usefixtures("_small_windows")
@pytest.mark.parametrize("bits", [32, 8])
def test_checkpoints_move_between_resident_and_offloaded(route, bits):
    expected = take_steps(optim.AdamW(new_params(route.device), state_bits=bits), range(4))
    params, file = new_params(route.device), None
    for step, to in enumerate((route.to, route.to, None, route.to)):
        optimizer = optim.AdamW(params, state_bits=bits, offload=to)
        if file:
            optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
            assert is_offloaded(optimizer.state[params[3]]["exp_avg"]) == bool(to)
        actual, file = take_steps(optimizer, [step]), io.BytesIO()
        torch.save(optimizer.state_dict(), file)
    assert_equal(actual, expected)


def test_export_and_deepcopy(tmp_path):
    pair = [optim.Adam(new_params("cpu"), state_bits=8, offload=to) for to in (None, tmp_path)]
    for optimizer in pair:
        take_steps(optimizer, range(2))
    exports = [optimizer.export_state_dict() for optimizer in pair]
    assert_equal(*(export["state"] for export in exports))
    assert exports[0]["param_groups"] == exports[1]["param_groups"]
    twin = copy.deepcopy(pair[1])
    assert_equal(take_steps(twin, [2]), take_steps(pair[0], [2]))
    assert is_offloaded(twin.state[twin.param_groups[0]["params"][3]]["exp_avg"])


def test_neither_stepping_nor_saving_brings_the_state_to_the_device(route):
    param = nn.Parameter(torch.zeros(12 * MIB, device=route.device))
    param.grad = torch.ones_like(param)
    optimizer = optim.Adam([param], offload=route.to)
    work = [optimizer.step, optimizer.step]
    if route.to != "cpu" or route.device.type == "cuda":
        work.append(optimizer.state_dict)
    assert max(swapping.allocated(job, route.device).peak for job in work) < 42 * MIB
    if route.to != "cpu":
        assert swapping.disk_bytes(route.to) <= 1.05 * 96 * MIB


@pytest.mark.usefixtures("_small_windows")
def test_with_cpu_the_kernel_steps_on_host_copies_while_others_travel(tmp_path, monkeypatch):
    def step(call, *arguments, **options):
        assert call.weights[0].untyped_storage().data_ptr() != param.data_ptr()
        arrived.append(int((param[:: 1 << 15] != 0).sum()))
        plain_step(call, *arguments, **options)

    param, arrived, plain_step = nn.Parameter(torch.zeros(6 << 15)), [], _ops.step
    param.grad = torch.ones_like(param)
    monkeypatch.setattr(_ops, "step", step)
    with swapping.use("emulated-pinned", tmp_path):
        optim.Adam([param], offload="cpu").step()
    # The emulator copies only when something waits. Nothing has for the last window's weights.
    assert arrived == [0, 0, 1, 2, 3, 4]
    assert (param != 0).all()


def test_a_scaler_skips_a_step_and_sparse_gradients_work(tmp_path):
    results = []
    for to in (None, tmp_path):
        torch.manual_seed(0)
        tables = nn.Embedding(500, 16), nn.Embedding(500, 16, sparse=True)
        groups = [{"params": tables[0].weight, "max_grad_norm": 1.0}, {"params": tables[1].weight}]
        optimizer, scaler = optim.Adagrad(groups, offload=to), torch.amp.GradScaler("cpu")
        for factor in (1.0, float("inf"), 2.0):
            loss = sum(table(torch.tensor([1, 7, 7])).sum() for table in tables)
            scaler.scale(loss * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        results.append(([table.weight for table in tables], optimizer.state_dict()["state"]))
    assert_equal(*results)
    assert results[1][1][0]["step"] == 2


def test_a_full_disk_raises_before_any_weight_changes(tmp_path):
    optimizer = optim.Adam(new_params("cpu"), offload=tmp_path)
    params = optimizer.param_groups[0]["params"]
    for param in params:
        param.grad = torch.ones_like(param)
    with swapping.file_size_limit(MIB), pytest.raises(OSError, match="too large"):
        optimizer.step()
    assert_equal(params, new_params("cpu"))
    assert_equal(take_steps(optimizer, [0]), take_steps(optim.Adam(new_params("cpu")), [0]))


def test_bad_places(tmp_path):
    params = new_params("cpu")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        optim.SGD([{"params": params, "offload": tmp_path / "nowhere"}])
    with pytest.raises(TypeError, match="offload is True"):
        optim.SGD(params, offload=True)
    with pytest.warns(UserWarning, match="saves nothing"):
        optim.Adam(params, offload="cpu")
