"""The branches that only NCCL and a GPU take, run on the CPU against stand-ins for both."""

import threading
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.overrides import TorchFunctionMode

from scrimp._torch_private.parallel import own_group
from scrimp.distributed import compress, compress_fsdp
from scrimp.distributed._comm.mesh import ProcessGroupCommunicator
from scrimp.distributed._sharded.owners import Owner
from tests.distributed import divided
from tests.distributed.helpers import Net, new_params, set_gradients, sharded, train, weights_of
from tests.support import cuda_stand_in
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal
from tests.support.threads import on_threads


def as_nccl(launches):
    """Has gloo's communicators say that they are NCCL's, and log what they start and where."""
    ProcessGroupCommunicator.waits_on_stream = True
    ProcessGroupCommunicator.has_host_messages = False
    ProcessGroupCommunicator.control_device = torch.device("cpu")
    groups = []

    def logging(name):
        launch = getattr(ProcessGroupCommunicator, name)

        def logged(self, tensor, *arguments):
            groups.extend([self._group] * (self._group not in groups))
            launches.append((name, groups.index(self._group), threading.current_thread().name))
            return launch(self, tensor, *arguments)

        return logged

    for name in ("_all_reduce", "_all_to_all", "_all_gather", "broadcast"):
        setattr(ProcessGroupCommunicator, name, logging(name))


def train_net(launches, mesh=None, **options):
    model = Net()
    if mesh:
        options |= {"mesh": divided.mesh_of("stage"), "data_dim": "data"}
    optimizer = sharded(model.parameters(), "AdamW", lr=0.01, max_grad_norm=0.1, **options)
    for step in range(4):
        optimizer.zero_grad()
        # A spike, so that the residuals have to follow the clip.
        loss = model(step, uses_optional=step % 2 != (0, 1, 1, 0)[dist.get_rank()]) * (
            1 + 99 * (step == 1)
        )
        with cuda_stand_in.backward_on_another_thread():
            loss.backward()
        optimizer.step()
        dist.all_reduce(loss.detach())
        launches.append(("the user's own", None, threading.current_thread().name))
    optimizer.flush()
    return weights_of(model), optimizer.grad_norm, optimizer.full_state_dict()["pending"]["params"]


def on_gloo_and_as_nccl(_, options):
    expected, launches = train_net([], **options), []
    as_nccl(launches)
    with cuda_stand_in.use(devices=4, current=dist.get_rank()) as cuda:
        assert_equal(train_net(launches, **options), expected)
    assert cuda.contexts == {dist.get_rank()}
    return launches


@pytest.mark.parametrize(
    "options", [{}, {"double_buffer": True}, {"double_buffer": True, "mesh": True}], ids=str
)
def test_under_nccl_every_collective_starts_from_one_thread_in_one_order(options):
    logs = on_ranks(on_gloo_and_as_nccl, 4, options, fresh=True)
    assert logs == [logs[0]] * 4 and {thread for *_, thread in logs[0]} == {"MainThread"}
    assert sum(name == "_all_to_all" for name, *_ in logs[0]) >= 4


def test_with_overlap_the_ranks_start_our_collectives_in_one_order():
    logs = on_ranks(on_gloo_and_as_nccl, 2, {"overlap": True}, fresh=True)
    first, second = ([(name, group) for name, group, _ in log] for log in logs)
    assert first == second and {thread for *_, thread in logs[0]} != {"MainThread"}


def on_the_second_gpu(_):
    params, plain = new_params(), new_params()
    expected = train(sharded(plain, max_grad_norm=1.0), plain, range(3))
    with cuda_stand_in.use(current=1) as cuda:
        optimizer = sharded(params, double_buffer=True, max_grad_norm=1.0)
        train(optimizer, params, range(3))
        optimizer.flush()
    assert_equal(params, expected)
    assert cuda.contexts == {1} and len({call.thread for call in cuda.calls}) == 2
    # In each step the second stream waits for the caller's, and then the caller's for it.
    waits = [[stream.cuda_stream for stream in call.details] for call in cuda.named("wait_stream")]
    assert waits == [[1, 0], [0, 1]] * 3


def test_gloos_thread_opens_no_context_on_the_first_gpu():
    on_ranks(on_the_second_gpu, 2)


def test_the_weights_that_the_second_stream_reads_last_until_it_has_been_waited_for():
    copies, context = [], Owner.context

    def spy(*arguments):
        made = context(*arguments)
        copies.extend(map(weakref.ref, made.weights.values()))
        return made

    def run(comm):
        params = new_params()
        optimizer = sharded(params, "SGD", weight_decay=0.1, double_buffer=True, process_group=comm)
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        assert copies and all(copy() is not None for copy in copies)
        optimizer.flush()
        assert all(copy() is None for copy in copies)

    with mock.patch.object(Owner, "context", spy):
        on_threads(run, 1, backend="nccl")


def nccl_arguments(device, is_eager):
    """What NCCL's class is given for the subgroup of the odd ranks. gloo does its work."""
    parent, given = dist.new_group([1, 3]), []
    if dist.get_rank() % 2 == 0:
        return

    def build(store, rank, size, options, *rest):
        given.extend([rank, size, options.global_ranks_in_group, *rest])
        return dist.ProcessGroupGloo(store, rank, size)

    build.Options = SimpleNamespace
    classes = {"ProcessGroupNCCL": build, "ProcessGroupNCCL2": build if is_eager else None}
    with mock.patch.multiple(dist, create=True, **classes):
        group = own_group(
            parent, "odd", {"cpu": "nccl", "cuda": "unused"}, device, build, range(parent.size())
        )
    dist.all_reduce(count := torch.ones(()), group=group)
    assert count == 2 and given == [dist.get_rank() // 2, 2, [1, 3], *[device] * is_eager]


@pytest.mark.parametrize("is_eager", [False, True])
def test_our_nccl_group_is_told_its_ranks_and_its_device(is_eager):
    on_ranks(nccl_arguments, 4, is_eager)


class HostReads(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        is_read = name in ("tolist", "item", "cpu", "__bool__", "__float__", "__int__", "__index__")
        if is_read and not any(getattr(arg, "is_on_host", False) for arg in args):
            self.names.append(name)
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            is_copied = name == "to" and args[1:] == ("cpu",) and kwargs == {"non_blocking": True}
            if is_copied or any(getattr(arg, "is_on_host", False) for arg in args):
                result = result.view_as(result)
                result.is_on_host = True
        return result


def reads_in_steps(_, options):
    as_nccl([])
    params, reads = new_params(), []
    if options.pop("mesh", False):
        options |= {"mesh": divided.mesh_of("stage"), "data_dim": "data"}
    with cuda_stand_in.use():
        optimizer = sharded(params, "AdamW", max_grad_norm=1.0, **options)
        for step in range(3):
            set_gradients(params, step)
            # As a GradScaler hands them over.
            optimizer.grad_scale, optimizer.found_inf = torch.tensor(2.0), torch.tensor(0.0)
            with HostReads() as mode:
                optimizer.step()
            reads.append(mode.names)
    return reads


@pytest.mark.parametrize("options", [{}, {"double_buffer": True}, {"mesh": True}], ids=str)
def test_a_step_waits_for_the_device_once(options):
    assert on_ranks(reads_in_steps, 4, options, fresh=True) == [[["tolist"]] * 3] * 4


class CountingScaler:
    reads = 0

    def get_scale(self):
        self.reads += 1
        return 1.0


def scale_reads(_):
    scalers, models = (CountingScaler(), CountingScaler()), (divided.network(), divided.network())
    for module in (*models[0], models[0]):
        fully_shard(module)
    compress_fsdp(models[0], grad_scaler=scalers[0])
    wrapper = nn.parallel.DistributedDataParallel(models[1], bucket_cap_mb=0.001)
    compress(wrapper, grad_scaler=scalers[1])
    for step in range(3):
        for model in (models[0], wrapper):
            divided.loss_of(model, step, 0).backward()
    return [scaler.reads for scaler in scalers]


def test_a_backward_reads_the_loss_scale_once():
    assert on_ranks(scale_reads, 2) == [[3, 3]] * 2
