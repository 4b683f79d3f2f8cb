"""The fallback: PyTorch's pluggable CUDA allocator, which needs no compiler and fits any release."""

import ctypes
from itertools import permutations

from . import _allocators, _native

# The allocator's private setters, and the entry point that each is given.
_HOOKS = {
    "set_record_stream_fn": "highwater_torch_record_stream",
    "set_reset_fn": "highwater_torch_empty_cache",
    "set_memory_fraction_fn": "highwater_torch_set_fraction",
    "set_begin_allocate_to_pool": "highwater_torch_refuse_private_pool",
}


def install(*, has_backing: bool) -> None:
    import torch

    if not has_backing and not _can_all_be_peers():
        _allocators.configure("cuda", None, None, "blocks", None)
    path = _native.__file__
    allocator = torch.cuda.memory.CUDAPluggableAllocator(path, "highwater_torch_alloc", "highwater_torch_free")
    library = ctypes.CDLL(path)
    for setter, entry_point in _HOOKS.items():
        getattr(allocator.allocator(), setter)(ctypes.cast(library[entry_point], ctypes.c_void_p).value)
    torch.cuda.memory.change_current_allocator(allocator)


def _can_all_be_peers() -> bool:
    """Asks the driver, which opens no context for it. Asking PyTorch would fix its allocator.

    Between devices that are not peers only `cudaMemcpyPeerAsync` copies mapped pages, and under a
    plugged allocator PyTorch always calls `cudaMemcpyAsync`.
    """
    _native.device("cuda:0")  # Starts the driver, or says why it cannot.
    driver = ctypes.CDLL("libcuda.so.1")

    def ask(call: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        status = driver[call](ctypes.byref(answer), *arguments)
        return answer.value if status == 0 else 0

    devices = [ask("cuDeviceGet", ordinal) for ordinal in range(ask("cuDeviceGetCount"))]
    return all(ask("cuDeviceCanAccessPeer", *pair) for pair in permutations(devices, 2))
