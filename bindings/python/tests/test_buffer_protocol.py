import ctypes
import hashlib
import io

import numpy as np
import pytest
from support import DTYPES

import highwater


@pytest.mark.parametrize("dtype", DTYPES)
def test_asarray_shares_the_memory_only_when_asked_to(dtype):
    ours = highwater.zeros((2, 3), dtype)
    shared, copy = np.asarray(ours, copy=False), np.asarray(ours)
    shared[1, 0] = 1
    assert shared.dtype.type is np.dtype(dtype).type
    assert ours.numpy().tolist() == [[0, 0, 0], [1, 0, 0]]
    assert not copy.any()


@pytest.mark.parametrize("shape", [(), (0, 3), (5,), (2, 1, 3)])
def test_a_memoryview_is_that_of_the_same_numpy_array(shape):
    ours, theirs = highwater.zeros(shape, "int16").memoryview(), memoryview(np.zeros(shape, "int16"))
    for name in ["shape", "strides", "format", "itemsize", "nbytes", "readonly"]:
        assert getattr(ours, name) == getattr(theirs, name), name


def test_another_dtype_is_a_copy():
    ours = highwater.array([1, 2], dtype="int32")
    assert np.shares_memory(np.asarray(ours, "int32", copy=False), np.asarray(ours, copy=False))
    assert np.asarray(ours, "float32").tolist() == [1, 2]
    with pytest.raises(ValueError, match="copy"):
        np.asarray(ours, "float32", copy=False)


def test_files_and_hashes_take_the_bytes():
    ours = highwater.empty((2, 2), "uint16")
    assert io.BytesIO(b"low tide").readinto(ours.memoryview()) == 8
    assert hashlib.sha256(ours.memoryview()).digest() == hashlib.sha256(b"low tide").digest()


def test_column_major_is_refused_unless_it_is_the_same():
    def get(shape):
        out, f_contiguous = ctypes.create_string_buffer(128), 0x58
        ctypes.pythonapi.PyObject_GetBuffer(
            ctypes.py_object(highwater.zeros(shape).memoryview().obj), out, f_contiguous
        )
        ctypes.pythonapi.PyBuffer_Release(out)

    get((1, 3))
    with pytest.raises(BufferError, match="row-major"):
        get((2, 3))


def test_what_cannot_be_shared_is_refused_and_asarray_copies_it(sim):
    for ours in (highwater.array([1.5], sim.device), highwater.array([1.5], dtype="bfloat16")):
        with pytest.raises(BufferError, match=r"numpy\(\)"):
            ours.memoryview()
        assert np.asarray(ours).tolist() == [1.5]
    with pytest.raises(BufferError, match="shape"):
        highwater.empty((0, 1 << 63)).memoryview()


def test_an_export_holds_off_a_pause_and_a_resize_until_it_is_released():
    pool = highwater.Pool("cpu")
    buffer = pool.pausable("kv").growable(64)
    buffer.resize(16)
    part = buffer.view(4, "uint8", 8)
    with part.memoryview() as shared:
        shared[:] = b"tide"
        for change in (lambda: pool.pause("kv"), lambda: buffer.resize(0)):
            with pytest.raises(BufferError):
                change()
    assert bytes(buffer.view(16, "uint8").memoryview())[8:12] == b"tide"
    pool.pause("kv")
    for share in (highwater.Array.memoryview, lambda array: np.asarray(array, copy=False)):
        with pytest.raises(highwater.PausedError):
            share(part)
    pool.resume("kv")
    buffer.resize(0)
    with pytest.raises(ValueError, match="offset 8"):
        part.memoryview()


def test_the_memory_lives_as_long_as_the_export():
    pool = highwater.Pool("cpu")
    shared = np.asarray(highwater.array([1, 2, 3], pool), copy=False)
    assert pool.memory_stats()["allocated_bytes"] > 0
    del shared
    assert pool.memory_stats()["allocated_bytes"] == 0
