"""PyTorch's CPU tensors in our pool."""

import sys
import threading

import numpy as np
import pytest
from support import MIB

import highwater

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.forked


def take(mib):
    return torch.ones(mib * MIB, dtype=torch.uint8)


def test_tensors_and_arrays_share_one_limit_with_tags_and_peaks():
    earlier = take(1)
    highwater.torch.install(device=torch.device("cpu"), limit=100e6)
    highwater.numpy.install()
    device = highwater.torch.pool().device
    with highwater.torch.tagged("weights"), device.peak_scope() as scope:
        _weights = take(40)
        take(8)
    assert (device.tags()["weights"].allocated_bytes, scope.growth_bytes // MIB) == (40 * MIB, 48)
    _array, line = np.ones(30 * MIB, np.uint8), sys._getframe().f_lineno
    words = rf"(?s)^DefaultCPUAllocator: can't allocate memory.*held by .* in take: 40\.0 MiB.*test_cpu.py:{line} "
    with pytest.raises(torch.OutOfMemoryError, match=words):
        take(30)
    assert earlier.resize_(2 * MIB)[:MIB].all()


def test_more_than_the_machine_has_left_is_given_but_does_not_fit():
    highwater.torch.install(device="cpu")
    reading = highwater.device("cpu").memory()
    size = (reading.available_bytes + reading.total_bytes) // 2
    assert not highwater.torch.pool().will_fit([size])
    tensors = [torch.empty(size, dtype=torch.uint8) for _ in range(2)]
    assert highwater.torch.pool().memory_stats()["allocated_bytes"] >= sum(map(len, tensors))


def test_very_many_small_tensors_keep_pytorchs_alignment():
    highwater.torch.install(device="cpu")
    highwater.numpy.install()
    pairs = [(torch.empty(index % 50 + 1), np.empty(index % 50 + 1)) for index in range(30_000)]
    assert {(tensor.data_ptr() % 64, array.ctypes.data % 16) for tensor, array in pairs} == {(0, 0)}
    stats = highwater.device("cpu").memory_stats()
    assert stats["allocations"] - stats["frees"] < 20_000


def test_the_profiler_sees_the_same_allocations():
    def profile():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
            take(3) + take(3)
        return {event.key: event.self_cpu_memory_usage for event in run.key_averages()}

    own = profile()
    highwater.torch.install(device="cpu")
    assert profile() == own
    assert own["aten::add"] == 3 * MIB


def test_a_pause_discards_a_tags_tensors_and_cannot_keep_them():
    highwater.torch.install(device="cpu", limit="100MiB")
    pool = highwater.torch.pool("cpu")
    with highwater.torch.tagged("cache", pausable=True):
        cache = take(80)
    with pytest.raises(highwater.Error, match="keep_contents=False"):
        pool.pause("cache")
    pool.pause("cache", keep_contents=False)
    take(80)
    pool.resume("cache")
    assert cache.fill_(2).min() == 2


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.table = torch.arange(64.0).repeat(1 << 14, 1).t().contiguous()
        self.spare = [take(1) for _ in range(32)]

    def __len__(self):
        return 16

    def __getitem__(self, index):
        # The worker frees what its parent allocated, and has a pool and a limit of its own.
        self.spare.pop()
        with pytest.raises(torch.OutOfMemoryError):
            take(200)
        return self.table[index] * 2, highwater.torch.pool().memory_stats()["allocated_bytes"]


def test_workers_fork_while_other_threads_allocate():
    highwater.torch.install(device="cpu", limit="150MiB")
    rows, stop = Rows(), threading.Event()

    def churn():
        while not stop.is_set():
            [torch.empty(1 << power) for power in range(20)]

    threads = [threading.Thread(target=churn) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        for _ in range(8):
            loader = torch.utils.data.DataLoader(rows, 4, num_workers=2, multiprocessing_context="fork", timeout=60)
            values, held = (torch.cat(column) for column in zip(*loader, strict=True))
            assert values[:, -1].tolist() == list(range(0, 32, 2))
            assert 0 < held.min() <= held.max() < MIB
    finally:
        stop.set()
