"""The connection between two stages, apart from any schedule."""

import torch.distributed as dist

from scrimp.pipeline._link import Link
from tests.support.ranks import on_ranks


def dropping_at_once(device):
    return [Link(1 - dist.get_rank(), None, device).bytes_sent for _ in range(100)]


def test_a_link_that_is_dropped_at_once_lets_the_peer_finish_connecting():
    assert on_ranks(dropping_at_once, 2) == [[0] * 100] * 2
