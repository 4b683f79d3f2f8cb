"""PyTorch's CUDA tensors in highwater's pools. PyTorch is imported only by `install`."""

import ctypes
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import permutations

from . import _native
from ._native import Pool
from ._records import Error

__all__ = ["install", "pool", "tagged"]

# The allocator's private setters, and the entry point that each is given.
_HOOKS = {
    "set_record_stream_fn": "highwater_torch_record_stream",
    "set_reset_fn": "highwater_torch_empty_cache",
    "set_memory_fraction_fn": "highwater_torch_set_fraction",
    "set_begin_allocate_to_pool": "highwater_torch_refuse_private_pool",
}

_is_installed = False

# The tags of the open `tagged` blocks, oldest first. Blocks of different threads end in any order.
_open_tags: dict[object, str] = {}
_open_tags_lock = threading.RLock()


def install(
    *,
    limit: int | None = None,
    limit_fraction: float | None = None,
    backing: str | None = None,
    unit_bytes: int | None = None,
) -> None:
    """Makes highwater PyTorch's CUDA allocator, for good. Call it once, before PyTorch uses CUDA.

    Each device gets a pool with these settings, which are those of `Pool`. The default backing is
    blocks if two visible devices cannot be peers, since PyTorch could not copy pages between them.
    """
    global _is_installed
    import torch

    if _is_installed:
        raise Error("highwater is PyTorch's allocator already: call install() once")
    if sys.platform != "linux" or torch.version.cuda is None:
        raise Error("highwater's allocator needs Linux, and a PyTorch built for CUDA")
    if torch.cuda.is_initialized():
        raise Error(
            "PyTorch has initialised CUDA, so its allocator is fixed: call highwater.torch.install() "
            "before making any CUDA tensor or stream, or asking for a device's properties"
        )
    if backing is None and not _can_all_be_peers():
        backing = "blocks"
    _native.torch_configure(limit, limit_fraction, backing, unit_bytes)

    path = _native.__file__
    allocator = torch.cuda.memory.CUDAPluggableAllocator(path, "highwater_torch_alloc", "highwater_torch_free")
    library = ctypes.CDLL(path)
    for setter, entry_point in _HOOKS.items():
        getattr(allocator.allocator(), setter)(ctypes.cast(library[entry_point], ctypes.c_void_p).value)
    torch.cuda.memory.change_current_allocator(allocator)
    _is_installed = True


def pool(device: int = 0) -> Pool:
    """The pool that holds PyTorch's tensors on the CUDA device of that index."""
    _check_installed()
    return _native.torch_pool(device)


@contextmanager
def tagged(tag: str) -> Iterator[None]:
    """Counts tensors made in the block under `tag`: those of all threads, since `backward` has its own."""
    _check_installed()
    block = object()
    with _open_tags_lock:
        _native.torch_set_tag(tag)
        _open_tags[block] = tag
    try:
        yield
    finally:
        with _open_tags_lock:
            del _open_tags[block]
            _native.torch_set_tag(next(reversed(_open_tags.values()), ""))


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


def _check_installed() -> None:
    if not _is_installed:
        raise Error("highwater is not PyTorch's allocator: call highwater.torch.install() first")
