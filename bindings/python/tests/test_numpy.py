"""NumPy's arrays in our pool."""

import asyncio
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import MIB, resident_bytes

import highwater

pytestmark = pytest.mark.alone


def held():
    return highwater.numpy.pool().memory_stats()["allocated_bytes"]


def test_every_thread_and_task_allocates_in_the_pool_and_older_arrays_still_work():
    async def in_task():
        return np.ones(MIB, np.uint8)

    with ThreadPoolExecutor(1) as older_thread:
        older = older_thread.submit(np.arange, 1000).result()
        highwater.numpy.install()
        with highwater.numpy.tagged("mine"):
            arrays = [older_thread.submit(np.ones, MIB, np.uint8).result(), asyncio.run(in_task())]
    assert highwater.device("cpu").tags()["mine"].allocated_bytes == 2 * MIB
    older.resize(MIB, refcheck=False)
    assert older[:1000].tolist() == list(range(1000))
    del older, arrays
    assert held() == 0
    with pytest.raises(highwater.Error, match="once"):
        highwater.numpy.install()


@pytest.mark.parametrize("size", [0, 1, 100_000, 5 * MIB + 77])
def test_zeros_are_zero_in_reused_memory_and_spare_their_neighbours(size):
    highwater.numpy.install()
    before, dirty, after = (np.full(count, 7, np.uint8) for count in (100, size, 100))
    address = dirty.ctypes.data
    del dirty
    zeros = np.zeros(size, np.uint8)
    assert size < 100 or zeros.ctypes.data == address
    assert (zeros.any(), before.min(), after.min()) == (False, 7, 7)


def test_large_zeros_take_no_ram_until_they_are_written():
    highwater.numpy.install()
    before = resident_bytes()
    _zeros = [np.zeros(64 * MIB, np.uint8) for _ in range(8)]
    assert resident_bytes() - before < 64 * MIB


def test_growing_in_steps_keeps_the_values_and_seldom_copies():
    highwater.numpy.install()
    array, device = np.arange(1000), highwater.device("cpu")
    allocations = device.memory_stats()["allocations"]
    for length in range(2000, 500_000, 1000):
        array.resize(length, refcheck=False)
    assert device.memory_stats()["allocations"] - allocations < 60
    array.resize(500, refcheck=False)
    assert (array.tolist(), held() < 8192) == (list(range(500)), True)


def test_running_out_is_numpys_own_error_with_the_lines_that_hold_the_memory():
    highwater.numpy.install(limit="64MiB")
    _kept, line = np.ones(40 * MIB, np.uint8), sys._getframe().f_lineno
    with pytest.raises(MemoryError, match="Unable to allocate") as caught:
        np.zeros(30 * MIB, np.uint8)
    (report,) = caught.value.__notes__
    assert "limit of 64.0 MiB" in report
    assert f"held by {__file__}:{line} in test_running_out" in report


def test_lines_of_code_that_takes_the_place_of_freed_code_are_its_own():
    highwater.numpy.install(limit="64MiB")
    for cell in range(50):
        names = {"np": np}
        exec(compile("\n" * cell + "kept = np.empty(40 << 20, 'u1')", f"<cell\x1b{cell // 2}>", "exec"), names)
        with pytest.raises(MemoryError) as caught:
            np.empty(40 * MIB, np.uint8)
        assert f"held by <cell\ufffd{cell // 2}>:{cell + 1} in <module>" in caught.value.__notes__[0]
        names.clear()


def test_a_forked_child_resizes_and_frees_inherited_arrays_under_the_same_limit():
    highwater.numpy.install()
    highwater.numpy.pool().set_limit("64MiB")
    inherited = np.arange(MIB)
    if (child := os.fork()) == 0:
        try:
            inherited.resize(2 * MIB, refcheck=False)
            stats = highwater.numpy.pool().memory_stats()
            os._exit(
                (inherited[MIB - 1], stats["allocated_bytes"], stats["limit_bytes"]) != (MIB - 1, 16 * MIB, 64 * MIB)
            )
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert held() == 8 * MIB


def test_a_history_has_the_python_stacks():
    highwater.numpy.install()
    history = highwater.History("cpu")
    _kept, line = np.ones(8 * MIB, np.uint8), sys._getframe().f_lineno
    assert f"test_numpy.py:{line}" in history.explain()


def test_python_exits_while_daemon_threads_allocate():
    program = """
import threading, time, highwater, numpy as np
highwater.numpy.install()
def churn():
    while True:
        np.sort(np.ones(1000))
for _ in range(4):
    threading.Thread(target=churn, daemon=True).start()
time.sleep(0.05)"""
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0


def test_a_pause_spares_another_threads_arrays_and_takes_its_own_after_a_resize():
    highwater.numpy.install()
    pool = highwater.numpy.pool()
    with highwater.numpy.tagged("cache", pausable=True), ThreadPoolExecutor(1) as loader:
        cache, batch = np.ones(MIB, np.uint8), loader.submit(np.ones, MIB, np.uint8).result()
    cache.resize(4 * MIB, refcheck=False)
    pool.pause("cache", keep_contents=False)
    assert (batch.sum(), pool.memory_stats()["paused_bytes"]) == (MIB, 4 * MIB)
