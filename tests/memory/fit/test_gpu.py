import copy

import pytest
import torch

from bench.memory.peak import peak_rise
from scrimp import memory
from tests.memory.fit import zoo
from tests.memory.fit.helpers import TOLERANCE, Case, assert_identical
from tests.support import backends


@pytest.mark.cuda
@pytest.mark.parametrize("offload", [None, "cpu"])
def test_a_gpu_keeps_its_budget_and_its_random_state(offload):
    backends.require("cuda")
    device = torch.device("cuda", 0)
    x = torch.randn(1 << 16, 64, device=device)
    case = Case(zoo.dropout().model.to(device), lambda model, _: model(x))
    twin = copy.deepcopy(case.model)
    for model in (case.model, twin):
        case.step(model)
    budget = peak_rise(case.step, device) // 2
    memory.fit(case.model, budget, offload=offload)
    for number in range(3):
        outcomes = []
        for model in (twin, case.model):
            model.zero_grad(set_to_none=False)
            torch.manual_seed(number)
            peak = peak_rise(lambda model=model: case.step(model), device)
            outcomes.append([torch.cuda.get_rng_state(), *(p.grad for p in model.parameters())])
        assert_identical(*outcomes)
        assert peak <= TOLERANCE * budget
