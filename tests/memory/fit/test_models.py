import pytest

from tests.memory.fit.helpers import TOLERANCE, assert_exact, plain_peak, profiled_peak, totals
from tests.memory.fit.zoo import CASES


@pytest.mark.filterwarnings("error:this step could not be foreseen")
@pytest.mark.parametrize("name", CASES)
def test_a_model_trains_to_the_same_bits_within_its_budget(name):
    case = CASES[name]()
    budget = int(case.share * plain_peak(case))
    plan = assert_exact(case, budget)
    assert totals(plan)["recomputed"] != "-"
    assert profiled_peak(case.step) <= TOLERANCE * budget
