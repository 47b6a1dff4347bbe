"""The striped two-stage exchange of Seide et al., bucket by bucket."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from scrimp.codecs import Codec
from scrimp.distributed._bucket import Bucket, Members
from scrimp.distributed._link import Link
from scrimp.distributed._stripes import cut, owned_sizes
from scrimp.optim._rule import Rule
from scrimp.optim._state import local_size


class Exchange:
    """A parameter gets its place in a bucket with its first gradient: frozen ones never travel."""

    def __init__(self, codec: Codec, link: Link, bucket_size: int) -> None:
        self._codec, self._link, self.bucket_size = codec, link, bucket_size
        self.buckets: list[Bucket] = []
        self.placements: list[list[int]] = []
        """The parameters placed together, in order. With the sizes, this decides every stripe."""
        self.owned: dict[int, int] = {}
        """For each placed parameter, how many of its elements this rank owns."""
        self.packet_bytes = self.plain_bytes = 0

    def place(self, numbers: Iterable[int], params: Sequence[Tensor]) -> None:
        new = [number for number in numbers if number not in self.owned]
        if not new:
            return
        sizes = {number: local_size(params[number]) for number in new}
        dtypes: dict[int, torch.dtype] = {number: params[number].dtype.to_real() for number in new}
        cuts = cut(sizes, self._link.world_size, self.bucket_size)
        device = params[new[0]].device
        self.buckets += [Bucket(pieces, dtypes, self._codec, self._link, device) for pieces in cuts]
        owned: Counter[int] = owned_sizes(cuts, self._link.rank)
        self.owned.update({number: owned[number] for number in new})
        self.placements.append(new)

    def run(self, members: Members, rule: Rule, step: int, scale: float) -> None:
        """Steps the members. A bucket travels while the kernels work on the next."""
        buckets = [b for b in self.buckets if any(piece.param in members for piece in b.pieces)]
        for bucket in buckets:
            bucket.send_gradients(members, scale)
        for bucket in buckets:
            bucket.send_updates(members, rule)
        for bucket in buckets:
            bucket.apply_updates(members, rule, step)
            self.packet_bytes += bucket.packet_bytes
            self.plain_bytes += bucket.plain_bytes
