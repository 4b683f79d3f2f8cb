import ctypes
import gc
import struct
import weakref

import numpy as np
import pytest
from support import DTYPES, export, unpack

import highwater

Deleter = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
NAME = b"dltensor_versioned"


class Producer:
    """A tensor written out field by field, for what NumPy never exports."""

    def __init__(self, address, shape=(4,), *, place=(1, 0), kind=(1, 8, 1), offset=0, flags=0, major=1, on_delete=int):
        self.place, self.streams, self.deletions = place, [], []
        self.shape = (ctypes.c_int64 * len(shape))(*shape)
        self.deleter = Deleter(lambda _: self.deletions.append(on_delete()))
        deleter = ctypes.cast(self.deleter, ctypes.c_void_p).value if on_delete else 0
        tensor = (address, *place, len(shape), *kind, ctypes.addressof(self.shape), 0, offset)
        self.managed = ctypes.create_string_buffer(struct.pack("IIPPQPiiiBBHPPQ", major, 0, 0, deleter, flags, *tensor))
        self.capsule = new_capsule(ctypes.addressof(self.managed), NAME, None)

    def __dlpack__(self, *, stream, max_version):
        self.streams.append(stream)
        return self.capsule

    def __dlpack_device__(self):
        return self.place


@pytest.mark.parametrize("dtype", DTYPES)
def test_numpys_memory_is_shared(dtype):
    theirs = np.zeros((2, 3), dtype)
    ours = highwater.from_dlpack(theirs)
    theirs[1, 0] = 1
    assert (ours.shape, ours.dtype, ours.device.id) == ((2, 3), dtype, "cpu")
    np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
    assert np.shares_memory(np.from_dlpack(ours), theirs)


@pytest.mark.parametrize(
    "theirs",
    [np.array(2.5), np.zeros((0, 3)).T, np.arange(6)[2:], np.arange(6).reshape(2, 3)[::2], np.arange(3)[:, None]],
    ids=["scalar", "no-elements", "tail", "one-row", "new-axis"],
)
def test_any_dense_layout_is_taken(theirs):
    np.testing.assert_array_equal(highwater.from_dlpack(theirs).numpy(), theirs, strict=True)


@pytest.mark.parametrize("cut", [np.transpose, np.flip, lambda x: x[:, :2], lambda x: np.broadcast_to(x[0], (2, 3))])
def test_gaps_are_refused_and_the_tensor_is_let_go(cut):
    theirs = cut(np.zeros((2, 3)))
    alive = weakref.ref(theirs)
    with pytest.raises(BufferError, match="ascontiguousarray"):
        highwater.from_dlpack(theirs)
    del theirs
    gc.collect()
    assert alive() is None


def test_the_tensor_lives_as_long_as_the_array_or_its_exports_and_counts_as_external():
    cpu, theirs = highwater.device("cpu"), np.arange(100, dtype=np.uint8)
    before, alive = cpu.memory_stats(), weakref.ref(theirs)
    ours = highwater.from_dlpack(theirs)
    assert cpu.memory_stats()["external_by_kind"].host == before["external_by_kind"].host + 100
    assert cpu.memory_stats()["allocations"] == before["allocations"]
    holders = [ours, ours.memoryview(), np.from_dlpack(ours), export(ours)]
    del theirs, ours
    while holders:
        assert alive() is not None
        del holders[0]
    assert alive() is None
    assert cpu.memory_stats()["external_by_kind"] == before["external_by_kind"]


def test_a_producer_from_before_version_1_is_asked_again():
    class Old:
        def __dlpack__(self, stream=None):
            return np.arange(3).__dlpack__()

        def __dlpack_device__(self):
            return 1, 0

    assert highwater.from_dlpack(Old()).numpy().tolist() == [0, 1, 2]


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_a_capsule_is_taken_once(max_version):
    capsule = np.arange(3).__dlpack__(max_version=max_version)
    assert highwater.from_dlpack(capsule).numpy().tolist() == [0, 1, 2]
    with pytest.raises(ValueError, match="has been used"):
        highwater.from_dlpack(capsule)


def test_what_has_no_dlpack_is_pointed_to_array():
    with pytest.raises(TypeError, match=r"highwater\.array"):
        highwater.from_dlpack([1, 2])


def test_our_own_array_is_returned_as_it_is(sim):
    ours = highwater.zeros(1, "int8", sim.device)
    assert highwater.from_dlpack(ours) is ours


def test_read_only_memory_stays_so():
    ours = highwater.from_dlpack(np.frombuffer(b"tide", np.uint8))
    assert not np.from_dlpack(ours).flags.writeable
    assert not np.asarray(ours, copy=False).flags.writeable
    assert np.from_dlpack(ours, copy=True).flags.writeable
    with pytest.raises(BufferError, match="read-only"):
        ours.__dlpack__()
    with pytest.raises(TypeError, match="read-write"):
        struct.pack_into("B", ours.memoryview().obj, 0, 1)


def test_arrays_over_the_same_bytes_are_copied_but_not_onto_themselves(device):
    buffer = highwater.Pool("cpu").growable(8)
    buffer.resize(8)
    buffer.write(0, b"low tide")
    shared = np.asarray(buffer.view(8, "uint8"), copy=False)
    first, second = highwater.from_dlpack(shared[:6]), highwater.from_dlpack(shared[4:])
    del shared
    assert [bytes(part.copyto(device).numpy()) for part in (first, second)] == [b"low ti", b"tide"]
    with pytest.raises(BufferError, match="exported"):
        buffer.write(0, second.memoryview())


@pytest.mark.parametrize("on_delete", [int, None])
def test_the_offset_counts_and_a_deleter_runs_once(on_delete):
    data = np.arange(8, dtype=np.uint8)
    producer = Producer(data.ctypes.data, (2, 2), offset=3, on_delete=on_delete)
    ours = highwater.from_dlpack(producer)
    assert (ours.numpy().tolist(), producer.streams, producer.deletions) == ([[3, 4], [5, 6]], [None], [])
    del ours
    assert len(producer.deletions) == bool(on_delete)


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e5m2", "float4_e2m1fn", "int4"])
@pytest.mark.parametrize("shape", [(3, 4), (4, 3)])
def test_types_that_numpy_lacks_come_back_as_they_went(dtype, shape):
    back = highwater.from_dlpack(export(highwater.zeros(shape, dtype)))
    assert (back.dtype, back.shape) == (dtype, shape)


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"major": 2}, BufferError, r"DLPack 2\.0"),
        ({"place": (8, 0)}, BufferError, "device type 8"),
        ({"kind": (5, 64, 1)}, BufferError, "type code 5"),
        ({"kind": (2, 32, 4)}, BufferError, "4 lanes"),
        ({"kind": (0, 4, 1), "flags": 4}, BufferError, "4 bits"),
        ({"shape": (-1,)}, BufferError, "negative"),
        ({"shape": (1 << 40, 1 << 40)}, ValueError, "overflows"),
        ({"address": 0}, ValueError, "no memory"),
        ({"offset": (1 << 64) - 1}, ValueError, "no memory"),
    ],
)
def test_a_refused_capsule_keeps_its_tensor(fields, error, words):
    data = np.zeros(64, np.uint8)
    producer = Producer(**{"address": data.ctypes.data} | fields)
    with pytest.raises(error, match=words):
        highwater.from_dlpack(producer)
    assert producer.deletions == []
    assert '"dltensor_versioned"' in repr(producer.capsule)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("id", "place", "stream"), [("cuda:1", (2, 1), 1), ("rocm:2", (10, 2), 0)])
def test_a_gpus_tensor_is_asked_for_on_the_default_stream(id, place, stream):
    owner = highwater.array(np.uint8([1, 2, 3, 4]), id)
    address = unpack(export(owner))["address"]
    producer = Producer(address, (3,), place=place, offset=1)
    ours = highwater.from_dlpack(producer)
    assert (ours.device.id, ours.numpy().tolist(), producer.streams) == (id, [2, 3, 4], [stream])
    assert unpack(export(ours))["address"] == address + 1
    del ours


@pytest.mark.parametrize("is_exported", [False, True])
def test_the_deleter_runs_after_the_device_has_finished(cuda, is_exported):
    owner, side = highwater.array(np.uint8([1, 2, 3, 4]), cuda.device), cuda.create_stream()
    address = unpack(export(owner))["address"]
    producer = Producer(address, place=(2, 0), on_delete=lambda: seen.raw)
    ours = highwater.from_dlpack(producer)
    if is_exported:
        export(ours, stream=side)
    seen = cuda.start_read(address, 4, side if is_exported else None)
    assert seen.raw == bytes(4)
    del ours
    assert producer.deletions == [bytes([1, 2, 3, 4])]
