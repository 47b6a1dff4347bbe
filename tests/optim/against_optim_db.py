"""Run by test_drop_in.py in a process of its own: importing optim_db changes torch's settings."""

import copy
import importlib.util
import json
import re
import sys
import traceback
import types
import unittest
import warnings

import torch
from torch.testing import assert_close

import scrimp
from tests.optim.helpers import FULL, new_params, train
from tests.support import backends
from tests.support.tensors import SIZES

if not importlib.util.find_spec("expecttest"):
    # torch's helpers want only a base class from it, and an offline machine may not have it.
    sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
optim_db = importlib.import_module("torch.testing._internal.common_optimizers").optim_db

# torch 2.16 refuses these. They work in torch 2.13 and in scrimp's releases, so they have to go on.
STILL_ACCEPTED = ("Invalid dampening value: -0.5", "Invalid dampening value: 1.5")


def check_configuration(info, options, device, dtype):
    shapes = [(size,) for size in SIZES[:-1]]
    # The plain loop is the oracle, and on a CPU it cannot be capturable.
    plain = {k: v for k, v in copy.deepcopy(options).items() if k != "capturable"}
    oracle = info.optim_cls(new_params("cpu", dtype, shapes), **plain, foreach=False)
    ours = getattr(scrimp.optim, info.optim_cls.__name__)(
        new_params(device, dtype, shapes), **options
    )
    # Near a zero gradient g / (|g| + eps) turns one rounding into a visible change of the step.
    assert_close(
        train(ours, range(5)), train(oracle, range(5)), check_device=False, rtol=1e-5, atol=1e-5
    )
    for number, state in oracle.state_dict()["state"].items():
        own = ours.state_dict()["state"][number]
        assert_close(
            {key: own[key] for key in state}, state, check_device=False, rtol=1e-4, atol=1e-5
        )


def check_error(info, case):
    inputs, kind = case.optimizer_error_input, getattr(scrimp.optim, info.optim_cls.__name__)
    params = new_params() if inputs.params is None else inputs.params
    if case.error_regex in STILL_ACCEPTED:
        assert all(weight.isfinite().all() for weight in train(kind(params, **inputs.kwargs), [0]))
        return
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            kind(params, **inputs.kwargs).step()
        except case.error_type as error:
            assert re.search(case.error_regex, str(error)), (case.error_regex, error)
        else:
            raise AssertionError(f"{inputs.desc} raised nothing")


def failure(check, *arguments):
    try:
        check(*arguments)
    except Exception:
        return f"{arguments[1:]}\n{traceback.format_exc()}"


def outcomes(info, device):
    """For each of torch's cases, None or how it failed."""
    # Asking for CUDA's list adds the capturable and tensor-valued configurations.
    inputs = info.optim_inputs_func(device="cuda")
    errors = info.optim_error_inputs_func(device="cpu", dtype=torch.float32)
    found = {"errors": [failure(check_error, info, case) for case in errors]}
    for name in ("float32", "complex64", "float64", "complex128"):
        dtype = getattr(torch, name)
        found[name] = [failure(check_configuration, info, i.kwargs, device, dtype) for i in inputs]
    return found


with backends.use(sys.argv[1]) as device:
    ours = [info for info in optim_db if info.optim_cls.__name__ in FULL]
    print(json.dumps({info.optim_cls.__name__: outcomes(info, device) for info in ours}))
