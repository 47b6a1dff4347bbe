import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

from scrimp._torch_private import parallel as _private
from tests.support.ranks import on_ranks


def read_names(device):
    group = _private.own_group(dist.group.WORLD, "pinned", {"cpu": "gloo"}, device, read_names)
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


def test_each_private_name_is_where_it_was():
    on_ranks(read_names, 2)
