"""Where our subclass cannot be had, PyTorch's pluggable allocator serves instead. It runs on the test doubles."""

import ctypes
import os

import pytest
import scenarios
from scenarios import take
from support import MIB, Driver

import highwater

torch = scenarios.torch = pytest.importorskip("torch")


def install_on_another_release(**settings):
    torch.__version__ = "2.99.0"
    with pytest.warns(RuntimeWarning, match=r"falls back .* this is 2\.99\.0"):
        highwater.torch.install(**settings)


@pytest.mark.forked
@pytest.mark.parametrize(("compiler", "reason"), [("/nonexistent", "install g"), ("false", "could not compile")])
def test_without_a_compiler_cuda_falls_back_and_the_cpu_is_refused(tmp_path, compiler, reason):
    os.environ.update(CXX=compiler, XDG_CACHE_HOME=str(tmp_path))
    with pytest.raises(highwater.Error, match=reason):
        highwater.torch.install(device="cpu")
    with pytest.warns(RuntimeWarning, match=reason):
        highwater.torch.install()
    _tensor = take(MIB)
    assert (torch.cuda.get_allocator_backend(), highwater.torch.pool().memory_stats()["allocated_bytes"]) == (
        "pluggable",
        MIB,
    )


@pytest.mark.forked
def test_tensors_live_in_our_pools():
    install_on_another_release(limit=100 * MIB)
    torch.cuda.set_per_process_memory_fraction(0.05, 1)
    device, pool = highwater.device("cuda:0"), highwater.torch.pool()
    assert pool.memory_stats()["backing"] == "pages"
    with highwater.torch.tagged("weights"):
        weights = take(60 * MIB)
    assert torch.arange(5).cuda().cpu().tolist() == [0, 1, 2, 3, 4]
    assert take(0).data_ptr() == 0
    assert device.tags()["weights"].allocated_bytes == pool.memory_stats()["allocated_bytes"] == 60 * MIB

    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)^CUDA out of memory.*weights 60\.0 MiB.*held by .* in take"):
        take(44 * MIB)
    assert highwater.torch.pool(1).memory_stats()["limit_bytes"] == 64 * MIB

    del weights
    torch.cuda.empty_cache()
    assert device.memory_stats()["reserved_bytes"] == 0
    with pytest.raises(highwater.Error, match="once"):
        highwater.torch.install()


@pytest.mark.forked(HIGHWATER_DOUBLE_CUDA="256,256:unlinked")
def test_devices_that_cannot_be_peers_get_blocks():
    install_on_another_release()
    assert [highwater.torch.pool(device).memory_stats()["backing"] for device in (0, 1)] == ["blocks", "blocks"]


@pytest.mark.forked
def test_record_stream_and_dlpack_follow_a_side_stream():
    install_on_another_release()
    cuda = Driver(highwater.device("cuda:0"), ctypes.CDLL("libcuda.so.1"))
    side, tensor = torch.cuda.Stream(), take(4 * MIB)
    cuda.fill(tensor.data_ptr(), 4, 7, side.cuda_stream)
    tensor.record_stream(side)
    del tensor
    assert cuda.device.memory_stats()["awaiting_bytes"] == 4 * MIB

    for dtype in ("float32", "bfloat16"):
        queued = highwater.array([1.5, 2], cuda.device, dtype=dtype).copyto(cuda.device)
        with torch.cuda.stream(side):
            shared = torch.from_dlpack(queued)
            assert (shared.is_cuda, shared.dtype, shared.cpu().tolist()) == (True, getattr(torch, dtype), [1.5, 2])
            shared.copy_(torch.tensor([3, 4], dtype=shared.dtype))
        assert queued.numpy().tolist() == [3, 4]


@pytest.mark.forked
def test_features_that_need_the_subclass_raise():
    install_on_another_release()
    take(1)
    for call in (
        torch.cuda.memory_stats,
        torch.cuda.reset_peak_memory_stats,
        torch.cuda.memory_snapshot,
        torch.cuda.memory._record_memory_history,
        torch.cuda.MemPool,
        torch.cuda.get_per_process_memory_fraction,
        lambda: take(1).untyped_storage()._share_cuda_(),
    ):
        with pytest.raises(RuntimeError, match="does not yet support"):
            call()
    with pytest.raises(RuntimeError, match="CUDA graphs"), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.CUDAGraph().capture_begin()
    # The refusal must not leave the generator waiting for the capture's end.
    torch.rand(4, device="cuda")
