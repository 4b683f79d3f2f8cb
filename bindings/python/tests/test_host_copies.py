"""Copies from and to Python's memory, which go in chunks when they are large."""

import resource
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
from support import MIB

import highwater


def pattern(nbytes):
    """Its period divides no chunk."""
    return np.tile(np.arange(251, dtype=np.uint8), nbytes // 251 + 1)[:nbytes]


@pytest.mark.parametrize("nbytes", [5 * MIB + 1, 32 * MIB, 32 * MIB + 1, 100 * MIB + 3])
def test_every_chunk_lands_in_its_place(device, nbytes):
    data = pattern(nbytes)
    assert np.array_equal(highwater.array(data, device).numpy(), data)


@pytest.mark.parametrize("is_pausable", [False, True])
def test_a_large_write_is_made_whole_or_not_at_all(cuda, is_pausable):
    pool, data = highwater.Pool(cuda.device), pattern(70 * MIB)
    buffer = (pool.pausable("kv") if is_pausable else pool).growable(80 * MIB)
    buffer.resize(72 * MIB)
    buffer.write(3, data)
    with pytest.raises(ValueError, match="offset"):
        buffer.write(3 * MIB, data)
    buffer.release(68 * MIB, 4 * MIB)
    with pytest.raises(ValueError, match="not committed"):
        buffer.write(0, data)
    assert np.array_equal(buffer.view(67 * MIB, "uint8", 3).numpy(), data[: 67 * MIB])


def test_bfloat16_is_rounded_across_chunks():
    data = pattern(16 * MIB + 1500) * np.float32(1.01)
    ours = highwater.array(data, dtype="bfloat16").numpy()
    assert np.array_equal(ours, data.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.alone
@pytest.mark.skipif(sys.platform != "linux", reason="counts in Linux's unit")
def test_a_large_copy_holds_no_second_one(cuda):
    data = np.ones(400 * MIB, np.uint8)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    highwater.array(data, cuda.device)
    # The test double's device memory is the host's too.
    assert (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10 < data.nbytes + 200 * MIB


@pytest.mark.alone
def test_another_thread_may_change_the_data_during_a_copy(cuda):
    data, start = np.zeros(40 * MIB, np.uint8), threading.Event()
    # Now this thread keeps the GIL until it lets go itself.
    sys.setswitchinterval(1000)
    other = threading.Thread(target=lambda: start.wait() and data.fill(1))
    other.start()
    start.set()
    copies = [highwater.array(data, cuda.device) for _ in range(5)]
    assert data[0] == 1
    assert all(copy.numpy().max() <= 1 for copy in copies)
