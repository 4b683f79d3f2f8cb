"""The real PyTorch, where it is installed, on test doubles of the CUDA runtime and driver."""

import importlib.util
import os

import pytest
from support import MIB, compile_library

import highwater

pytestmark = [
    pytest.mark.alone,
    pytest.mark.skipif(importlib.util.find_spec("torch") is None, reason="needs PyTorch built for CUDA"),
]


@pytest.fixture(scope="session")
def runtime_double(tmp_path_factory):
    if "HIGHWATER_TEST_DOUBLES" not in os.environ:
        pytest.skip("needs the test doubles")
    driver = os.path.join(os.environ["HIGHWATER_TEST_DOUBLES"], "libcuda.so.1")
    return compile_library("runtime_double.cpp", tmp_path_factory.mktemp("runtime"), driver)


@pytest.fixture
def take(runtime_double):
    def take(mib, device="cuda"):
        import torch

        return torch.empty(mib * MIB, dtype=torch.uint8, device=device)

    return take


def test_tensors_live_in_our_pools(take):
    import torch

    highwater.torch.install(limit=100 * MIB)
    torch.cuda.set_per_process_memory_fraction(0.5, 1)
    device, pool = highwater.device("cuda:0"), highwater.torch.pool()
    assert pool.memory_stats()["backing"] == "pages"
    with highwater.torch.tagged("weights"):
        weights = take(60)
    assert torch.arange(5).cuda().cpu().tolist() == [0, 1, 2, 3, 4]
    assert take(0).data_ptr() == 0
    assert device.tags()["weights"].allocated_bytes == pool.memory_stats()["allocated_bytes"] == 60 * MIB

    with pytest.raises(torch.OutOfMemoryError, match=r"(?s)^CUDA out of memory.*limit.*weights 60\.0 MiB"):
        take(44)
    assert take(200, "cuda:1").numel() == 200 * MIB
    assert highwater.torch.pool(1).memory_stats()["limit_bytes"] == 640 * MIB

    del weights
    torch.cuda.empty_cache()
    assert device.memory_stats()["reserved_bytes"] == 0
    with pytest.raises(highwater.Error, match="once"):
        highwater.torch.install()
    highwater.left_for_exit = take(1)


@pytest.mark.alone(HIGHWATER_DOUBLE_CUDA="256,256:unlinked")
def test_devices_that_cannot_be_peers_get_blocks(take):
    highwater.torch.install()
    assert [highwater.torch.pool(device).memory_stats()["backing"] for device in (0, 1)] == ["blocks", "blocks"]


def test_record_stream_and_dlpack_follow_a_side_stream(take, cuda):
    import torch

    highwater.torch.install()
    side, tensor = torch.cuda.Stream(), take(4)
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


def test_features_that_need_pytorchs_own_allocator_raise(take):
    import torch

    highwater.torch.install()
    take(1)
    for call in (
        torch.cuda.memory_stats,
        torch.cuda.memory_allocated,
        torch.cuda.max_memory_allocated,
        torch.cuda.memory_summary,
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


def test_installing_too_late_or_with_bad_settings_says_so(take):
    import torch

    with pytest.raises(ValueError, match="fraction"):
        highwater.torch.install(limit_fraction=2)
    torch.cuda.init()
    with pytest.raises(highwater.Error, match="has initialised CUDA"):
        highwater.torch.install()
    with pytest.raises(highwater.Error, match="first"):
        highwater.torch.pool()
