"""Pickles that users have saved name private functions and classes, which must go on loading."""

import pickle
import pickletools

from torch import nn

from scrimp import memory

_RELEASED = {
    "scrimp.memory._fit._plan _Hook",
    "scrimp.memory._weights _save_plain_tensors",
    "scrimp.memory._weights _refuse_to_assign",
}


def test_a_model_with_a_budget_and_offloaded_weights_names_only_what_was_released(tmp_path):
    model = memory.offload_weights(nn.Linear(128, 128), tmp_path)
    memory.fit(model, "1GiB")
    codes = pickletools.genops(pickle.dumps(model, protocol=2))
    named = {name for code, name, _ in codes if code.name == "GLOBAL" and "scrimp" in name}
    assert named == _RELEASED


def test_a_budget_error_loads_from_its_released_path():
    assert pickle.loads(b"cscrimp.memory._fit._budget\nBudgetError\n.") is memory.BudgetError
