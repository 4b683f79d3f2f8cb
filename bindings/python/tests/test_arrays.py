import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import DTYPES, MIB

import highwater


@pytest.mark.parametrize("dtype", [*DTYPES, "bfloat16"])
def test_empty_takes_memory_until_it_is_dropped(device, dtype):
    before = device.memory_stats()["requested_bytes"]
    array = highwater.empty((3, 5), dtype, device)
    size = 15 * (2 if dtype == "bfloat16" else np.dtype(dtype).itemsize)
    assert (array.shape, array.dtype, array.nbytes, array.device) == ((3, 5), dtype, size, device)
    assert device.memory_stats()["requested_bytes"] == before + size
    del array
    assert device.memory_stats()["requested_bytes"] == before


@pytest.mark.parametrize("dtype", DTYPES)
def test_values_survive_copies(device, dtype):
    values = np.arange(24).reshape(2, 3, 4).astype(dtype)
    array = highwater.array(values, device).copyto("cpu").copyto(device)
    device.sync()
    np.testing.assert_array_equal(array.numpy(), values, strict=True)


@pytest.mark.parametrize(
    "values",
    [np.arange(12).reshape(3, 4).T, np.arange(9)[::-2], np.arange(4, dtype=">i4"), np.float32(2.5), np.zeros((0, 3))],
    ids=["transposed", "reversed", "big-endian", "scalar", "no-elements"],
)
def test_any_layout_is_copied_by_value(values):
    back = highwater.array(values).numpy()
    assert (back.shape, back.tolist()) == (values.shape, values.tolist())


def test_bfloat16_is_rounded_on_the_way_in_and_widened_on_the_way_out():
    array = highwater.array([[1.5, 3.14159]], dtype="bfloat16")
    assert (array.dtype, array.nbytes) == ("bfloat16", 4)
    np.testing.assert_array_equal(array.numpy(), np.float32([[1.5, 3.140625]]), strict=True)


def test_any_byte_but_zero_is_true():
    stray = np.uint8([0, 7]).view(bool)
    assert highwater.array(stray).numpy().view(np.uint8).tolist() == [0, 1]


def test_zeros_clears_reused_memory():
    pool = highwater.Pool("cpu")
    highwater.array([7, 7], pool)
    assert highwater.zeros(2, np.int64, pool).numpy().tolist() == [0, 0]


@pytest.mark.parametrize(
    ("shape", "dtype", "words"),
    [((-1,), "int8", "negative"), ((1 << 40, 1 << 40), "int8", "overflows"), (1, "complex64", "no dtype")],
)
def test_bad_shapes_and_dtypes_are_refused(shape, dtype, words):
    with pytest.raises(ValueError, match=words):
        highwater.empty(shape, dtype)


def test_an_array_outlives_its_pool_and_device():
    array = highwater.array([1, 2, 3], highwater.Pool(highwater.Sim(1 << 30).device))
    gc.collect()
    assert array.numpy().tolist() == [1, 2, 3]
    device = array.device
    del array
    assert device.memory_stats()["reserved_bytes"] == 0


def test_threads_share_a_pool_and_an_array(device):
    pool, before = highwater.Pool(device), device.memory_stats()["allocated_bytes"]
    shared = [highwater.array(np.arange(500), pool)]

    def work(seed):
        own = highwater.array(np.full(100 + seed, seed), pool)
        return shared[0].copyto(pool).numpy().sum() + own.numpy()[-1]

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(work, range(100))) == [sum(range(500)) + seed for seed in range(100)]
    shared.clear()
    assert device.memory_stats()["allocated_bytes"] == before


@pytest.mark.alone
def test_other_threads_run_during_a_copy():
    source = highwater.zeros(16 * MIB, "uint8")
    # Now this thread keeps the GIL until it lets go itself.
    sys.setswitchinterval(1000)
    start, ran = threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(start.wait()))
    other.start()
    start.set()
    copies = []
    while not ran and len(copies) < 50:
        copies.append(source.copyto(source.device))
    assert ran


def test_numpy_and_array_take_an_array_for_its_values(sim):
    x = highwater.array([[1, 2, 3]], sim.device, dtype="int16")
    assert np.asarray(x).tolist() == highwater.array(x).numpy().tolist() == [[1, 2, 3]]
    assert (np.asarray(x).dtype, np.asarray(x, np.float32).dtype) == (np.int16, np.float32)
    with pytest.raises(ValueError, match="from_dlpack"):
        x.__array__(copy=False)
