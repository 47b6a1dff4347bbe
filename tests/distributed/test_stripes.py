import math
from collections import Counter

import pytest
import torch
from hypothesis import given, settings, strategies

from scrimp.bench.workload import DEFAULT_SIZE, gpt2_tensors
from scrimp.distributed._exchange.partition import pack, stripes, whole_matrices
from scrimp.distributed._exchange.table import ParamState, ShardTable
from scrimp.distributed._recipe import DEFAULT, route_for
from scrimp.optim._orthogonalize import Matrices

integers = strategies.integers


@given(strategies.lists(integers(0, 5000), max_size=8), integers(1, 9), integers(1, 6000))
def test_every_element_has_one_owner_and_the_loads_are_level(sizes, ranks, bucket_size):
    buckets = stripes([dict(enumerate(sizes))], ranks, bucket_size)
    covered, owned, blocks = [0] * len(sizes), {}, [0] * ranks
    for bucket in buckets:
        assert sum(piece.size for piece in bucket) <= bucket_size + 256 * ranks
        places, length = pack(bucket, lambda piece: piece.size)
        ends = [0] * ranks
        for piece in bucket:
            assert piece.start == covered[piece.param] and piece.start % 256 == 0
            assert piece.owned_start == owned.get((piece.param, piece.owner), 0)
            assert piece.owned_start % 256 == 0 and piece.size > 0
            covered[piece.param] += piece.size
            owned[piece.param, piece.owner] = piece.owned_start + piece.size
            blocks[piece.owner] += -(-piece.size // 256)
            assert ends[piece.owner] <= places[piece].start and places[piece].start % 16 == 0
            ends[piece.owner] = places[piece].stop
        assert max(ends) <= length
    assert covered == sizes
    assert max(blocks) - min(blocks) <= 1
    assert sum(owned.values()) == sum(sizes)


@settings(max_examples=300)
@given(
    strategies.lists(strategies.tuples(integers(0, 5000), integers(0, 3), integers(0, 1))),
    integers(1, 9),
    integers(1, 20_000),
)
def test_matrices_are_never_cut_and_costs_differ_by_one_at_most(params, ranks, bucket_size):
    numbered, loads = list(enumerate(params))[::-1], Counter()
    classes = [{i: size for i, (size, _, kind) in numbered if kind == k} for k in (0, 1)]
    costs = {i: size * weight for i, (size, weight, _) in numbered if size * weight}
    covered, owned, last_bucket, paid = Counter(), Counter(), {}, [0] * ranks
    for number, bucket in enumerate(whole_matrices(classes, ranks, bucket_size, costs, loads)):
        assert bucket
        for piece in bucket:
            assert piece.start == covered[piece.param] and piece.start % 256 == 0 < piece.size
            assert piece.owned_start == owned[piece.param, piece.owner]
            assert number - last_bucket.get(piece.param, number) <= 1
            assert piece.param not in costs or piece.size == params[piece.param][0]
            covered[piece.param] += piece.size
            owned[piece.param, piece.owner] += piece.size
            last_bucket[piece.param] = number
            paid[piece.owner] += costs.get(piece.param, 0)
    assert [covered[i] for i in range(len(params))] == [size for size, *_ in params]
    assert paid == [loads[rank] for rank in range(ranks)]
    assert max(paid) - min(paid) <= max(costs.values(), default=0)


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_gpt2s_matrices_leave_the_owners_level(ranks):
    layers = gpt2_tensors(DEFAULT_SIZE * 12 // 8, torch.device("meta"))
    shapes = dict(enumerate([(50257, 768), (1024, 768), *(t.shape for t in layers)]))
    sizes = {n: math.prod(shapes[n]) for n in reversed(shapes) if len(shapes[n]) == 2}
    costs, loads = {n: Matrices(1, *shapes[n]).cost for n in sizes if n > 1}, Counter()
    buckets, owned = whole_matrices([sizes], ranks, 1 << 22, costs, loads), Counter()
    for piece in (piece for bucket in buckets for piece in bucket):
        owned[piece.owner] += piece.size
    assert len(buckets) > 10 and len(loads) == ranks
    for amounts in (loads, owned):
        assert ranks * max(amounts.values()) < 1.05 * amounts.total()


@pytest.mark.parametrize("ranks", [2, 3, 4, 8])
def test_the_default_sends_28_times_fewer_bytes_on_gpt2(ranks):
    meta = torch.device("meta")
    embeddings = [torch.empty(rows, 768, device=meta) for rows in (50257, 1024)]
    params = [*embeddings, *gpt2_tensors(DEFAULT_SIZE * 12 // 8, meta)]
    table = ShardTable(0, ranks, meta, 1 << 22, None)
    table.place_new([ParamState(i, p, route_for(p, DEFAULT)) for i, p in enumerate(params)])

    def packet_bytes(piece):
        return table.params[piece.param].route.up.packet_bytes(piece.size, torch.float32)

    sent = sum(ranks * pack(bucket, packet_bytes)[1] for bucket in table.buckets)
    assert sum(param.nbytes for param in params) / sent == pytest.approx(28.3, abs=0.1)
