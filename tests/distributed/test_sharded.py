import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from scrimp import reference
from scrimp.codecs import Exact, OneBit
from scrimp.distributed._comm.mesh import ProcessGroupCommunicator
from tests.distributed.helpers import gradients, new_params, set_gradients, sharded, train
from tests.optim.helpers import FULL, torchs
from tests.support import backends
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal

each_backend = pytest.mark.parametrize("backend", backends.parameters(backends.KINDS))


def one_bit_run(device, options):
    params = new_params(device, seed=dist.get_rank())
    optimizer = sharded(params, codec=OneBit(), **options)
    return [train(optimizer, params, [step]) for step in range(4)]


def simulate_the_paper(ranks, steps, error_feedback):
    """All ranks in one process, with no stripes or buckets: blocks make those invisible."""
    params = [p.detach() for p in new_params()]
    kept = [torch.zeros(ranks + 4, p.numel()) for p in params]
    for step in range(steps):
        for i, (param, (*residuals, owners, buffer, total, unused)) in enumerate(
            zip(params, kept, strict=True)
        ):
            if not error_feedback:
                residuals, owners = [None] * ranks, None
            sent = [
                reference.encode(gradients(step, r)[i].view(-1), residuals[r], "onebit")
                for r in range(ranks)
            ]
            hyper, state = [0.1, 0, 0, 0, 0, 0, 1e-3, 0.9], (buffer, total, unused)
            update = reference.owner_step(
                "adagrad", hyper, param, torch.stack(sent), state, step + 1, owners, "onebit"
            )
            reference.decode_add(update, param, "onebit")
    return params


@each_backend
@pytest.mark.parametrize(("ranks", "error_feedback"), [(1, True), (2, True), (3, False), (5, True)])
def test_it_is_the_papers_system(backend, ranks, error_feedback):
    options = {"error_feedback": error_feedback, "eps": 1e-3}
    histories = on_ranks(one_bit_run, ranks, options, backend=backend)
    assert_equal(histories, [histories[0]] * ranks)
    assert_close(histories[0][-1], simulate_the_paper(ranks, 4, error_feedback))


@pytest.mark.cuda
def test_it_is_the_papers_system_on_nccl():
    [history] = on_ranks(one_bit_run, 1, {"eps": 1e-3}, backend="cuda", transport="nccl")
    assert_close(history[-1], simulate_the_paper(1, 4, True))


def scheduled(build, params, give_gradients):
    """Two groups, a third added later, a scheduler, and gradients that come and go."""
    optimizer = build([{"params": params[:2], "weight_decay": 0.2}, {"params": params[2:4]}])
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    for step in range(6):
        if step == 2:
            optimizer.add_param_group({"params": params[4:], "maximize": True})
        give_gradients(step)
        optimizer.step()
        schedule.step()
    return params


def has_gradient(step, rank, number):
    return not ((number == 0 and rank == step % 3) or (number == 3 and step in (0, 4)))


def exact_run(device, name):
    params, rank = new_params(device, seed=dist.get_rank()), dist.get_rank()
    params[4].data = params[4].data.to(memory_format=torch.channels_last)

    def give_gradients(step):
        set_gradients(params, step)
        for number, param in enumerate(params):
            param.grad = param.grad if has_gradient(step, rank, number) else None

    options = {"lr": 0.01, "momentum": 0} if name in ("Adagrad", "RMSprop") else {}
    return scheduled(
        lambda g: sharded(g, name, codec=Exact(), **options | FULL[name]), params, give_gradients
    )


@each_backend
@pytest.mark.parametrize("name", FULL)
def test_exact_traffic_matches_torch_on_the_mean_gradient(backend, name):
    results, params = on_ranks(exact_run, 3, name, backend=backend), new_params()
    assert_equal(results, [results[0]] * 3)

    def give_gradients(step):
        for i, param in enumerate(params):
            given = [gradients(step, r)[i] for r in range(3) if has_gradient(step, r, i)]
            param.grad = sum(given) / 3 if given else None

    assert_close(results[0], scheduled(lambda groups: torchs(name, groups), params, give_gradients))


def learning_run(device, dtype, options):
    torch.manual_seed(0)
    teacher = torch.randn(16, 4)
    torch.manual_seed(dist.get_rank() + 1)
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device, dtype)
    optimizer, losses = sharded(model.parameters(), lr=0.01, **options), []
    for _ in range(80):
        x = torch.randn(32, 16)
        optimizer.zero_grad()
        loss = (model(x.to(device, dtype)) - (x @ teacher).to(device)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return list(model.parameters()), losses


@each_backend
@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.bfloat16, {"state_bits": 8}), (torch.float16, {"codec": Exact()})],
)
def test_a_model_learns_and_its_replicas_stay_identical(backend, dtype, options):
    (first, losses), (second, _) = on_ranks(learning_run, 2, dtype, options, backend=backend)
    assert_equal(first, second)
    assert sum(losses[-10:]) / 10 < 0.05 * losses[0]


def on_unlike_hardware(device):
    with backends.use(["baseline", "cpu", "emulated-forward"][dist.get_rank()]):
        params = new_params(dtype=torch.bfloat16)
        return train(sharded(params, "AdamW", state_bits=4), params, range(5))


def test_ranks_on_unlike_hardware_stay_identical():
    backends.require("emulated-forward")
    results = on_ranks(on_unlike_hardware, 3)
    assert_equal(results, [results[0]] * 3)


def in_subgroups(device):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    params = new_params(seed=dist.get_rank())
    with pytest.raises(ValueError, match="is not in the process_group"):
        sharded(params, process_group=groups[1 - dist.get_rank() % 2])
    optimizer = sharded(params, "SGD", codec=Exact(), process_group=groups[dist.get_rank() % 2])
    return train(optimizer, params, [0])


def test_subgroups_train_apart():
    for rank, result in enumerate(on_ranks(in_subgroups, 4)):
        first = rank % 2
        triples = zip(
            new_params(seed=first), gradients(0, first), gradients(0, first + 2), strict=True
        )
        assert_close(result, [p - 0.1 * (a + b) / 2 for p, a, b in triples])


def at_a_rate_of_zero(device):
    params = new_params()
    optimizer = sharded(params)
    before = train(optimizer, params, range(2))
    optimizer.param_groups[0]["lr"] = 0
    return before, train(optimizer, params, range(2, 4))


def test_a_rate_of_zero_moves_nothing():
    for before, after in on_ranks(at_a_rate_of_zero, 2):
        assert_equal(after, before)


SIZE = 3 << 19


def counted_run(device):
    param, frozen = torch.zeros(SIZE, requires_grad=True), torch.zeros(SIZE, dtype=torch.int8)
    optimizer = sharded([param, frozen], codec=OneBit(), bucket_size=SIZE // 4)
    param.grad = torch.randn(SIZE)
    optimizer.step()
    before, events = optimizer.stats(), []

    class Spy(ProcessGroupCommunicator):
        def start_all_to_all(self, *arguments):
            events.append("start")
            return super().start_all_to_all(*arguments)

        def wait(self, work):
            events.extend(["wait"] * (work is not None))
            super().wait(work)

    optimizer._mesh.comm.__class__ = Spy
    with torch.profiler.profile(profile_memory=True) as profile:
        optimizer.step()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    return (
        optimizer.stats()["bytes_sent"] - before["bytes_sent"],
        optimizer.stats(),
        events,
        largest,
    )


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_traffic_state_and_overlap(ranks):
    for sent, stats, events, largest in on_ranks(counted_run, ranks):
        assert sent == pytest.approx(2 * (ranks - 1) / ranks * SIZE * 1.25 / 8, rel=2e-3)
        assert stats["compression_ratio"] == 25.6 and stats["steps"] == 2
        assert stats["state_bytes"] == SIZE * (4 + (4 + 8) / ranks)
        # After the vote, all four buckets leave before any is waited for.
        assert events[:6] == ["wait", *["start"] * 4, "wait"]
        assert 0 < largest < SIZE / 10
