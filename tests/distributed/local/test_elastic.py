"""Sites that come and go, as threads around a lighthouse on loopback.

tests/bench/test_local_steps.py kills real processes, and cuts a real link.
"""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

import scrimp
from scrimp._pages import may_be_mapped
from scrimp.codecs import Exact
from scrimp.distributed import LocalSteps, elastic_manager
from scrimp.distributed._local.elastic import ElasticMembers
from scrimp.distributed._local.store import Store
from scrimp.distributed._local.transport import Transport
from tests.distributed.local.helpers import (
    assert_all_equal,
    network,
    simulate,
    start,
    train,
    weights,
)
from tests.distributed.local.test_saving import through_a_file
from tests.support.ranks import on_ranks
from tests.support.tensors import assert_equal, assert_same_tree

coordination = pytest.importorskip("torchft.coordination")
pytestmark = pytest.mark.filterwarnings("ignore:an exchange did not commit")


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@contextlib.contextmanager
def lighthouse(least):
    server = coordination.LighthouseServer(
        "127.0.0.1:0", least, join_timeout_ms=20_000, quorum_tick_ms=10, heartbeat_timeout_ms=1000
    )
    try:
        yield "127.0.0.1:" + server.address().rpartition(":")[2]
    finally:
        server.shutdown()


@contextlib.contextmanager
def site(address, name, timeout=20, **options):
    manager = elastic_manager(
        address, hostname="127.0.0.1", timeout=timeout, replica_id=name, **options
    )
    try:
        yield manager
    finally:
        manager.shutdown(wait=False)


def on_sites(work, count):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(work, range(count)))


def test_sites_that_stay_train_as_fixed_ranks_do():
    def work(rank):
        with site(address, f"site{rank}") as manager:
            model, optimizer = start(seed=rank, codec=Exact(), manager=manager)
            train(model, optimizer, range(12), rank)
            return weights(model)

    with lighthouse(2) as address:
        found = on_sites(work, 2)
    assert_all_equal(found)
    assert_close(found[0], simulate([4, 4], 3), rtol=0, atol=2e-5)


@pytest.mark.parametrize("overlap", [False, True])
def test_a_new_site_gets_its_state_from_a_live_one(overlap):
    has_trained, has_joined = threading.Event(), threading.Event()

    def work(rank):
        assert rank == 1 or has_trained.wait(20)
        with site(address, f"site{rank}") as manager:
            model, optimizer = start(seed=rank, manager=manager, overlap=overlap)
            if rank == 1:
                optimizer.param_groups[0]["lr"] = 0.005
                train(model, optimizer, range(9), rank)
                has_trained.set()
                while not has_joined.is_set() and optimizer.stats()["sites"] < 2:
                    train(model, optimizer, range(1), rank)
            else:
                assert optimizer.rounds >= 2 and optimizer.param_groups[0]["lr"] == 0.005
                assert optimizer.state[model[0].bias]["step"] >= 9
                has_joined.set()
            train(model, optimizer, range(8), rank)
            optimizer.flush()
            assert optimizer.stats()["sites"] == 2
            return weights(model)

    with lighthouse(1) as address:
        assert_all_equal(on_sites(work, 2))


@pytest.mark.parametrize("collective", [1, 2, 3, 4], ids=["header", "up", "down", "confirmation"])
def test_a_site_that_is_lost_in_mid_exchange_commits_nowhere(collective):
    class Lost(BaseException):
        pass

    def committed(optimizer):
        ours = through_a_file(optimizer.state_dict())["local_steps"]
        own = ours["own"]["params"].values()
        return ours["shared"], [(each["residual"], each["owner_residual"]) for each in own]

    def work(rank):
        with site(address, f"site{rank}", min_sites=2) as manager:
            model, optimizer = start(manager=manager)
            while optimizer.stats()["sites"] < 3:
                optimizer._worker.join()
            train(model, optimizer, range(4), rank)
            before, comm = committed(optimizer), optimizer._rounds.members.comm
            if rank == 0:
                plain, calls = comm._all_to_all, iter(range(collective - 1))

                def dying(*arguments):
                    if next(calls, None) is None:
                        raise Lost
                    return plain(*arguments)

                with mock.patch.object(comm, "_all_to_all", dying), pytest.raises(Lost):
                    train(model, optimizer, range(4, 8), rank)
                comm._group.abort()
                return None
            train(model, optimizer, range(4, 8), rank)
            assert optimizer.stats()["failed_exchanges"] == 1
            assert_same_tree(committed(optimizer), before)
            train(model, optimizer, range(8, 12), rank)
            assert (optimizer.rounds, optimizer.stats()["sites"]) == (2, 2)
            return weights(model)

    with lighthouse(2) as address:
        assert_all_equal(on_sites(work, 3)[1:])


def test_a_site_that_loads_an_old_checkpoint_is_healed_and_a_whole_run_resumes():
    def work(rank):
        with site(address, f"site{rank}") as manager:
            model, optimizer = start(manager=manager)
            train(model, optimizer, range(6), rank)
            saved = through_a_file(optimizer.state_dict())
            train(model, optimizer, range(6, 12), rank)
            expected = weights(model)
            optimizer.load_state_dict(saved)
            train(model, optimizer, range(6, 12), rank)
            assert_equal(weights(model), expected)
            if rank == 0:
                optimizer.load_state_dict(saved)
            train(model, optimizer, range(4 if rank else 2), rank)
            assert optimizer.rounds == 4
            return weights(model)

    with lighthouse(2) as address:
        assert_all_equal(on_sites(work, 2))


def test_a_checkpoint_of_fixed_ranks_is_not_healed_by_a_fresh_site():
    saved = on_ranks(trained_alone, 1)[0]

    def work(rank):
        with site(address, f"site{rank}") as manager:
            model, optimizer = start(seed=rank, manager=manager)
            if rank == 1:
                optimizer.load_state_dict(saved[0])
            optimizer.flush()
            return weights(model)

    with lighthouse(2) as address:
        assert_all_equal([saved[1], *on_sites(work, 2)])


def trained_alone(_):
    model, optimizer = start()
    train(model, optimizer, range(4))
    return optimizer.state_dict(), weights(model)


class Wire:
    """A process group that notes how many tensors were asked for before the first was awaited."""

    def __init__(self):
        self.sent, self.asked, self.asked_at_waits = {}, 0, []

    def send(self, tensors, rank, tag):
        self.sent[tag] = tensors[0].clone()
        return mock.Mock()

    def recv(self, tensors, rank, tag):
        self.asked += 1

        def wait(_):
            self.asked_at_waits.append(self.asked)
            tensors[0].copy_(self.sent[tag])

        return mock.Mock(wait=wait)


def through_the_transport(_, folder):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    torch.manual_seed(0)
    whole = torch.randn(100_000)
    state = {
        "views": [whole[:7], whole[3:40:2], whole[:0], whole[5]],
        "filter": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last).bfloat16(),
        "other": (torch.randn(3, dtype=torch.complex64), torch.tensor([True, False]), 0.5, None),
    }
    shard = distribute_tensor(torch.randn(5, 3), init_device_mesh("cpu", (2,)), [Shard(0)])
    transport = Transport(wire := Wire())
    transport.store = Store(folder, torch.device("cpu"))
    transport.send_checkpoint([1], 0, state | {"shard": shard}, None)
    found = transport.recv_checkpoint(0, "", 0, None)
    assert_equal(found.pop("shard").full_tensor(), shard.full_tensor())
    assert_close(found, state, rtol=0, atol=0)
    assert found["filter"].stride() == state["filter"].stride()
    assert may_be_mapped(found["filter"])
    assert sum(map(len, wire.sent.values())) < whole.nbytes / 10
    assert wire.asked_at_waits == [1, 2, *[10] * 8]


def test_healing_asks_for_all_tensors_at_once_and_takes_them_into_files(tmp_path):
    on_ranks(through_the_transport, 2, tmp_path)


def test_the_side_that_has_come_furthest_wins():
    members = object.__new__(ElasticMembers)
    for rank in range(3):
        members.comm = mock.Mock(rank=rank)
        with pytest.raises(RuntimeError, match="differ"):
            members.settle_difference([], [1.0, 1.0, 2.0], [0, 0, 7])
        assert members._is_ahead == (rank == 2)


def test_a_site_with_other_settings_is_the_one_that_raises(monkeypatch):
    monkeypatch.setattr("scrimp.distributed._local.worker._MOST_FAILURES", 2)

    def work(rank):
        errors = ConnectionError, ValueError
        with site(address, f"site{rank}", timeout=3) as manager, pytest.raises(errors) as caught:
            start(manager=manager, outer_lr=1 + rank)
        return caught

    with lighthouse(2) as address:
        first, second = on_sites(work, 2)
    assert first.type is ConnectionError and second.match("other sites have outer_lr=1.0")


def test_training_goes_on_while_there_is_no_quorum():
    def work(rank):
        with site(address, f"site{rank}", timeout=2) as manager:
            model, optimizer = start(manager=manager)
            if rank == 0:
                with pytest.warns(UserWarning, match="did not commit"):
                    train(model, optimizer, range(4), rank)
                has_failed.set()
            assert has_failed.wait(20)
            train(model, optimizer, range(4), rank)
            optimizer.flush()
            return weights(model)

    has_failed = threading.Event()
    with lighthouse(2) as address:
        assert_all_equal(on_sites(work, 2))


def in_sites_of_two(_, address):
    from torchft import Manager, ProcessGroupGloo
    from torchft.checkpointing.pg_transport import PGTransport

    group, number = dist.new_subgroups(2)[0], dist.get_rank() // 2
    store = dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    ports = [None] * 4
    dist.all_gather_object(ports, store.port)
    links = ProcessGroupGloo()
    manager = Manager(
        links,
        None,
        None,
        2,
        use_async_quorum=False,
        rank=group.rank(),
        world_size=2,
        store_addr="127.0.0.1",
        store_port=ports[2 * number],
        lighthouse_addr=f"http://{address}",
        replica_id=f"site{number}",
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(links, dist.default_pg_timeout, torch.device("cpu")),
    )
    model = torch.nn.parallel.DistributedDataParallel(network(number), process_group=group)
    inner = scrimp.optim.AdamW(model.parameters(), lr=0.01)
    with pytest.raises(ValueError, match="a site of 2 ranks"):
        LocalSteps(inner, 4, manager=manager)
    optimizer = LocalSteps(inner, 4, codec=Exact(), manager=manager, site_group=group)
    start = weights(model)
    train(model, optimizer, range(8))
    dist.barrier()
    manager.shutdown(wait=False)
    return start, weights(model)


def test_sites_of_several_ranks_under_managers_of_ones_own():
    with lighthouse(2) as address:
        found = on_ranks(in_sites_of_two, 4, address, fresh=True)
    assert_all_equal(found)
    assert_close(found[0][1], simulate([4, 4], 2, sites=[[0, 1], [2, 3]]), rtol=0, atol=5e-5)


def test_refusals():
    with lighthouse(1) as address, site(address, "site") as manager:
        with pytest.raises(ValueError, match="both process_group and manager"):
            start(manager=manager, process_group=object())
        kept = start(manager=manager)
        with pytest.raises(ValueError, match="another LocalSteps"):
            start(manager=manager)
        assert kept[1].rounds == 0
        with (
            mock.patch.object(manager, "_use_async_quorum", True),
            pytest.raises(ValueError, match="use_async_quorum=False"),
        ):
            start(manager=manager)
    with pytest.raises(ValueError, match="timeout is 0"):
        elastic_manager("127.0.0.1:1", timeout=0)
