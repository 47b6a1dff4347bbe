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


def with_dtensors(device, divide, folder):
    mesh = divided.mesh_of("inner")
    # FSDP's ranks each have rows of their own, and tensor parallelism's share theirs.
    replicas = 4 if divide is fully_sharded else 2
    replica = dist.get_rank() * replicas // 4
    on_mesh = {"mesh": mesh, "data_dim": "data"}

    def build(name="SGD", where=on_mesh, **options):
        model = divide(mesh["inner"])
        return model, sharded(model.parameters(), name, **where | options)

    reference, its_optimizer, norms = divided.single_process(replicas)
    for options in (
        {"name": torch.optim.SGD},
        {"where": {"process_group": mesh["data"].get_group()}},
        {"overlap": True},
    ):
        model, optimizer = build(**EXACT | options)
        assert_close(run(model, optimizer, replica, range(STEPS)), norms)
        assert_close(whole_weights(model), whole_weights(reference))

    # The full state is the single process's, and that loads onto the mesh.
    theirs = its_optimizer.state_dict()
    for number, state in optimizer.full_state_dict()["state"].items():
        assert_close(state["momentum_buffer"], theirs["state"][number]["momentum_buffer"])
    optimizer = sharded(model.parameters(), "SGD", **on_mesh | EXACT)
    optimizer.load_state_dict(theirs)
    run(model, optimizer, replica, [STEPS])
    further, *_ = divided.single_process(replicas, STEPS + 1)
    assert_close(whole_weights(model), whole_weights(further))

    # One rank's NaN in its own shard stops all four.
    before = whole_weights(model)
    model[0].up.weight.grad.to_local()[0, 0] = torch.nan if dist.get_rank() == 3 else 0
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_equal(whole_weights(model), before)

    options = ADAM | {"name": "AdamW", "double_buffer": True, "max_grad_norm": 1.0}
    first, second = build(**options), build(**options)
    run(*first, replica, range(2))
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
        run(model, optimizer, replica, range(2, 4))
    assert_equal(whole_weights(second[0]), whole_weights(first[0]))
    second[1].load_state_dict(whole)
    assert_close(second[1].full_state_dict()["pending"], whole["pending"])

    model, optimizer = build("AdamW", **ADAM)
    run(model, optimizer, replica, range(LONG_RUN))
    return whole_weights(model), replicas


@pytest.mark.parametrize("divide", [tensor_parallel, fully_sharded])
def test_dtensors_train_as_one_process_does(divide, tmp_path):
    results = on_ranks(with_dtensors, 4, divide, tmp_path)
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


def with_pipelines(device):
    mesh, results = divided.mesh_of("stage"), []
    reference, _, expected_norms = divided.single_process(2)
    for schedule in (ScheduleGPipe, Schedule1F1B):
        block, optimizer, norms = pipelined(mesh, schedule, STEPS, "SGD", EXACT)
        assert_close(norms, expected_norms)
        assert_close(whole_weights(block), whole_weights(reference[dist.get_rank() % 2]))
        results.append(whole_weights(pipelined(mesh, schedule, LONG_RUN, "AdamW", ADAM)[0]))

    parts = [None, None]
    dist.all_gather_object(parts, optimizer.state_dict(), mesh["data"].get_group())
    assert_close(merge_state_dicts(parts)["state"], optimizer.full_state_dict()["state"])
    before = whole_weights(block)
    block.up.weight.grad[0, 0] = torch.inf if dist.get_rank() == 0 else 0
    with pytest.warns(RuntimeWarning, match="skipped a step"):
        optimizer.step()
    assert_equal(whole_weights(block), before)

    # The first update is the same with a double buffer, whose thread clips across the stages.
    late, *_ = pipelined(mesh, Schedule1F1B, 1, "SGD", EXACT | {"double_buffer": True})
    assert_close(
        whole_weights(late), whole_weights(divided.single_process(2, 1)[0][dist.get_rank() % 2])
    )
    return results


def test_pipelines_train_as_one_process_does():
    results = on_ranks(with_pipelines, 4)
    assert_equal(results[:2], results[2:])
    for first_stage, second_stage in zip(*results[:2], strict=True):
        divided.assert_converged(first_stage + second_stage, 2)


def with_bad_meshes(device):
    mesh, rank = divided.mesh_of("inner"), dist.get_rank()
    split, plain = tensor_parallel(mesh["inner"]), divided.network()
    diagonal, _ = dist.new_subgroups_by_enumeration([[0, 3], [1, 2]])
    line = init_device_mesh("cpu", (4,), mesh_dim_names=("data",))
    on_mesh = {"mesh": mesh, "data_dim": "data"}
    for model, options, message in [
        (split, {}, r"DTensor over ranks \[., .\], but gradients would be averaged over"),
        (split, on_mesh | {"data_dim": "inner"}, "but gradients would be averaged over"),
        (split, {"process_group": diagonal}, "at inner . of 2, and rank 1 has .* at inner"),
        (fully_sharded(mesh), on_mesh, r"DTensor over ranks \[0, 1, 2, 3\]"),
        (fully_sharded(line), {}, "use compress_fsdp"),
        (split, {"mesh": mesh["data"], "data_dim": "data"}, "build both from one mesh"),
        (plain, {"mesh": mesh}, r"data_dim is None.*\('data', 'inner'\)"),
        (plain, {"data_dim": "data"}, "pass mesh= too"),
        (plain, on_mesh | {"process_group": diagonal}, "both process_group and mesh"),
        (plain, {"process_group": mesh["data"]}, "process_group is a DeviceMesh"),
        (plain, on_mesh | {"overlap": True}, "so it is a pipeline"),
        # One rank's mistake reaches the rank that shares no group with it.
        (plain, on_mesh | {"data_dim": "data" if rank else "inner"}, "data_dim='inner'"),
        (plain, on_mesh | {"bucket_size": min(rank, 1)}, "bucket_size is 0"),
        (
            split,
            {"process_group": mesh["data"].get_group(), "bucket_size": min(rank, 1)},
            "size is 0",
        ),
        (plain[: 1 + bool(rank)], on_mesh, "rank 0 has 6 parameters, and rank 1 has 12"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            sharded(model.parameters(), **options)
    pair = DeviceMesh("cpu", [0, 1], mesh_dim_names=("data",))
    if rank > 1:
        with pytest.raises(ValueError, match=f"rank {rank} is not in the mesh"):
            sharded(plain.parameters(), mesh=pair, data_dim="data")
    optimizer = sharded(plain.parameters(), max_grad_norm=rank % 2 or None, **on_mesh)
    with pytest.raises(ValueError, match="no max_grad_norm, and rank 1 has a max_grad_norm"):
        optimizer.step()


def test_a_mesh_that_cannot_work_is_refused_on_every_rank():
    on_ranks(with_bad_meshes, 4)
