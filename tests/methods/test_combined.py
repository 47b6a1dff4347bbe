"""Each method works with scrimp's other features, or refuses them with a reason."""

import copy
import re

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import scrimp
from scrimp.codecs import Exact
from scrimp.methods import AuxNet, Interlocked, LiftedBregman, Multilevel
from tests.methods.helpers import WIDTH, batch, chain, gradients_of, layer, optimizer_step
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal


def wide():
    """Its weights are large enough to be offloaded, and it saves enough to be worth a plan."""
    return nn.Sequential(nn.Linear(WIDTH, 1024), nn.Tanh(), nn.GELU(), nn.Linear(1024, WIDTH))


def interlocked(part=layer):
    return Interlocked([part() for _ in range(3)], [layer(), layer()], cross_entropy)


def auxnet(part=layer):
    return AuxNet([part() for _ in range(3)], [layer(), layer()], cross_entropy, rounds=2)


def lifted(_=None):
    return LiftedBregman(nn.Sequential(nn.Linear(WIDTH, 1024), nn.ReLU(), nn.Linear(1024, 3)))


def multilevel(part=layer):
    first, last = chain(2)
    return Multilevel(first, [part(), part()], last, cross_entropy, levels=2)


WITH_BACKWARD, ALL = [interlocked, auxnet], [interlocked, auxnet, lifted, multilevel]


def parts_of(model):
    return model.blocks if isinstance(model, Multilevel) else model.stages


def trained(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        if hasattr(model, "step"):
            model.step(*batch(step))
        else:
            optimizer_step(model, optimizer, step)
    return [param.detach().clone() for param in model.parameters()]


@pytest.mark.parametrize("build", WITH_BACKWARD)
@pytest.mark.parametrize("early", [False, True])
def test_scrimps_optimizers_may_step_in_the_backward(build, early):
    model = build()
    twin = copy.deepcopy(model)
    ours = scrimp.optim.SGD(model.parameters(), lr=0.1, step_in_backward=early)
    assert_close(trained(model, ours), trained(twin))


@pytest.mark.parametrize("build", ALL)
def test_weights_may_be_offloaded(build, tmp_path):
    model = build(wide)
    expected = trained(copy.deepcopy(model))
    assert_equal(trained(scrimp.memory.offload_weights(model, tmp_path)), expected)


@pytest.mark.parametrize("build", [*WITH_BACKWARD, multilevel])
def test_activations_may_be_offloaded(build, tmp_path):
    model = build(wide)
    expected = trained(copy.deepcopy(model))
    with scrimp.memory.offload_activations(tmp_path):
        assert_equal(trained(model), expected)


@pytest.mark.parametrize("build", WITH_BACKWARD)
def test_each_module_may_have_a_budget(build):
    model = build(lambda: nn.Sequential(*(wide() for _ in range(4))))
    expected = trained(copy.deepcopy(model))
    plans = [scrimp.memory.fit(stage, "80%") for stage in parts_of(model)]
    assert_equal(trained(model), expected)
    # The total has two sizes: what is kept, and what is recomputed.
    assert all(re.search(r"total( +[\d.]+ .iB){2}", plan.report()) for plan in plans)


@pytest.mark.parametrize("build", [*WITH_BACKWARD, multilevel])
def test_each_module_may_be_compiled(build):
    # Shapes that an earlier test compiled would make these dynamic.
    torch.compiler.reset()
    model = build(wide)
    expected = trained(copy.deepcopy(model))
    parts = parts_of(model)
    for number, part in enumerate(parts):
        parts[number] = torch.compile(part, backend="aot_eager", fullgraph=True)
    with torch._functorch.config.patch(donated_buffer=torch.__version__ >= "2.12"):
        assert_close(trained(model), expected)
    torch.compiler.reset()


def replicas(_, build, how):
    model = build()
    twin, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
    if how == "ShardedOptimizer":
        optimizer = scrimp.distributed.ShardedOptimizer(
            model.parameters(), torch.optim.SGD, lr=0.1, codec=Exact()
        )
    elif how == "LocalSteps":
        optimizer = scrimp.distributed.LocalSteps(
            optimizer, 1, codec=Exact(), outer_lr=1.0, outer_momentum=0.0
        )
    else:
        for parts in model.children():
            for number, part in enumerate(parts):
                parts[number] = DistributedDataParallel(part)
                if how == "compress":
                    scrimp.distributed.compress(parts[number], Exact())
    for step in range(3):
        optimizer_step(model, optimizer, 2 * step + dist.get_rank())
        twin.zero_grad()
        for rank in range(2):
            twin.backward(*batch(2 * step + rank, 64), scale=0.5)
        torch.optim.SGD(twin.parameters(), lr=0.1).step()
    assert_close(list(model.parameters()), list(twin.parameters()))


@pytest.mark.parametrize("build", WITH_BACKWARD)
@pytest.mark.parametrize("how", ["ShardedOptimizer", "LocalSteps", "DDP", "compress"])
def test_replicas_step_along_their_mean_gradient(build, how):
    on_ranks(replicas, 2, build, how)


def wrapped_whole(_):
    for build in ALL:
        for wrap in (DistributedDataParallel, lambda model: scrimp.memory.fit(model, "80%")):
            model = build()
            before, wrapper = copy.deepcopy(list(model.parameters())), wrap(model)
            with pytest.raises(RuntimeError, match=r"DDP or memory\.fit around it"):
                trained(model)
            assert_equal(list(model.parameters()), before)
            assert not any(gradients_of(model))
            del wrapper


def test_a_wrapper_around_the_whole_is_refused():
    on_ranks(wrapped_whole, 1)
