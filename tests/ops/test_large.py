import pytest
import torch

from scrimp.codecs import OneBit
from tests.support import backends
from tests.support.tensors import assert_equal


@pytest.mark.parametrize("backend", backends.parameters(["cpu", "cuda"]))
def test_indices_past_two_to_the_31(backend):
    with backends.use(backend) as device:
        # Pages that are never written cost no memory.
        x = torch.empty(2**31 + 300, dtype=torch.bfloat16, device=device)
        tail = x[-556:].normal_()
        packet, expected = OneBit().encode(x), OneBit().encode(tail)
        assert_equal(packet.data[-expected.nbytes :], expected.data)
