"""PyTorch's devices, dtypes and tensors, as arguments and as clients. Its CUDA runs on the test doubles."""

import subprocess
import sys

import pytest
from support import DTYPES

import highwater

torch = pytest.importorskip("torch")
NARROW = ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]


def test_pytorch_is_never_imported():
    program = "import sys, highwater; highwater.zeros(1, float, 'cpu'); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.usefixtures("cuda")
@pytest.mark.parametrize(("name", "id"), [("cpu", "cpu"), ("cpu:0", "cpu"), ("cuda:1", "cuda:1"), ("cuda", "cuda:0")])
def test_a_torch_device_is_taken_wherever_a_device_is(name, id):
    named = torch.device(name)
    made = [highwater.Pool(named), highwater.zeros(1, device=named), highwater.array([1]).copyto(named)]
    assert {highwater.device(named).id, *(each.device.id for each in made)} == {id}
    highwater.History(named)
    assert not torch.cuda.is_initialized()


@pytest.mark.usefixtures("cuda")
def test_cuda_means_rocm_to_a_pytorch_built_for_that(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert highwater.device(torch.device("cuda", 2)).id == "rocm:2"


def test_what_names_none_of_our_devices_is_refused():
    with pytest.raises(ValueError, match="meta"):
        highwater.device(torch.device("meta"))
    with pytest.raises(TypeError, match="not Tensor"):
        highwater.device(torch.zeros(1))


@pytest.mark.parametrize("name", DTYPES + NARROW)
def test_a_torch_dtype_is_taken_wherever_a_dtype_is(name):
    dtype, buffer = getattr(torch, name), highwater.Pool("cpu").growable(8)
    buffer.resize(8)
    made = [highwater.empty(1, dtype), highwater.frombuffer(bytes(dtype.itemsize), 1, dtype), buffer.view(1, dtype)]
    assert {each.dtype for each in made} == {name}


def test_values_are_converted_to_a_torch_dtype_that_we_have():
    assert highwater.array([3.14159], dtype=torch.bfloat16).numpy().tolist() == [3.140625]
    for dtype in (torch.complex64, torch.float4_e2m1fn_x2):
        with pytest.raises(ValueError, match="no dtype"):
            highwater.empty(2, dtype)


@pytest.mark.parametrize("name", DTYPES + NARROW)
def test_a_tensors_memory_is_shared(name):
    theirs = torch.ones(3, 2).to(getattr(torch, name))[1:]
    ours = highwater.from_dlpack(theirs)
    theirs[0] = torch.tensor([2, 4]).to(theirs.dtype)
    assert (ours.dtype, ours.numpy().tolist()) == (name, theirs.float().tolist())
    assert torch.from_dlpack(ours).data_ptr() == theirs.data_ptr()


def test_pairs_of_4_bit_floats_are_counted_singly():
    theirs = torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    assert highwater.from_dlpack(theirs).numpy().tolist() == [[0.5, 1, 6, -6]]


def test_a_capsule_and_an_empty_tensor_are_taken_but_no_transpose():
    assert highwater.from_dlpack(torch.utils.dlpack.to_dlpack(torch.arange(2))).numpy().tolist() == [0, 1]
    assert highwater.from_dlpack(torch.empty(0, 3)).shape == (0, 3)
    with pytest.raises(BufferError, match=r"contiguous\(\)"):
        highwater.from_dlpack(torch.zeros(2, 3).T)


def test_pytorch_shares_an_array_by_the_buffer_protocol():
    ours = highwater.zeros(3, "int32")
    torch.frombuffer(ours.memoryview(), dtype=torch.int32)[1] = 7
    assert ours.numpy().tolist() == [0, 7, 0]


def test_asarray_takes_an_array_for_its_values_and_not_its_bytes():
    assert torch.asarray(highwater.array([[1, 2]], dtype="int32"), dtype=torch.float32).tolist() == [[1, 2]]


@pytest.mark.forked
def test_cuda_tensors_are_shared_both_ways():
    highwater.torch.install()
    torch.cuda.set_device(1)
    device = highwater.device(torch.device("cuda"))
    assert device.id == "cuda:1"

    theirs = torch.arange(6).cuda()[2:]
    ours = highwater.from_dlpack(theirs)
    assert (ours.device, ours.__cuda_array_interface__["data"][0]) == (device, theirs.data_ptr())
    del theirs
    assert (ours.numpy().tolist(), device.memory_stats()["requested_bytes"]) == ([2, 3, 4, 5], 512)
    del ours
    assert device.memory_stats()["requested_bytes"] == 0
