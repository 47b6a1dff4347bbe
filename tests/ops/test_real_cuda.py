"""What only a real GPU can show."""

import threading

import pytest
import torch
from torch.testing import assert_close

import scrimp
from scrimp.codecs import OneBit
from tests.support.tensors import assert_equal

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU"),
]


def test_kernels_run_on_the_current_stream():
    x, busy = torch.zeros(1 << 20, device="cuda"), torch.ones(4096, 4096, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # On any other stream the kernels would overtake the fill, and see zeros.
        for _ in range(20):
            busy @ busy
        decoded = OneBit().decode(OneBit().encode(x.fill_(3)))
    torch.cuda.synchronize()
    assert_equal(decoded, torch.full((1 << 20,), 3.0))


def test_a_new_thread_needs_no_set_up():
    x, packets = torch.randn(1000, device="cuda"), []
    thread = threading.Thread(target=lambda: packets.append(OneBit().encode(x)))
    thread.start()
    thread.join()
    assert_equal(packets[0].data, OneBit().encode(x).data)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_the_tensors_device_is_used_and_the_current_one_kept():
    x = torch.randn(1000)
    assert_equal(OneBit().encode(x.to("cuda:1")).data, OneBit().encode(x.to("cuda:0")).data)
    assert torch.cuda.current_device() == 0


def test_mixed_devices_are_refused():
    with pytest.raises(ValueError, match=r"on cpu, but x has \(9,\) on cuda:0"):
        OneBit().encode(torch.ones(9, device="cuda"), torch.zeros(9))


@pytest.mark.parametrize("bits", [32, 8])
def test_a_captured_step_replays_with_a_new_learning_rate(bits):
    def build():
        param, lr = torch.ones(5000, device="cuda", requires_grad=True), torch.tensor(0.1).cuda()
        param.grad = torch.linspace(-1, 2, 5000, device="cuda")
        optimizer = scrimp.optim.AdamW(
            [param], lr, capturable=True, state_bits=bits, max_grad_norm=1
        )
        optimizer.step()
        return param, lr, optimizer

    (captured, captured_lr, first), (plain, plain_lr, second) = build(), build()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        first.step()
    for lr in (0.05, 0.01):
        captured_lr.fill_(lr)
        plain_lr.fill_(lr)
        graph.replay()
        second.step()
    assert_close(captured, plain, rtol=0, atol=0)


def test_one_group_may_span_devices():
    params = [torch.ones(9, device=name, requires_grad=True) for name in ("cpu", "cuda", "cpu")]
    for param in params:
        param.grad = torch.ones_like(param)
    scrimp.optim.SGD(params, lr=1.0, max_grad_norm=27**0.5 / 2).step()
    assert_close(params, [torch.full((9,), 0.5)] * 3, check_device=False)
