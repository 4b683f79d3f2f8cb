"""NumPy's arrays take about the RAM under `highwater run` that they take on glibc."""

import os
import resource
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random

import numpy as np
import pytest
from support import MIB, assert_resident_as_on_glibc, mappings, resident_bytes

import highwater

alone = pytest.mark.alone(OPENBLAS_NUM_THREADS="1")


def stats():
    return highwater.device("cpu").memory_stats()


def faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def threads():
    return list(Path("/proc/self/task").iterdir())


def wait_until(is_done):
    deadline = time.monotonic() + 20
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def in_child(work):
    if (child := os.fork()) == 0:
        try:
            work()
            os._exit(0)
        finally:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def cycle(count):
    for _ in range(count):
        _arrays = [np.ones(MIB, np.uint8) for _ in range(200)]
        del _arrays


@pytest.mark.parametrize(
    "pattern",
    [
        *["peak", "asleep", "zeros", "small_zeros", "zeros_after_ones", "empty", "sparse", "tiny"],
        *["resize", "resize_two", "resize_once", "fromiter", "fork"],
    ],
)
def test_resident_memory_is_as_on_glibc(pattern):
    assert_resident_as_on_glibc(pattern, "numpy")


@alone
def test_zeros_in_memory_that_has_ram_take_no_page_faults():
    highwater.numpy.install()
    for step in range(103):
        if step == 3:
            before = faults()
        array = np.zeros(5 * MIB, np.uint8)
        assert not array.any()
        array[::4096] = 1
    assert faults() - before < 100


@alone
def test_zeros_are_zero_whichever_pages_were_written_before():
    highwater.numpy.install()
    chance = Random(1)
    for _ in range(300):
        array = np.zeros(int(2 ** chance.uniform(12, 26)), np.uint8)
        array[chance.randrange(4096) :: chance.choice([1, 4096, 100_000, 3 * MIB])] = 1
        size = array.size
        del array
        assert not np.zeros(size - chance.randrange(100), np.uint8).any()


@alone
def test_memory_that_each_step_needs_stays_until_the_steps_end():
    highwater.numpy.install()
    start = resident_bytes()
    cycle(1)
    assert resident_bytes() - start < 48 * MIB
    cycle(2)
    before = faults()
    cycle(3)
    assert faults() - before < 1000
    wait_until(lambda: resident_bytes() - start < 8 * MIB and len(threads()) == 1)
    assert stats()["reserved_bytes"] < 8 * MIB


@alone
def test_idle_memory_goes_back_while_the_job_works_with_less():
    highwater.numpy.install()
    cycle(3)
    wait_until(lambda: np.ones(8 * MIB, np.uint8).all() and stats()["reserved_bytes"] < 32 * MIB)


@alone
def test_gaps_between_live_arrays_give_up_their_ram():
    highwater.numpy.install()
    start = resident_bytes()
    kept = [np.full(200_000, index % 255 + 1, np.uint8) for index in range(2000)][::2]
    wait_until(lambda: resident_bytes() - start < 1.1 * 200_000 * len(kept))
    assert all((array == 2 * index % 255 + 1).all() for index, array in enumerate(kept))


@alone
def test_memory_that_was_reserved_stays():
    highwater.numpy.install()
    highwater.numpy.pool().reserve(256 * MIB)
    cycle(1)
    wait_until(lambda: len(threads()) == 1)
    assert stats()["reserved_bytes"] >= 256 * MIB


@alone
def test_the_thread_takes_no_signal_ends_before_a_fork_and_starts_in_the_child():
    def free_and_sleep():
        cycle(3)
        assert len(threads()) == 2
        wait_until(lambda: stats()["reserved_bytes"] < 8 * MIB)

    highwater.numpy.install()
    cycle(3)
    assert len(threads()) == 2
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    os.kill(os.getpid(), signal.SIGUSR1)
    assert signal.sigwait([signal.SIGUSR1]) == signal.SIGUSR1
    at_fork = []
    os.register_at_fork(after_in_parent=lambda: at_fork.append(len(threads())))
    in_child(free_and_sleep)
    assert at_fork == [1]


@alone
def test_a_forked_child_gives_back_arrays_of_any_size_and_keeps_their_neighbours():
    def free_most():
        before, kept = resident_bytes(), arrays[::100]
        arrays.clear()
        assert before - resident_bytes() > 100 * MIB
        assert all((array == 7).all() for array in kept)

    highwater.numpy.install()
    arrays = [np.full(5000, 7, np.uint8) for _ in range(25_000)]
    in_child(free_most)
    assert all((array == 7).all() for array in arrays)


@alone
def test_large_arrays_leave_no_mappings_behind():
    highwater.numpy.install()
    before = mappings()
    arrays = [np.empty(5 * MIB, np.uint8) for _ in range(40_000)]
    assert mappings() < before + 4200
    for array in arrays[:3000]:
        array[0] = 1
    del arrays[:-1]
    assert mappings() < before + 100


@alone
def test_a_resize_needs_room_for_one_copy_and_if_that_fails_loses_nothing():
    highwater.numpy.install(limit="512MiB")
    with highwater.numpy.tagged("grown"):
        array = np.arange(75 * MIB, dtype=np.uint32)
    _neighbour = np.ones(MIB, np.uint8)
    for mebibytes in (600, 301, 600, 500, 40):
        kept = min(array.size, 75 * MIB, mebibytes * MIB // 4)
        if mebibytes > 512:
            with pytest.raises(MemoryError):
                array.resize(mebibytes * MIB // 4, refcheck=False)
        else:
            array.resize(mebibytes * MIB // 4, refcheck=False)
        assert np.array_equal(array[:kept:1021], np.arange(0, kept, 1021))
        assert not array[kept::1021].any()
        assert highwater.device("cpu").tags()["grown"].allocated_bytes == array.nbytes
    assert stats()["peak_reserved_bytes"] <= 512 * MIB


@alone
def test_a_resize_that_has_no_room_for_a_copy_of_a_small_array_makes_none():
    highwater.numpy.install(limit="40MiB")
    _other, array = np.ones(20 * MIB, np.uint8), np.full(12 * MIB, 3, np.uint8)
    array.resize(13 * MIB, refcheck=False)
    assert array.sum() == 36 * MIB


@alone
def test_threads_keep_their_values_through_resizes_frees_and_trims():
    def churn(seed):
        chance, arrays = Random(seed), {}
        for step in range(1500):
            key, size, value = chance.randrange(12), int(2 ** chance.uniform(0, 25.5)), step % 255 + 1
            if key in arrays:
                array, former = arrays.pop(key)
                kept = min(size, array.size)
                if chance.random() < 0.5:
                    array.resize(size, refcheck=False)
                assert (array[:kept:509] == former).all()
                assert array[kept - 1] == former
            else:
                array = np.zeros(size, np.uint8)
                assert not array[::509].any()
            if chance.random() < 0.7:
                array[:] = value
                arrays[key] = array, value

    highwater.numpy.install()
    crowd = [np.ones(3) for _ in range(20_000)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(churn, range(3)))
    assert all(array.sum() == 3 for array in crowd)
    del crowd
    assert stats()["allocated_bytes"] == 0


@alone
def test_very_many_small_arrays_count_under_their_tag_their_line_and_the_limit():
    highwater.numpy.install(limit="64MiB")
    crowd = [np.full(3, index) for index in range(30_000)]
    with highwater.numpy.tagged("rows"):
        rows, line = [np.full(100, index) for index in range(50_000)], sys._getframe().f_lineno
    tagged_bytes = highwater.device("cpu").tags()["rows"].allocated_bytes
    assert 0 <= tagged_bytes - 800 * len(rows) <= 128 << 10
    with pytest.raises(MemoryError) as caught:
        _more = [np.empty(100) for _ in range(50_000)]
    assert f"held by {__file__}:{line} in " in caught.value.__notes__[0]
    assert "38.1 MiB in 50000 allocations" in caught.value.__notes__[0]
    del caught
    rows[-1].resize(200, refcheck=False)
    assert all(array[0] == array[2] == index for arrays in (crowd, rows) for index, array in enumerate(arrays))
    del rows
    assert highwater.device("cpu").tags()["rows"].allocated_bytes == 0
    del crowd
    assert stats()["allocated_bytes"] == 0


@alone
def test_very_many_small_arrays_pause_and_fork():
    def replace_half():
        del crowd[::2]
        fresh = [np.full(3, 5) for _ in range(30_000)]
        assert stats()["allocated_bytes"] >= 24 * len(fresh)
        assert ({array.sum() for array in crowd}, {array.sum() for array in fresh}) == ({3}, {15})

    highwater.numpy.install()
    pool, crowd = highwater.numpy.pool(), [np.ones(3) for _ in range(60_000)]
    with highwater.numpy.tagged("cache", pausable=True):
        cache = [np.ones(100) for _ in range(10_001)]
    assert stats()["allocations"] - stats()["frees"] < 20_000
    pool.pause("cache", keep_contents=False)
    assert pool.memory_stats()["paused_bytes"] >= 800 * len(cache)
    with highwater.numpy.tagged("cache"), pytest.raises(MemoryError):
        np.empty(100)
    del cache[::2]
    pool.resume("cache")
    with highwater.numpy.tagged("cache"):
        cache += [np.empty(100) for _ in range(6000)]
    assert len({array.ctypes.data for array in cache}) == len(cache)
    in_child(replace_half)


@alone
def test_a_resize_copies_if_the_only_room_is_in_the_arrays_own_page():
    highwater.numpy.install(limit="64MiB", backing="pages", unit_bytes="64MiB")
    array = np.ones(20 * MIB, np.uint8)
    array.resize(24 * MIB, refcheck=False)
    assert array.sum() == 20 * MIB


@alone
def test_a_resize_near_the_limit_counts_no_failure():
    highwater.numpy.install(limit="16MiB")
    array = np.ones(7800 << 10, np.uint8)
    array.resize(7900 << 10, refcheck=False)
    assert highwater.device("cpu").memory_stats()["failures"] == 0


@alone
def test_a_resize_leaves_addresses_for_others_under_ulimit_v():
    def mapped_bytes():
        return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()

    highwater.numpy.install()
    array = np.ones(20 * MIB, np.uint8)
    before = mapped_bytes()
    resource.setrlimit(resource.RLIMIT_AS, (before + 4096 * MIB, resource.getrlimit(resource.RLIMIT_AS)[1]))
    for mebibytes in (48, 50, 60):
        array.resize(mebibytes * MIB, refcheck=False)
    assert array.sum() == 20 * MIB
    assert mapped_bytes() - before < 512 * MIB


@alone
def test_zeros_ask_for_no_huge_pages_on_a_numpy_whose_own_do_not():
    def has_asked():
        return " hg " in Path("/proc/self/smaps").read_text()

    np.__version__ = "2.1.3"
    highwater.numpy.install()
    _zeros = np.zeros(64 * MIB, np.uint8)
    assert not has_asked()
    _empty = np.empty(64 * MIB, np.uint8)
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    assert has_asked() == (setting.exists() and "[madvise]" in setting.read_text())
