import errno
import os
import pickle
import random
import re
import signal
import subprocess
import sys
import weakref

import pytest
import torch

from scrimp._swap import devices
from scrimp.memory import Swapper
from tests.support import backends, swapping

MIB = 1 << 20


def noise(nbytes, device="cpu"):
    return torch.randint(256, (nbytes,), dtype=torch.uint8, device=device)


LAYOUTS = {
    "scalar": lambda x: x[0, 0, 0],
    "empty": lambda x: x[:0],
    "whole": lambda x: x,
    "transposed": lambda x: x.permute(2, 0, 1),
    "offset": lambda x: x.view(-1)[3:],
    "gaps": lambda x: x[:, ::3, 1:],
    "expanded": lambda x: x[:, :1].expand(-1, 9, -1),
    "overlapping": lambda x: x.view(-1)[:999].unfold(0, 5, 2),
    "bool": lambda x: x > 0,
    "bfloat16": lambda x: x.bfloat16()[1:],
    "conjugate": lambda x: torch.complex(x, x).conj(),
}


@pytest.mark.kernels
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_tensor_comes_back_as_it_was(route, layout):
    tensor = LAYOUTS[layout](torch.randn(37, 129, 171, device=route.device))
    swapper = Swapper(route.to)
    handle = swapper.send(tensor)
    swapper.wait()
    expected = tensor.clone()
    tensor.untyped_storage().fill_(0)
    handle.prefetch()
    for back in (handle.get(), handle.get()):
        torch.testing.assert_close(back, expected, rtol=0, atol=0)
        assert back.stride() == tensor.stride()


@pytest.mark.parametrize(
    "name", ["host-file", "host-buffered", "gpu-file", "gpu-pinned", "gpu-whole-pinned"]
)
def test_threads_and_streams_under_tsan(name, tmp_path):
    program = backends.emulator_file("swap_stress")
    # An old TSan cannot start under a new kernel's address randomization.
    command = ["setarch", "-R", program, tmp_path, name]
    run = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (run.returncode, run.stderr) == (0, "")
    assert re.fullmatch(r"\d{3} checked, 0 wrong, 0 bytes left, 0 device waits\n", run.stdout)


def test_bytes_in_flight_are_bounded(route):
    swapper, sources, handles = Swapper(route.to, max_in_flight=3 * MIB), [], []
    for _ in range(24):
        tensor = noise(MIB, route.device)
        sources.append(weakref.ref(tensor.untyped_storage()))
        handles.append(swapper.send(tensor))
        del tensor
        assert 1 <= sum(source() is not None for source in sources) <= 3
    swapper.wait()
    assert not any(source() for source in sources)


def test_a_tensor_that_has_not_left_comes_straight_back(tmp_path):
    with swapping.use("emulated-pinned", tmp_path):
        tensor = noise(MIB)
        assert Swapper("cpu").send(tensor).get().data_ptr() == tensor.data_ptr()


def test_changing_a_source_too_early_raises(route):
    tensor = torch.ones(MIB, device=route.device)
    handle = Swapper(route.to).send(tensor)
    tensor.add_(1)
    handle.wait()
    with pytest.raises(RuntimeError, match=r"changed in place.*wait\(\)"):
        handle.get()


@pytest.mark.kernels
def test_space_is_what_is_held_and_stays_flat_as_shapes_change(route):
    swapper, held, most, choose = Swapper(route.to), [], 0, random.Random(0)
    pool = noise(4 * MIB, route.device)
    for _ in range(200):
        start = choose.randrange(MIB)
        tensor = pool[start : start + choose.randrange(MIB // 4, 3 * MIB)]
        held.append((swapper.send(tensor), tensor))
        most = max(most, sum(handle.nbytes for handle, _ in held))
        if len(held) > 40:
            handle, expected = held.pop(choose.randrange(len(held)))
            handle.wait()
            assert torch.equal(handle.get(), expected)
            del handle
    assert most <= swapper.stats()["bytes_reserved"] <= 1.05 * most
    if route.to != "cpu":
        assert most <= swapping.disk_bytes(route.to) <= 1.05 * most
    held.clear()
    assert swapper.stats()["bytes_held"] == 0


@pytest.mark.parametrize("may_be_direct", [True, False])
def test_nothing_stays_in_the_page_cache(tmp_path, may_be_direct):
    tensor, back = noise(16 * MIB), torch.empty(16 * MIB, dtype=torch.uint8)
    parcel, departure = devices.native.to_files(bytes(tmp_path), -1, may_be_direct).send(tensor, 0)
    departure.wait()
    parcel.fetch(0, back, 0).wait()
    assert torch.equal(back, tensor)
    [file] = swapping.swap_files(tmp_path)
    command = ["fincore", "--bytes", "--noheadings", "-oRES", f"/proc/{os.getpid()}/fd/{file.name}"]
    assert int(subprocess.check_output(command)) == 0


def test_the_file_is_private_and_goes_with_its_last_tensor(tmp_path):
    workers = swapping.worker_count()
    handle = Swapper(tmp_path).send(noise(MIB))
    [file] = swapping.swap_files(tmp_path)
    assert (file.stat().st_mode & 0o777, file.stat().st_nlink) == (0o600, 0)
    del handle
    assert not swapping.swap_files(tmp_path)
    assert swapping.worker_count() == workers


def test_a_fork_cannot_touch_the_parents_file_and_kill_leaves_nothing(tmp_path):
    program = """
import os, sys, time, torch, scrimp
swapper = scrimp.memory.Swapper(sys.argv[1])
handle = swapper.send(torch.arange(99999))
handle.wait()
if os.fork() == 0:
    try:
        handle.get()
    except RuntimeError as error:
        print(error, flush=True)
    del handle, swapper
    os._exit(0)
os.wait()
print(torch.equal(handle.get(), torch.arange(99999)), flush=True)
time.sleep(60)
"""
    command = [sys.executable, "-c", program, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            assert "make a new Swapper after a fork" in child.stdout.readline()
            assert child.stdout.readline() == "True\n"
            assert swapping.swap_files(tmp_path, child.pid)
        finally:
            child.send_signal(signal.SIGKILL)
    assert not list(tmp_path.iterdir())


@pytest.mark.kernels
def test_a_lack_of_space_raises_and_loses_nothing(tmp_path):
    swapper, tensor = Swapper(tmp_path), noise(MIB)
    first = swapper.send(tensor)
    first.wait()
    with swapping.file_size_limit(MIB + MIB // 2), pytest.raises(OSError, match="ulimit") as caught:
        swapper.send(tensor)
    assert caught.value.errno == errno.EFBIG
    assert str(tmp_path) in str(caught.value)
    assert torch.equal(first.get(), tensor)
    assert torch.equal(swapper.send(tensor).get(), tensor)


@pytest.mark.kernels
def test_a_write_that_fails_later_raises_and_keeps_the_tensor(tmp_path):
    swapper, tensor = Swapper(tmp_path), noise(4 * MIB)
    swapper.send(tensor).wait()
    with swapping.file_size_limit(MIB):
        handle = swapper.send(tensor)
        with pytest.raises(OSError, match="could not write"):
            swapper.wait()
    swapper.wait()
    assert torch.equal(handle.get(), tensor)


def test_a_full_and_a_read_only_disk(tmp_path):
    program = """
import subprocess, sys, torch, scrimp
for options in ("ro", "size=1m"):
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", sys.argv[1]], check=True)
    try:
        scrimp.memory.Swapper(sys.argv[1]).send(torch.ones(1 << 20))
    except OSError as error:
        print(error)
"""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    command = ["unshare", "-rm", sys.executable, "-c", program, tmp_path]
    run = subprocess.run(command, capture_output=True, text=True, check=True)
    assert re.search("Read-only file system.*can write to\n.*The disk is full", run.stdout)
    assert "is a file system in memory" in run.stderr


@pytest.mark.kernels
def test_a_file_that_was_cut_never_gives_a_wrong_tensor(tmp_path):
    swapper = Swapper(tmp_path)
    handle = swapper.send(noise(4 * MIB))
    swapper.wait()
    os.truncate(*swapping.swap_files(tmp_path), MIB + 1)
    for attempt in (handle.get, lambda: swapper.send(noise(MIB)), handle.get):
        with pytest.raises(OSError, match=f"short read.*cut to {MIB + 1}"):
            attempt()


@pytest.mark.kernels
@pytest.mark.parametrize("name", ["emulated-pinned", "emulated-file"])
def test_a_failed_pinned_allocation(name, tmp_path):
    with swapping.use(name, tmp_path) as route:
        swapper, tensor = Swapper(route.to), noise(MIB)
        swapping.emulated().limit_pinned_allocations(0)
        try:
            with pytest.raises(MemoryError, match=r"could not pin \d+ more bytes"):
                # Staging buffers that earlier engines have left are used up first.
                _ = [swapper.send(tensor), *(Swapper(route.to).send(tensor) for _ in range(99))]
        finally:
            swapping.emulated().limit_pinned_allocations(1 << 60)
        assert torch.equal(swapper.send(tensor).get(), tensor)


def test_cpu_to_cpu_says_that_it_saves_nothing():
    with pytest.warns(UserWarning, match="saves nothing"):
        assert Swapper("cpu").send(torch.ones(3)).get().tolist() == [1, 1, 1]


def test_bad_arguments(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"nowhere.*Create that directory"):
        Swapper(tmp_path / "nowhere")
    for to in (None, "", 3):
        with pytest.raises(TypeError, match="path of a directory"):
            Swapper(to)
    with pytest.raises(ValueError, match="max_in_flight is -1"):
        Swapper(tmp_path, max_in_flight=-1)
    for value in ([1], torch.ones(2).to_sparse(), torch.ones(2, device="meta")):
        with pytest.raises(TypeError, match="pass a dense tensor"):
            Swapper(tmp_path).send(value)
    with pytest.raises(TypeError, match="save what get"):
        pickle.dumps(Swapper(tmp_path).send(torch.ones(1)))
