import numpy as np
import pytest
from support import DTYPES, export, unpack

import highwater


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_describes_the_array(cuda, dtype):
    array = highwater.empty((2, 3), dtype, cuda.device)
    assert array.__cuda_array_interface__ == {
        "version": 3,
        "shape": (2, 3),
        "typestr": np.dtype(dtype).str,
        "strides": None,
        "data": (unpack(export(array))["address"], False),
        "stream": 1,
    }


def test_only_cuda_arrays_of_numpys_dtypes_have_it(device):
    assert hasattr(highwater.empty(1, "int8", device), "__cuda_array_interface__") == (device.backend == "cuda")
    assert not hasattr(highwater.empty(1, "bfloat16", device), "__cuda_array_interface__")


def test_no_elements_are_at_address_zero(cuda):
    buffer = highwater.Pool(cuda.device).growable(64)
    buffer.resize(64)
    assert buffer.view(0, "uint8", 8).__cuda_array_interface__["data"] == (0, False)


def test_its_stream_has_our_work_and_we_wait_for_the_consumers(cuda):
    home, theirs = cuda.device.create_stream(), cuda.create_stream()
    # This copy is only queued.
    array = highwater.array(np.uint8([1, 2, 3, 4]), cuda.device).copyto(highwater.Pool(cuda.device).on(home))
    interface = array.__cuda_array_interface__
    assert interface["stream"] == home.handle
    cuda.sync(interface["stream"])
    assert cuda.read(interface["data"][0], 4, theirs) == bytes([1, 2, 3, 4])
    cuda.fill(interface["data"][0], 4, 9, theirs)
    assert array.numpy().tolist() == [9] * 4


def test_reading_it_keeps_the_memory_in_place_while_the_array_lives(cuda):
    pool = highwater.Pool(cuda.device)
    buffer = pool.pausable("kv").growable(64)
    buffer.resize(16)
    part = buffer.view(4, "uint8")
    assert part.__cuda_array_interface__ == part.__cuda_array_interface__
    changes = (lambda: buffer.resize(32), lambda: pool.pause("kv"))
    for change in changes:
        with pytest.raises(BufferError):
            change()
    del part
    for change in changes:
        change()
