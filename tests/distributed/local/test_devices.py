"""A GPU, or the emulator, gives what the CPU does, wherever the state lies."""

import warnings

import pytest
import torch.distributed as dist
from torch.testing import assert_close

import scrimp
from scrimp.codecs import Exact
from scrimp.distributed import LocalSteps
from tests.distributed.local.helpers import assert_all_equal, network, train, weights
from tests.support import backends
from tests.support.ranks import on_ranks


def scenarios(device, folder):
    warnings.filterwarnings("ignore", 'swapping to "cpu" saves nothing')
    found = []
    for options in (
        {"codec": Exact()},
        {"codec": Exact(), "overlap": True, "offload": "cpu"},
        {"codec": Exact(), "offload": folder},
        {"overlap": True, "state_bits": 8},
    ):
        model = network(dist.get_rank()).to(device)
        optimizer = LocalSteps(scrimp.optim.SGD(model.parameters(), lr=0.01), 6, **options)
        train(model, optimizer, range(8))
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.load_state_dict(optimizer.full_state_dict())
        found.append(weights(model))
    return found


@pytest.mark.parametrize("backend", backends.parameters(["emulated-shuffled", "cuda"]))
def test_it_matches_the_cpu(backend, tmp_path):
    found, expected = (on_ranks(scenarios, 2, tmp_path, backend=each) for each in (backend, "cpu"))
    assert_all_equal(found)
    assert_close(found[0][:3], expected[0][:3], rtol=0, atol=1e-5)
    # A sum that is rounded otherwise can flip bits of a packet.
    assert_close(found[0][3], expected[0][3], rtol=0, atol=0.02)
