import datetime

import torch

from scrimp import _torch_private
from tests.support.ranks import on_ranks


def read_names(device):
    group = torch.distributed.new_group(timeout=datetime.timedelta(seconds=77))
    assert _torch_private.group_timeout(group, device).total_seconds() == 77
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    assert _torch_private.divides_by_initial_world_size(model)
    with model.join(divide_by_initial_world_size=False):
        assert not _torch_private.divides_by_initial_world_size(model)


def test_distributed_names():
    on_ranks(read_names, 1)


def test_version():
    tensor = torch.ones(1)
    assert _torch_private.version(tensor) + 1 == _torch_private.version(tensor.add_(1))
