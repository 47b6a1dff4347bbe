import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

from tests.optim.helpers import ours, torchs
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal


def new_model(mesh=None):
    torch.manual_seed(0)
    # 37 rows split unevenly, and one row leaves the other ranks' shards empty.
    model = nn.Sequential(nn.Linear(30, 37), nn.Tanh(), nn.Linear(37, 1))
    return model if mesh is None else fully_shard(model, mesh=mesh)


def new_mesh():
    if dist.get_world_size() == 4:
        return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    return init_device_mesh("cpu", (dist.get_world_size(),))


def train(model, optimizer, steps, before_step=lambda: None):
    for step in steps:
        optimizer.zero_grad()
        model(
            torch.randn(8, 30, generator=torch.Generator().manual_seed(step))
        ).square().mean().backward()
        before_step()
        optimizer.step()
    return [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]


def sharded_run(device, options):
    model = new_model(new_mesh())
    optimizer = ours("AdamW", model.parameters(), **options)
    return train(model, optimizer, range(4)), optimizer.grad_norm


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(3, {"max_grad_norm": 0.1}), (4, {"max_grad_norm": 0.1}), (2, {"step_in_backward": True})],
)
def test_it_matches_torch_on_one_process(ranks, options):
    model, norms = new_model(), [None]

    def clip():
        if "max_grad_norm" in options:
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))

    expected = train(model, torchs("AdamW", model.parameters()), range(4), clip)
    assert_close(on_ranks(sharded_run, ranks, options), [(expected, norms[-1])] * ranks)


def resumed_run(device, bits, folder):
    def build():
        model = new_model(mesh)
        return model, ours("AdamW", model.parameters(), state_bits=bits)

    mesh = new_mesh()
    first, second = build(), build()
    train(*first, range(3))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    loaded = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    exported = second[1].export_state_dict()["state"][0]["exp_avg"].full_tensor()
    return train(*first, range(3, 6)), train(*second, range(3, 6)), exported


@pytest.mark.parametrize(("ranks", "bits"), [(3, 32), (2, 16), (3, 8), (4, 4)])
def test_distributed_checkpoint_resumes_bit_for_bit(ranks, bits, tmp_path):
    model = new_model()
    oracle = torchs("AdamW", model.parameters())
    train(model, oracle, range(3))
    mean = oracle.state[model[0].weight]["exp_avg"]
    results = on_ranks(resumed_run, ranks, bits, tmp_path)
    for straight, resumed, exported in results:
        assert_equal([straight, resumed], [results[0][0]] * 2)
        assert (exported - mean).norm() < {32: 1e-5, 16: 0.01, 8: 0.05, 4: 0.4}[bits] * mean.norm()
