import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from scrimp._torch_private import parallel as _private
from tests.support.ranks import on_ranks


def read_names(device):
    group = _private.own_group(
        dist.group.WORLD, "pinned", {"cpu": "gloo"}, device, read_names, range(2)
    )
    dist.all_reduce(count := torch.ones(()), group=group)
    assert count == 2 and group is not dist.group.WORLD

    wrapper = nn.parallel.DistributedDataParallel(nn.Linear(1, 1, bias=False))
    output = wrapper.module.weight.sum() * dist.get_rank()
    _private.expect_backward(wrapper, output)
    output.backward()
    assert wrapper.module.weight.grad == 0.5

    model = fully_shard(nn.Linear(4, 3))
    [(mesh, (weight, bias))] = _private.fsdp_units(model)
    assert mesh.size() == 2 and weight.sharded is model.weight and bias.name == "bias"
    assert (weight.module, weight.shape, weight.dim) == (model, (3, 4), 0)
    assert weight.shard_shape == torch.Size((2, 4))

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = fully_shard(nn.Linear(4, 3), mp_policy=policy, reshard_after_forward=True)
    model.bias.requires_grad_(False)
    [unit] = _private.FsdpGroup.all_of(model)
    sizes = unit.weight_bytes, unit.gradient_bytes, unit.reduced_bytes, unit.shard_bytes
    assert sizes == (2 * 20, 2 * 16, 4 * 16, 4 * 8) and unit.shards()[0] is model.weight
    assert unit.reduces and not unit.stays_gathered and not unit.gathered()
    model(torch.ones(4))
    model.set_requires_gradient_sync(False)
    model.set_reshard_after_backward(False)
    assert unit.stays_gathered and not unit.reduces and unit.gathered()[0].shape == (3, 4)


def test_each_private_name_is_where_it_was():
    on_ranks(read_names, 2)
