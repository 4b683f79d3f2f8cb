"""What our subclass adds to PyTorch's CUDA allocator, on the test doubles."""

import contextlib
import ctypes
import os
import pickle
import subprocess
import sys
import threading
from multiprocessing.reduction import ForkingPickler

import pytest
import scenarios
from scenarios import contents, extent, filled, overlap, take
from support import MIB, on_doubles

import highwater

torch = scenarios.torch = pytest.importorskip("torch")


@pytest.mark.forked
def test_tensors_live_in_a_pool_for_each_device_and_installing_starts_no_driver():
    highwater.torch.install(limit="100MiB")
    assert ctypes.CDLL("libcuda.so.1").double_calls() == 0
    with highwater.torch.tagged("weights"):
        tensors = [take(60 * MIB), take(70 * MIB, "cuda:1")]
    for index, tensor in enumerate(tensors):
        pool = highwater.torch.pool(tensor.device)
        assert (pool.device.id, pool.memory_stats()["backing"]) == (f"cuda:{index}", "pages")
        assert pool.device.tags()["weights"].allocated_bytes == torch.cuda.memory_reserved(index) == tensor.nbytes


@pytest.mark.forked
def test_scattered_idle_memory_serves_what_pytorchs_allocator_has_no_room_for():
    highwater.torch.install(limit="100MiB")
    kept = [filled(4 * MIB, value) for value in range(24)][::2]
    assert contents(filled(48 * MIB, 99)) == [99, 99]
    assert [contents(tensor)[0] for tensor in kept] == list(range(0, 24, 2))
    assert torch.cuda.max_memory_reserved() <= 100 * MIB


@pytest.mark.forked
def test_running_out_names_the_lines_that_hold_the_memory():
    highwater.torch.install(limit="100MiB")
    line = sys._getframe().f_lineno
    _layer = torch.nn.Linear(4096, 4096, bias=False, device="cuda")
    _batches = [torch.empty(2 * MIB, device="cuda") for _ in range(3)]
    with pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory\. Tried to allocate 20\.00 MiB") as caught:
        take(20 * MIB)
    first, second = str(caught.value).partition("held by ")[2].splitlines()
    assert first.startswith(f"{__file__}:{line + 1} in test_running_out")
    assert first.endswith(": 64.0 MiB in 1 allocation")
    assert f"{__file__}:{line + 2} in " in second
    assert second.endswith(": 24.0 MiB in 3 allocations")


@pytest.mark.forked
def test_the_lower_of_the_limit_and_the_fraction_holds():
    highwater.torch.install(limit="100MiB")
    torch.cuda.set_per_process_memory_fraction(0.5)
    assert scenarios.outcome(take, 200 * MIB) != "ok"
    highwater.torch.pool().set_limit(None)
    assert [scenarios.outcome(take, mib * MIB) == "ok" for mib in (200, 950)] == [True, False]


@pytest.mark.forked
def test_one_limit_covers_the_pool_and_pytorchs_private_pools():
    highwater.torch.install(limit="200MiB")
    private = torch.cuda.MemPool()
    take(180 * MIB)
    with torch.cuda.use_mem_pool(private):
        _inside = take(120 * MIB)
    _outside = take(60 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"external 120\.0 MiB"):
        take(40 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"pool holds 60\.00 MiB"), torch.cuda.use_mem_pool(private):
        take(40 * MIB)
    assert torch.cuda.max_memory_reserved() == 180 * MIB


@pytest.mark.forked
def test_what_a_graph_uses_is_neither_reused_nor_moved_while_it_lives():
    # PyTorch 2.11 makes two small tensors for its generator before the capture.
    highwater.torch.install(limit="202MiB")
    inputs, graph = [filled(40 * MIB, 7)], torch.cuda.CUDAGraph()
    places = [extent(inputs[0])]
    with torch.cuda.graph(graph):
        scratch = inputs.pop().clone()
        output = scratch.clone()
        places += [extent(scratch), extent(output)]
        del scratch
    torch.cuda.empty_cache()
    kept = [filled(4 * MIB, 9) for _ in range(20)][::2]
    kept.append(filled(20 * MIB, 9))
    with pytest.raises(torch.OutOfMemoryError, match=r"graphs  keep 40\.00 MiB"):
        take(40 * MIB)
    assert not any(overlap(place, extent(tensor)) for place in places for tensor in kept)
    graph.replay()
    assert (contents(output), {tuple(contents(tensor)) for tensor in kept}) == ([7, 7], {(9, 9)})

    del graph, output, kept
    assert take(200 * MIB).numel() == 200 * MIB


@pytest.mark.forked
def test_a_paused_tags_tensors_leave_the_card_and_come_back_in_place():
    highwater.torch.install(limit="100MiB")
    with highwater.torch.tagged("weights", pausable=True):
        weights = filled(60 * MIB, 7)
    address, pool = weights.data_ptr(), highwater.torch.pool()
    pool.pause("weights")
    assert torch.cuda.memory_reserved() == 0
    filled(90 * MIB, 9)
    pool.resume("weights")
    assert (weights.data_ptr(), contents(weights)) == (address, [7, 7])


@pytest.mark.forked
def test_pausing_is_refused_on_blocks():
    highwater.torch.install(backing="blocks")
    with pytest.raises(highwater.Error, match="would move them"):
        highwater.torch.pool().pausable("weights")


@pytest.mark.forked
def test_tensors_stay_aligned_beside_the_users_own_arrays():
    highwater.torch.install()
    _array = highwater.empty(1, "uint8", highwater.torch.pool())
    assert [take(size).data_ptr() % 512 for size in (1, 700)] == [0, 0]


@contextlib.contextmanager
def green_stream():
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    context.set_context()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield


@pytest.mark.forked
def test_a_stream_made_under_a_green_context_is_accepted():
    highwater.torch.install()
    take(1)
    with green_stream():
        assert contents(filled(MIB, 3)) == [3, 3]


PLACES = {
    "the pool": contextlib.nullcontext,
    "a private pool": lambda: torch.cuda.use_mem_pool(torch.cuda.MemPool()),
    "a per-thread stream": lambda: torch.cuda.stream(torch.cuda.ExternalStream(scenarios.PER_THREAD_STREAM)),
    "a green context's stream": green_stream,
}


@pytest.mark.forked
@pytest.mark.parametrize("place", PLACES)
def test_a_warm_allocation_takes_no_process_wide_lock(place):
    """The clients' locks are held across a fork, and a handler that is registered before ours runs meanwhile."""
    libc, seen = ctypes.PyDLL(None), []
    is_warm, may_go, is_done, got_lock = (threading.Event() for _ in range(4))

    @ctypes.CFUNCTYPE(None)
    def while_locked():
        if is_warm.is_set():
            may_go.set()
            seen.extend([is_done.wait(10), got_lock.wait(0.2)])

    def allocate():
        take(1)
        with PLACES[place]():
            for done in (is_warm, is_done):
                for _ in range(100):
                    take(MIB)
                done.set()
                may_go.wait()
            # It waits without the GIL, which the handler needs.
            highwater.torch.pool(0)
            got_lock.set()

    libc["__register_atfork"](while_locked, None, None, None)
    highwater.torch.install(limit="100MiB")
    thread = threading.Thread(target=allocate, daemon=True)
    thread.start()
    assert is_warm.wait(60)
    if libc.fork() == 0:
        os._exit(0)
    thread.join()
    assert seen == [True, False]
    assert got_lock.is_set()


@pytest.mark.forked
def test_a_private_pool_follows_a_limit_that_another_thread_changes():
    highwater.torch.install(limit="200MiB")
    with torch.cuda.use_mem_pool(_private := torch.cuda.MemPool()):
        _kept = take(20 * MIB)
        scenarios.in_thread(lambda: highwater.torch.pool().set_limit("100MiB"))
        assert scenarios.outcome(take, 120 * MIB) != "ok"
        scenarios.in_thread(lambda: torch.cuda.set_per_process_memory_fraction(0.05))
        assert [scenarios.outcome(take, mib * MIB) == "ok" for mib in (60, 20)] == [False, True]


def receive(tensor, prelude=""):
    """Has a process that knows nothing of highwater read the tensor, and then write it."""
    program = f"""import pickle, sys, torch
{prelude}
tensor = pickle.load(sys.stdin.buffer)
print(tensor.cpu().unique().tolist())
tensor.copy_(torch.full(tensor.shape, 8, dtype=torch.uint8))"""
    sent = bytes(ForkingPickler.dumps(tensor, pickle.HIGHEST_PROTOCOL))
    return subprocess.run([sys.executable, "-c", program], input=sent, capture_output=True)


@pytest.mark.forked
@pytest.mark.parametrize("backing", ["pages", "blocks"])
def test_a_receiver_needs_no_call_of_its_own(backing):
    highwater.torch.install(backing=backing, limit="60MiB")
    # On pages, the tensor is stitched from the gaps.
    kept = [filled(4 * MIB, 1) for _ in range(14 if backing == "pages" else 1)][::2]
    tensor = filled(20 * MIB, 7)
    assert receive(tensor).stdout == b"[7]\n"
    assert (contents(tensor), {tuple(contents(other)) for other in kept}) == ([8, 8], {(1, 1)})


@pytest.mark.forked
def test_a_receiver_that_has_started_cuda_is_told_what_to_do_and_a_sent_tensor_cannot_pause():
    highwater.torch.install()
    with highwater.torch.tagged("weights", pausable=True):
        tensor = filled(MIB, 7)
    assert b"call highwater.torch.install() here too" in receive(tensor, "torch.cuda.init()").stderr
    with pytest.raises(BufferError):
        highwater.torch.pool().pause("weights")


@pytest.mark.forked
def test_a_private_pools_tensor_reaches_a_receiver_that_has_started_cuda():
    highwater.torch.install()
    with torch.cuda.use_mem_pool(_private := torch.cuda.MemPool()):
        tensor = filled(MIB, 7)
    assert receive(tensor, "torch.cuda.init()").stdout == b"[7]\n"


@pytest.mark.forked(HIGHWATER_DOUBLE_CUDA="256:unshared")
def test_the_sender_hears_if_the_driver_cannot_export_pages():
    highwater.torch.install()
    with pytest.raises(RuntimeError, match="send a CPU tensor"):
        ForkingPickler.dumps(take(MIB))


@pytest.mark.forked(HIGHWATER_DOUBLE_CUDA="256,256:unlinked")
def test_pages_are_copied_between_devices_that_cannot_be_peers():
    highwater.torch.install()
    assert contents(filled(4 * MIB, 7).to("cuda:1")) == [7, 7]
    assert highwater.torch.pool(1).memory_stats()["backing"] == "pages"


@pytest.mark.forked
def test_pytorchs_snapshot_adds_up_and_is_explained(tmp_path):
    highwater.torch.install()
    torch.cuda.memory._record_memory_history(stacks="python")
    kept = [take(10 * MIB) for _ in range(5)][::2]
    torch.cuda.memory._dump_snapshot(tmp_path / "snapshot.pickle")
    segments = torch.cuda.memory_snapshot()
    assert sum(segment["total_size"] for segment in segments) == torch.cuda.memory_reserved() == 50 * MIB
    assert [segment["address"] for segment in segments] == [0, *(tensor.data_ptr() for tensor in kept)]
    command = [sys.executable, "-m", "highwater", "explain", tmp_path / "snapshot.pickle"]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "50.0 MiB" in report
    assert "scenarios.py" in report


@pytest.mark.forked
def test_what_cannot_work_is_refused_at_install():
    with pytest.raises(ValueError, match="fraction"):
        highwater.torch.install(limit_fraction=2)
    with pytest.raises(ValueError, match="'meta'"):
        highwater.torch.install(device="meta")
    os.environ["TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"] = "1"
    with pytest.raises(highwater.Error, match="unset TORCH_NCCL"):
        highwater.torch.install()
    torch.cuda.init()
    with pytest.raises(highwater.Error, match="has initialised CUDA"):
        highwater.torch.install()
    with pytest.raises(highwater.Error, match="first"):
        highwater.torch.pool()


def test_a_script_under_run_exits_cleanly_with_tensors_and_a_daemon_thread_left(tmp_path):
    (tmp_path / "train.py").write_text("""
import threading, torch
kept = torch.empty(8 << 20, dtype=torch.uint8, device="cuda")
threading.Thread(target=threading.Event().wait, daemon=True).start()
print(torch.cuda.get_allocator_backend(), torch.cuda.memory_allocated())
""")
    command = [sys.executable, "-m", "highwater", "run", "--limit", "1GB", tmp_path / "train.py"]
    done = subprocess.run(command, env=os.environ | on_doubles(), capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"highwater {8 << 20}\n"), done.stderr
    assert "cuda:0 peaked at 8.0 MiB" in done.stderr
