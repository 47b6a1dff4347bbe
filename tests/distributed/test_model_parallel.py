"""ShardedOptimizer on one dimension of a mesh: tensor parallelism, FSDP in a node, a pipeline."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from scrimp.codecs import Exact
from scrimp.distributed import merge_state_dicts
from tests.distributed import divided
from tests.distributed.divided import ADAM, LIMIT, LONG_RUN, SGD, STEPS, run, whole_weights
from tests.distributed.helpers import sharded
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

EXACT = SGD | {"codec": Exact(), "max_grad_norm": LIMIT}


def tensor_parallel(mesh):
    model = divided.network()
    parallelize_module(model[0], mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    # Each rank normalises half of the rows here, so its gradients are partial sums.
    parallelize_module(model[1], mesh, {"norm": SequenceParallel(sequence_dim=0)})
    plan = {"up": ColwiseParallel(input_layouts=Shard(0)), "down": RowwiseParallel()}
    parallelize_module(model[1], mesh, plan)
    model[1].norm.register_forward_pre_hook(lambda _, x: by_rows(x[0], mesh), prepend=True)
    return model


def by_rows(x, mesh):
    return dist.tensor.DTensor.from_local(x, mesh, [Replicate()]).redistribute(mesh, [Shard(0)])


def fully_sharded(mesh):
    model = divided.network()
    for module in [*model, model]:
        fully_shard(module, mesh=mesh)
    return model


class OnMesh:
    """This rank's place on a 2 x 2 mesh, whose inner dimension `divide` spreads the model over."""

    def __init__(self, divide):
        self.mesh, self.divide = divided.mesh_of("inner"), divide
        # FSDP's ranks each have rows of their own, and tensor parallelism's share theirs.
        self.replicas = 4 if divide is fully_sharded else 2
        self.replica = dist.get_rank() * self.replicas // 4
        self.options = {"mesh": self.mesh, "data_dim": "data"}

    def build(self, name="SGD", by_group=False, **options):
        model = self.divide(self.mesh["inner"])
        where = {"process_group": self.mesh["data"].get_group()} if by_group else self.options
        return model, sharded(model.parameters(), name, **where | options)


each_division = pytest.mark.parametrize("divide", [tensor_parallel, fully_sharded])


def exact_run(device, divide, options):
    place = OnMesh(divide)
    reference, its_optimizer, norms = divided.single_process(place.replicas)
    model, optimizer = place.build(**EXACT | options)
    assert_close(run(model, optimizer, place.replica, range(STEPS)), norms)
    assert_close(whole_weights(model), whole_weights(reference))

    # The full state is the single process's, and that loads onto the mesh.
    theirs = its_optimizer.state_dict()
    for number, state in optimizer.full_state_dict()["state"].items():
        assert_close(state["momentum_buffer"], theirs["state"][number]["momentum_buffer"])
    optimizer = sharded(model.parameters(), "SGD", **place.options | EXACT)
    optimizer.load_state_dict(theirs)
    run(model, optimizer, place.replica, [STEPS])
    further, *_ = divided.single_process(place.replicas, STEPS + 1)
    assert_close(whole_weights(model), whole_weights(further))

    # One rank's NaN in its own shard stops all four.
    before = whole_weights(model)
    model[0].up.weight.grad.to_local()[0, 0] = torch.nan if dist.get_rank() == 3 else 0
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_equal(whole_weights(model), before)


@each_division
@pytest.mark.parametrize(
    "options", [{"name": torch.optim.SGD}, {"by_group": True}, {"overlap": True}], ids=str
)
def test_dtensors_train_as_one_process_does(divide, options):
    on_ranks(exact_run, 4, divide, options)


def with_checkpoints(device, divide, folder):
    place = OnMesh(divide)
    options = ADAM | {"name": "AdamW", "double_buffer": True, "max_grad_norm": 1.0}
    first, second = place.build(**options), place.build(**options)
    run(*first, place.replica, range(2))
    dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
    loaded = dict(zip("mo", get_state_dict(*second), strict=True))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    parts, whole = [None] * 4, copy.deepcopy(first[1].full_state_dict())
    dist.all_gather_object(parts, first[1].state_dict())
    with pytest.raises(ValueError, match=r"at inner [01] of 2, but this is rank . of 2 at inner"):
        second[1].load_state_dict(parts[dist.get_rank() ^ 1])
    with pytest.raises(ValueError, match="hold only the shards at inner 0 of 2"):
        merge_state_dicts(parts[::2])
    for model, optimizer in (first, second):
        run(model, optimizer, place.replica, range(2, 4))
    assert_equal(whole_weights(second[0]), whole_weights(first[0]))
    second[1].load_state_dict(whole)
    assert_close(second[1].full_state_dict()["pending"], whole["pending"])


@each_division
def test_dtensors_resume_from_a_checkpoint(divide, tmp_path):
    on_ranks(with_checkpoints, 4, divide, tmp_path)


def long_run(device, divide):
    place = OnMesh(divide)
    model, optimizer = place.build("AdamW", **ADAM)
    run(model, optimizer, place.replica, range(LONG_RUN))
    return whole_weights(model), place.replicas


@each_division
def test_dtensors_converge_with_the_default_codec(divide):
    results = on_ranks(long_run, 4, divide)
    # With the copies that both halves of a replica hold.
    assert_equal(results, [results[0]] * 4)
    divided.assert_converged(*results[0])


def pipelined(mesh, schedule_class, steps, name, options):
    index, norms = mesh["stage"].get_local_rank(), []
    block = divided.network()[index]
    stage = PipelineStage(block, index, 2, torch.device("cpu"), group=mesh["stage"].get_group())
    schedule = schedule_class(stage, 4, loss_fn=mse_loss)
    optimizer = sharded(block.parameters(), name, mesh=mesh, data_dim="data", **options)
    for step in range(steps):
        x, y = divided.batch(step, mesh["data"].get_local_rank())
        optimizer.zero_grad()
        schedule.step(x) if index == 0 else schedule.step(target=y)
        optimizer.step()
        norms.append(optimizer.grad_norm)
    optimizer.flush()
    return block, optimizer, norms


each_schedule = pytest.mark.parametrize("schedule", [ScheduleGPipe, Schedule1F1B])


def exact_pipeline(device, schedule):
    mesh = divided.mesh_of("stage")
    reference, _, expected_norms = divided.single_process(2)
    block, optimizer, norms = pipelined(mesh, schedule, STEPS, "SGD", EXACT)
    assert_close(norms, expected_norms)
    assert_close(whole_weights(block), whole_weights(reference[dist.get_rank() % 2]))

    parts = [None, None]
    dist.all_gather_object(parts, optimizer.state_dict(), mesh["data"].get_group())
    assert_close(merge_state_dicts(parts)["state"], optimizer.full_state_dict()["state"])
    before = whole_weights(block)
    block.up.weight.grad[0, 0] = torch.inf if dist.get_rank() == 0 else 0
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_equal(whole_weights(block), before)


@each_schedule
def test_pipelines_train_as_one_process_does(schedule):
    on_ranks(exact_pipeline, 4, schedule)


def double_buffered_pipeline(device):
    options = EXACT | {"double_buffer": True}
    block, *_ = pipelined(divided.mesh_of("stage"), Schedule1F1B, 1, "SGD", options)
    reference, *_ = divided.single_process(2, 1)
    assert_close(whole_weights(block), whole_weights(reference[dist.get_rank() % 2]))


def test_a_double_buffer_clips_its_first_update_across_the_stages():
    on_ranks(double_buffered_pipeline, 4)


def long_pipeline(device, schedule):
    return whole_weights(pipelined(divided.mesh_of("stage"), schedule, LONG_RUN, "AdamW", ADAM)[0])


@each_schedule
def test_pipelines_converge_with_the_default_codec(schedule):
    results = on_ranks(long_pipeline, 4, schedule)
    assert_equal(results[:2], results[2:])
    divided.assert_converged(results[0] + results[1], 2)


class Pieces:
    """What the refusals below are put together from."""

    def __init__(self):
        self.mesh, self.rank = divided.mesh_of("inner"), dist.get_rank()
        self.split, self.plain = tensor_parallel(self.mesh["inner"]), divided.network()
        self.diagonal, _ = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])
        self.on_mesh = {"mesh": self.mesh, "data_dim": "data"}


# Each message, and the model and the options that earn it.
REFUSALS = {
    r"DTensor over ranks \[., .\], but gradients would be averaged over": lambda p: (p.split, {}),
    "but gradients would be averaged over": lambda p: (p.split, p.on_mesh | {"data_dim": "inner"}),
    "at inner . of 2, and rank 1 has .* at inner": lambda p: (
        p.split,
        {"process_group": p.diagonal},
    ),
    r"DTensor over ranks \[0, 1, 2, 3\]": lambda p: (fully_sharded(p.mesh), p.on_mesh),
    "use compress_fsdp": lambda _: (
        fully_sharded(init_device_mesh("cpu", (4,), mesh_dim_names=("data",))),
        {},
    ),
    "build both from one mesh": lambda p: (p.split, p.on_mesh | {"mesh": p.mesh["data"]}),
    r"data_dim is None.*\('data', 'inner'\)": lambda p: (p.plain, {"mesh": p.mesh}),
    "pass mesh= too": lambda p: (p.plain, {"data_dim": "data"}),
    "both process_group and mesh": lambda p: (p.plain, p.on_mesh | {"process_group": p.diagonal}),
    "process_group is a DeviceMesh": lambda p: (p.plain, {"process_group": p.mesh["data"]}),
    "so it is a pipeline": lambda p: (p.plain, p.on_mesh | {"overlap": True}),
    # One rank's mistake reaches the rank that shares no group with it.
    "data_dim='inner'": lambda p: (
        p.plain,
        p.on_mesh | {"data_dim": "data" if p.rank else "inner"},
    ),
    "bucket_size is 0": lambda p: (p.plain, p.on_mesh | {"bucket_size": min(p.rank, 1)}),
    "size is 0": lambda p: (
        p.split,
        {"process_group": p.mesh["data"].get_group(), "bucket_size": min(p.rank, 1)},
    ),
    "rank 0 has 6 parameters, and rank 1 has 12": lambda p: (
        p.plain[: 1 + bool(p.rank)],
        p.on_mesh,
    ),
}


def refused(device, message):
    model, options = REFUSALS[message](Pieces())
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        sharded(model.parameters(), **options)


@pytest.mark.parametrize("message", REFUSALS)
def test_a_mesh_that_cannot_work_is_refused_on_every_rank(message):
    on_ranks(refused, 4, message)


def outside_the_mesh(device):
    pair, rank = DeviceMesh("cpu", [0, 1], mesh_dim_names=("data",)), dist.get_rank()
    if rank > 1:
        with pytest.raises(ValueError, match=f"rank {rank} is not in the mesh"):
            sharded(divided.network().parameters(), mesh=pair, data_dim="data")


def test_a_rank_outside_the_mesh_is_refused():
    on_ranks(outside_the_mesh, 4)


def clipping_in_one_stage(device):
    options = {"mesh": divided.mesh_of("inner"), "data_dim": "data"}
    limit = dist.get_rank() % 2 or None
    optimizer = sharded(divided.network().parameters(), max_grad_norm=limit, **options)
    with pytest.raises(ValueError, match="no max_grad_norm, and rank 1 has a max_grad_norm"):
        optimizer.step()


def test_all_stages_have_to_clip_or_none():
    on_ranks(clipping_in_one_stage, 4)
