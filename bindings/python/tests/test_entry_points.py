"""The pluggable allocator's entry points, driven without PyTorch on the CUDA test double."""

import atexit
import csv
import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_double, c_size_t, c_void_p
from pathlib import Path

import pytest
from support import MIB, compile_library

import highwater
from highwater import _allocators, _native, _pluggable

pytestmark = pytest.mark.alone
TRACE = Path(__file__).parents[3] / "benchmarks/traces/resnet50-train.csv"


class Thrown(Exception):
    pass


class EntryPoints:
    def __init__(self, caller):
        self.caller, self.ours = ctypes.CDLL(caller), ctypes.CDLL(_native.__file__)

    def call(self, through, name, *arguments):
        function = self.caller[through]
        function.restype = ctypes.c_char_p
        if message := function(self.ours[f"highwater_torch_{name}"], *arguments):
            raise Thrown(message.decode())

    def alloc(self, size, device=0, stream=None):
        out = c_void_p()
        self.call("call_alloc", "alloc", c_size_t(size), device, c_void_p(stream), byref(out))
        return out.value

    def free(self, address):
        self.ours.highwater_torch_free(c_void_p(address), c_size_t(0), 0, None)

    def record_stream(self, address, stream):
        self.call("call_record_stream", "record_stream", c_void_p(address), c_void_p(stream))


@pytest.fixture(scope="session")
def caller(tmp_path_factory):
    return compile_library("caller.cpp", tmp_path_factory.mktemp("caller"))


@pytest.fixture
def torch(cuda, caller):
    return EntryPoints(caller)


@pytest.mark.alone(HIGHWATER_DOUBLE_CUDA="16384")
def test_a_trace_is_served_without_overlap_and_shows_in_the_statistics(torch, cuda):
    live, requested, peak = {}, 0, 0
    with TRACE.open() as rows:
        for row in csv.DictReader(rows):
            if row["Action"] == "allocate":
                size = int(row["Size"])
                start = torch.alloc(size)
                assert start % 512 == 0
                assert all(start + size <= other or other + length <= start for other, length in live.values())
                live[row["Pointer"]] = start, size
                requested += -(-size // 512) * 512
                peak = max(peak, requested)
            else:
                start, size = live.pop(row["Pointer"])
                torch.free(start)
                requested -= -(-size // 512) * 512
    stats = cuda.device.memory_stats()
    assert (stats["requested_bytes"], stats["peak_requested_bytes"]) == (requested, peak)
    assert 1 << 30 < peak <= stats["peak_reserved_bytes"] < 1.1 * peak

    for start, _ in live.values():
        torch.free(start)
    torch.call("call_hook", "empty_cache")
    assert cuda.device.memory_stats()["reserved_bytes"] == 0


def test_running_out_throws_the_report_and_the_next_allocation_works(torch):
    _native.client_configure(False, 100 * MIB, None, None, None)
    _native.client_set_tag("weights")
    torch.alloc(60 * MIB)
    with pytest.raises(Thrown, match=r"(?s)^CUDA out of memory\. cuda:0 .*limit.*weights 60\.0 MiB"):
        torch.alloc(44 * MIB)
    assert torch.alloc(40 * MIB)
    with pytest.raises(Thrown, match="cuda:9"):
        torch.alloc(1, device=9)


def test_empty_tensors_foreign_pointers_and_warm_calls_reach_no_driver(torch, cuda):
    stream = cuda.create_stream()
    torch.free(torch.alloc(MIB, stream=stream))
    calls = cuda.library.double_calls()
    assert torch.alloc(0) is None
    torch.free(None)
    torch.record_stream(0x1000, stream)
    torch.free(torch.alloc(MIB, stream=stream))
    assert cuda.library.double_calls() == calls


@pytest.mark.parametrize("ordinal", [0, 1], ids=["own-device", "other-device"])
def test_memory_is_not_reused_while_a_recorded_stream_needs_it(torch, cuda, ordinal):
    torch.alloc(1, device=ordinal)
    side, address = cuda.create_stream(ordinal), torch.alloc(4 * MIB)
    cuda.fill(address, 4, 7, None)
    cuda.sync(None)
    # On another device this also needs peer access to the pool's pages.
    seen = cuda.start_read(address, 4, side, ordinal)
    torch.record_stream(address, side)
    torch.free(address)
    cuda.fill(torch.alloc(4 * MIB), 4, 9, None)
    cuda.sync(None)
    cuda.sync(side, ordinal)
    assert seen.raw == bytes([7] * 4)


def test_each_device_has_a_pool_whose_fraction_may_be_set_at_any_time(torch):
    torch.call("call_set_fraction", "set_fraction", c_double(0.5), 2)
    torch.alloc(MIB, device=1)
    torch.alloc(3 * MIB, device=2)
    pools = [_native.client_pool(device).memory_stats() for device in (1, 2)]
    assert [(pool["allocated_bytes"], pool["limit_bytes"]) for pool in pools] == [(MIB, None), (3 * MIB, 512 * MIB)]
    torch.call("call_set_fraction", "set_fraction", c_double(0.1), 2)
    with pytest.raises(Thrown, match="limit"):
        torch.alloc(200 * MIB, device=2)


def test_tagged_blocks_may_end_in_any_order(torch, cuda, monkeypatch):
    monkeypatch.setattr(_allocators, "installed", {"cuda"})
    # As those of two threads do.
    first, second = highwater.torch.tagged("first"), highwater.torch.tagged("second")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    torch.alloc(MIB)
    second.__exit__(None, None, None)
    torch.alloc(2 * MIB)
    held = {name: tag.allocated_bytes for name, tag in cuda.device.tags().items() if tag.allocated_bytes}
    assert held == {"second": MIB, "": 2 * MIB}


@pytest.mark.parametrize(
    "expected",
    [
        pytest.param(True, marks=pytest.mark.alone(HIGHWATER_DOUBLE_CUDA="256,256,256")),
        pytest.param(False, marks=pytest.mark.alone(HIGHWATER_DOUBLE_CUDA="256,256,256:unlinked")),
    ],
)
def test_devices_that_cannot_be_peers_are_noticed(cuda, expected):
    assert _pluggable._can_all_be_peers() is expected


def test_graph_capture_is_refused(torch):
    with pytest.raises(Thrown, match="CUDA graphs"):
        torch.call("call_hook", "refuse_private_pool")


def test_threads_free_each_others_tensors_and_the_last_goes_at_exit(torch, cuda):
    streams = [None, cuda.create_stream(), cuda.create_stream()]
    with ThreadPoolExecutor(4) as threads:
        addresses = list(threads.map(lambda n: torch.alloc(1 + n * 999, stream=streams[n % 3]), range(300)))
        list(threads.map(torch.free, addresses[:0:-1]))
    assert len(set(addresses)) == 300
    assert highwater.device("cuda:0").memory_stats()["requested_bytes"] == 512
    torch.record_stream(addresses[0], streams[1])
    atexit.register(torch.free, addresses[0])


def test_pytorchs_pool_takes_a_new_limit_but_does_not_call_back(torch):
    torch.alloc(60 * MIB)
    pool = _native.client_pool(0).tagged("weights")
    with pytest.raises(highwater.Error, match="PyTorch's or NumPy's pool"):
        pool.on_pressure(print)
    pool.set_limit(100 * MIB)
    with pytest.raises(Thrown, match="limit"):
        torch.alloc(44 * MIB)
