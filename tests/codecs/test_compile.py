import torch

from scrimp.codecs import OneBit
from tests.support.tensors import assert_equal


def test_a_round_trip_compiles_into_one_graph():
    def round_trip(x, residual):
        return OneBit().decode(OneBit().encode(x * 2, residual))

    x, residuals = torch.randn(1000), [torch.ones(1000), torch.ones(1000)]
    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True)
    assert_equal(compiled(x, residuals[0]), round_trip(x, residuals[1]))
    assert_equal(*residuals)
