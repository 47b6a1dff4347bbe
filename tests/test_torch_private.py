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


def test_pause_gpu(monkeypatch):
    asked = []
    monkeypatch.setattr(torch._C, "_cuda_sleep", asked.append, raising=False)
    _torch_private.pause_gpu(7)
    assert asked == [7]


def test_version():
    tensor = torch.ones(1)
    assert _torch_private.version(tensor) + 1 == _torch_private.version(tensor.add_(1))


def test_views_and_backwards():
    tensor, numbers = torch.ones(2, requires_grad=True), []
    assert _torch_private.base(tensor[:1]) is _torch_private.base(tensor) is tensor
    assert not _torch_private.is_held_elsewhere(torch.nn.Parameter(torch.ones(1)))
    tensor.register_hook(lambda _: numbers.append(_torch_private.backward_number()))
    assert _torch_private.is_held_elsewhere(tensor)
    for _ in range(2):
        tensor.sum().backward()
    assert _torch_private.backward_number() == -1 < numbers[0] != numbers[1]


def test_a_storage_s_holders():
    tensor = torch.ones(2)
    assert _torch_private.has_its_storage_alone(tensor)
    param = torch.nn.Parameter(tensor)
    assert not _torch_private.has_its_storage_alone(param)
    del tensor
    assert _torch_private.has_its_storage_alone(param)


def test_trees():
    leaves, structure = _torch_private.tree_flatten({"a": [1, "b"]})
    assert leaves == _torch_private.tree_leaves(({"a": 1}, "b")) == [1, "b"]
    doubled = _torch_private.tree_map_only(int, lambda n: 2 * n, leaves)
    assert _torch_private.tree_unflatten(doubled, structure) == {"a": [2, "b"]}


def test_dispatch_and_tensors_without_storage():
    class Hollow(torch.Tensor):
        __torch_function__ = _torch_private.NO_TORCH_FUNCTION
        __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

    class Listening(_torch_private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            heard.append((func, _torch_private.written_arguments(func, args, kwargs)))
            return func(*args, **kwargs)

    tensor, heard = torch.ones(2, 3).t(), []
    hollow = _torch_private.without_storage(Hollow, tensor, tensor.device)
    assert (type(hollow), hollow.stride(), hollow.data_ptr()) == (Hollow, (1, 3), 0)
    assert _torch_private.DATA.__get__(tensor).data_ptr() == tensor.data_ptr()
    with Listening():
        tensor.add_(tensor).half()
    assert heard == [(torch.ops.aten.add_.Tensor, [tensor]), (_torch_private.CAST, [])]
