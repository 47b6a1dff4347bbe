"""The private names of torchft's Manager. tests/distributed/local/test_elastic.py runs each."""

from typing import Any


def process_group(manager: Any) -> Any:
    """The one that it reconfigures for each quorum."""
    return manager._pg


def transport(manager: Any) -> Any:
    """What sends the state to a site that is behind."""
    return manager._checkpoint_transport


def site_size(manager: Any) -> int:
    return int(manager._group_world_size)


def timeout(manager: Any) -> Any:
    return manager._timeout


def heals_in_background(manager: Any) -> bool:
    return bool(manager._use_async_quorum)


def forget_quorum(manager: Any) -> None:
    """Otherwise a request that has failed would raise again in place of every later one."""
    manager._quorum_future = None
