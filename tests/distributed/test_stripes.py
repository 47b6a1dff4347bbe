from hypothesis import given, strategies

from scrimp.distributed._stripes import cut, pack

integers = strategies.integers


@given(strategies.lists(integers(0, 5000), max_size=8), integers(1, 9), integers(1, 6000))
def test_every_element_has_one_owner_and_the_loads_are_level(sizes, ranks, bucket_size):
    buckets = cut(dict(enumerate(sizes)), ranks, bucket_size)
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
