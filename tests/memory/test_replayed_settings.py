"""A replay runs under the global settings that its forward had."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from scrimp._torch_private import settings
from tests.memory import savers
from tests.memory.savers import WIDTH, assert_as_plain, blocks


@contextlib.contextmanager
def _default_dtype(dtype):
    former = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(former)


def _noise(block, x):
    return block.linear(x) + torch.rand(x.shape).float()


def _convolution(block, x):
    y = block.linear(x).view(4, 8, 16, 16)
    return F.conv2d(y, block.weight.view(8, 8, 4, 4), padding="same").view_as(x)


def _attention(block, x):
    y = block.linear(x).view(4, 4, 16, WIDTH)
    return F.scaled_dot_product_attention(y, y, y).view_as(x)


SETTINGS = {
    "default dtype": (_noise, lambda: _default_dtype(torch.float64)),
    "oneDNN": (_convolution, lambda: torch.backends.mkldnn.flags(enabled=False)),
    "attention": (_attention, lambda: sdpa_kernel(SDPBackend.MATH)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("saver", ["fit", "checkpoint"])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_that_holds_only_in_the_forward(name, saver, tmp_path, monkeypatch):
    act, context = SETTINGS[name]
    plain_caller = savers.caller
    monkeypatch.setattr(savers, "caller", lambda *a: context()(plain_caller(*a)))
    assert_as_plain(saver, blocks(act), tmp_path)


def _other(value):
    if isinstance(value, tuple):
        return (False, *value[1:])
    others = {torch.float32: torch.float64, "none": "ieee", "ieee": "tf32", "tf32": "ieee"}
    return not value if isinstance(value, bool) else others.get(value) or value + 1


@pytest.mark.parametrize("position", range(settings.EVERYTHING))
def test_each_setting_is_applied_alone_and_put_back(position):
    before = settings.current(settings.EVERYTHING)
    wanted = (*before[:position], _other(before[position]), *before[position + 1 :])
    assert settings.run_under(wanted, lambda: settings.current(len(wanted))) == wanted != before
    with pytest.raises(ZeroDivisionError):
        settings.run_under(wanted, lambda: 1 / 0)
    assert settings.current(settings.EVERYTHING) == before


def test_the_public_switches_are_among_them():
    before = settings.current(settings.ON_GPU)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert settings.current(settings.ON_GPU) != before
        assert settings.current(settings.ON_CPU) == before[: settings.ON_CPU]
