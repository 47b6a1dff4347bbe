"""Ranks that come and go, through torchft, whose terms these are.

The lighthouse chooses a quorum, which is the sites that take part in one exchange. The manager
heals a site that is behind, by sending it a live site's state.
"""

import socket
from collections import Counter
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from scrimp._torch_private import elastic as _private
from scrimp.distributed._comm.communicator import Communicator
from scrimp.distributed._local.members import Members, RoundError
from scrimp.distributed._local.store import Store
from scrimp.distributed._local.transport import Transport

_STATE_KEY = "scrimp.LocalSteps"


def elastic_manager(
    lighthouse: str,
    *,
    hostname: str | None = None,
    min_sites: int = 1,
    timeout: float = 600,
    **options: Any,
) -> Any:
    """Makes the `torchft.Manager` under which the sites of `LocalSteps` may come and go.

    It needs the `elastic` extra, and a running `torchft_lighthouse`, which is the server that
    decides who takes part. The processes of one torchrun are one site, and so is a process that was
    started without it. All sites need the same number of processes. Call the manager's `shutdown()`
    at the end.

    Use it only on a private network. The lighthouse, torchft's servers and gloo trust whoever
    reaches them, encrypt nothing, and unpickle what a peer sends. The servers listen on every
    interface, on any port. Exchanges always use gloo, on connections of their own, so set
    `GLOO_SOCKET_IFNAME` even where the site uses NCCL. torchft logs every request unless
    `RUST_LOG=warn` is set.

    An exchange commits when the sites agree that it has succeeded, and only then do anchors and
    residuals change.

    - If a site dies or stalls, the exchange commits nowhere. The others warn and train on, and
      their steps go with the next exchange. If it fails between the last two messages, some sites
      may have committed, and the rest are treated as returning.
    - A new or returning site is sent the anchor, the outer momentum and a live site's inner state
      dict, uncompressed, while the others wait. It keeps its own inner state if its optimizer is of
      another class, or if the sender has both `overlap` and `step_in_backward`. If the site's
      `offload` is a directory, all this arrives in files there.
    - A site that is cut off trains on, and each of its exchanges waits for `timeout`. When it is
      back, it drops what it did alone. If the others have finished by then, it waits for the
      lighthouse's `min_replicas`, or goes on from its own anchor.
    - While the lighthouse is down, all sites are cut off. They keep what they did, and exchange it
      when the lighthouse is back.

    To send a new site the state of a scheduler too, put the scheduler on the inner optimizer. Then,
    before you build the `LocalSteps`, call `manager.register_state_dict_fn("scheduler",
    scheduler.load_state_dict, scheduler.state_dict)`. With `overlap`, those two functions are
    called on another thread.

    Args:
        lighthouse: where `torchft_lighthouse` listens, such as `"10.0.0.1:29510"`.
        hostname: a name or address by which the other sites reach this one; by default, its name.
        min_sites: an exchange among fewer sites does not commit.
        timeout: the seconds to wait for the other sites. It has to cover the slowest site's round,
            and the sending of the state to a new site: 16 bytes a parameter under fp32 AdamW.
        **options: further arguments for `torchft.Manager`.
    """
    try:
        from torchft import Manager, ProcessGroupGloo
    except ImportError as error:
        raise ImportError(
            f'torchft does not import ({error}); install "scrimp[elastic]"'
        ) from error
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise ValueError(f"timeout is {timeout!r}, but must be a number of seconds above 0")
    patience, hostname = timedelta(seconds=timeout), hostname or socket.gethostname()
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    # The other sites meet at this store, so torchrun's own, which may be on loopback, will not do.
    store = TCPStore(hostname, 0, None, True, wait_for_workers=False) if rank == 0 else None
    address = [hostname, store and store.port]
    if size > 1:
        dist.broadcast_object_list(address, 0)
    group = ProcessGroupGloo(patience)
    settings = {
        "min_replica_size": min_sites,
        "lighthouse_addr": lighthouse if "://" in lighthouse else f"http://{lighthouse}",
        "checkpoint_transport": Transport(group),
        "timeout": patience,
        "quorum_timeout": patience,
        "connect_timeout": patience,
        # LocalSteps compares the anchors, and has them sent only if they differ.
        "init_sync": False,
    }
    place = {"rank": rank, "world_size": size, "store_addr": address[0], "store_port": address[1]}
    manager = Manager(
        group, None, None, use_async_quorum=False, hostname=hostname, **place | settings | options
    )
    manager.site_store = store  # It has to live as long as the manager does.
    return manager


def site_under(manager: Any, site_group: Any) -> Any:
    """The ranks that commit together. If none are named, they are all those of this torchrun."""
    if not all(hasattr(manager, name) for name in ("start_quorum", "should_commit")):
        raise TypeError(
            f"manager is a {type(manager).__name__}; pass what elastic_manager returns, or a "
            "torchft.Manager"
        )
    size = _private.site_size(manager)
    if site_group is None and size == 1:
        return None
    if not dist.is_initialized() or dist.get_world_size(site_group) != size:
        raise ValueError(f"the manager is for a site of {size} ranks; pass those as site_group")
    return site_group or dist.group.WORLD


class _Quorum(Communicator):
    """The ranks of the manager's latest quorum."""

    def __init__(self, group: Any, device: torch.device) -> None:
        super().__init__(0, [0], dict.fromkeys(("cpu", device.type), "gloo"), device)
        self._group = group

    def follow(self, rank: int, size: int) -> None:
        self.rank, self.size, self.ranks = rank, size, tuple(range(size))

    def _all_to_all(self, received: Tensor, sent: Tensor, *lengths: list[int]) -> Any:
        splits = lengths or ([], [])
        return self._group.alltoall_base(received, sent, *splits, dist.AllToAllOptions())

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise RuntimeError("among ranks that come and go, every collective is an all-to-all")

    _all_reduce = _all_gather = _broadcast = isolate = _refuse


class ElasticMembers(Members):
    """The manager counts commits, and heals a site whose count is behind."""

    is_elastic = True

    def __init__(self, manager: Any, store: Store) -> None:
        if _private.heals_in_background(manager):
            raise ValueError("build the torchft.Manager with use_async_quorum=False")
        self._manager, self._group = manager, _private.process_group(manager)
        if self._group.getBackendName() not in ("torchft-gloo", "torchft-baby-gloo"):
            raise ValueError(
                f"the manager's process group is {self._group.getBackendName()}; give it a "
                "torchft.ProcessGroupGloo, which serves GPUs too"
            )
        if store.directory and isinstance(transport := _private.transport(manager), Transport):
            transport.store = store
        self._quorum = _Quorum(self._group, store.device)
        super().__init__(self._quorum)
        self._has_quorum = self._is_ahead = False

    def heal_with(self, save: Callable[[], Any], load: Callable[[Any], None]) -> None:
        try:
            self._manager.register_state_dict_fn(_STATE_KEY, load, save)
        except AssertionError:
            raise ValueError("this manager serves another LocalSteps; give each its own") from None

    def assemble(self) -> None:
        self._has_quorum = self._is_ahead = False
        try:
            self._manager.start_quorum()
        except (RuntimeError, TimeoutError) as error:
            _private.forget_quorum(self._manager)
            raise RoundError(f"the lighthouse gave no quorum: {error}") from error
        self._has_quorum = True
        if (failure := self._manager.errored()) is not None:
            raise RoundError(f"the sites could not connect: {failure.original_exception}")
        if (rank := self._manager.participating_rank()) is None:
            raise ValueError("this site is a spare; build the manager with WorldSizeMode.DYNAMIC")
        self._quorum.follow(rank, self._manager.num_participants())

    def settle_difference(self, facts: list[str], digests: list[float], ages: list[float]) -> None:
        """The side with the most exchanges, or else the most sites, commits an empty step.

        That puts its manager's count ahead, so the next quorum has it heal the others.
        """
        furthest = [digest for digest, age in zip(digests, ages, strict=True) if age == max(ages)]
        [(most_common, _)] = Counter(furthest).most_common(1)
        self._is_ahead = digests[self.comm.rank] == most_common
        raise RoundError("the sites' anchors or settings differ")

    def commit(self, error: Exception | None) -> bool:
        if not self._has_quorum:
            return False
        if error is not None and not self._is_ahead:
            self._manager.report_error(error)
            # Closing the connections spares the others a wait for the timeout.
            if not isinstance(error, RoundError):
                self._group.abort()
        try:
            # Another rank of the site may be waiting out a timeout in each of its collectives.
            is_agreed = self._manager.should_commit(4 * _private.timeout(self._manager))
        except TimeoutError:
            return False
        return bool(is_agreed) and error is None

    def state_dict(self) -> dict[str, Any]:
        return dict(self._manager.state_dict())

    def load_state_dict(self, saved: dict[str, Any], age: int) -> None:
        # Whatever was saved, a site that has trained must not be healed by one that has not.
        step = max(saved.get("step", 0), age + bool(age))
        self._manager.load_state_dict({"batches_committed": 0} | saved | {"step": step})
