import pytest
import torch
from hypothesis import given, strategies

from scrimp.bench.workload import DEFAULT_SIZE, gpt2_tensors
from scrimp.distributed._exchange.partition import pack, stripes, whole_tensors
from scrimp.distributed._exchange.table import ParamState, ShardTable
from scrimp.distributed._recipe import DEFAULT, route_for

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


@given(strategies.lists(integers(0, 5000), max_size=20), integers(1, 9), integers(1, 6000))
def test_whole_tensors_are_never_cut_and_loads_differ_by_one_at_most(sizes, ranks, bucket_size):
    buckets, loads = whole_tensors([dict(enumerate(sizes))], ranks, bucket_size), [0] * ranks
    pieces = [piece for bucket in buckets for piece in bucket]
    assert [(p.param, p.start, p.size) for p in pieces] == [
        (i, 0, n) for i, n in enumerate(sizes) if n
    ]
    assert all(len(b) == 1 or sum(piece.size for piece in b) <= bucket_size for b in buckets)
    for piece in pieces:
        loads[piece.owner] += piece.size
    assert max(loads) - min(loads) <= max(sizes, default=0)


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
