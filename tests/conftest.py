import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if os.environ.get("SCRIMP_TEST_SANITIZED"):
    # The installed extension is the plain one, so load the instrumented one in its place.
    [path] = Path(os.environ["SCRIMP_TEST_BUILD"]).glob("_C.*.so")
    spec = importlib.util.spec_from_file_location("scrimp._C", path)
    sys.modules["scrimp._C"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["scrimp._C"])

from tests.support import backends, swapping

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=backends.parameters(backends.ALL))
def each_device(request):
    """Every instruction set, every emulated order, and a real GPU."""
    with backends.use(request.param) as device:
        yield device


@pytest.fixture(params=backends.parameters(backends.KINDS))
def device(request):
    """The CPU, the emulator and a real GPU."""
    with backends.use(request.param) as device:
        yield device


@pytest.fixture(params=backends.parameters(swapping.ROUTES))
def route(request, tmp_path):
    """Each way that the swap engine has: `route.to` and `route.device`."""
    with swapping.use(request.param, tmp_path) as chosen:
        yield chosen
