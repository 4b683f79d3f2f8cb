"""PyTorch's tensors in highwater's pools. PyTorch is imported only by `install`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from . import _allocators, _native, _subclass
from ._native import Pool
from ._records import Error, Size

__all__ = ["install", "pool", "tagged"]


def install(
    *,
    device: object = "cuda",
    limit: Size | None = None,
    limit_fraction: float | None = None,
    backing: str | None = None,
    unit_bytes: Size | None = None,
) -> None:
    """Makes highwater PyTorch's allocator on every CUDA device, or on the CPU, for good.

    Call it once for each, and for CUDA before PyTorch uses it. Each device gets a pool with these settings, which are
    those of `Pool`. The first call with a release of PyTorch compiles some C++. If that cannot be done, it raises
    `Error`, and PyTorch keeps its own allocator.
    """
    import torch

    kind = torch.device(device).type
    if kind not in ("cuda", "cpu"):
        raise ValueError(f"highwater can be PyTorch's allocator on 'cuda' or 'cpu', and not on {kind!r}")
    is_new = _allocators.is_new(kind, f"PyTorch's {kind.upper()} allocator")
    if not is_new:
        _allocators.configure(kind, limit, limit_fraction, backing, unit_bytes)
        return
    if kind == "cuda":
        _check_cuda()
    try:
        install_subclass = _subclass.load(kind)
    except _subclass.UnavailableError as reason:
        raise Error(f"highwater cannot be PyTorch's {kind.upper()} allocator: {reason}") from None
    _allocators.configure(kind, limit, limit_fraction, backing, unit_bytes)
    install_subclass()
    if kind == "cuda":
        _prepare_receivers()
        _allocators.show_limit(_native.client_within_limit)
    _allocators.add(kind)


def pool(device: object = None) -> Pool:
    """The pool that holds PyTorch's tensors on a device, given as PyTorch takes it.

    The default is the first CUDA device, or the CPU if highwater is the allocator only there.
    """
    _allocators.check("cuda", "cpu", call="highwater.torch.install()")
    import torch

    if device is None:
        device = 0 if "cuda" in _allocators.installed else "cpu"
    place = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    _allocators.check(place.type, call=f"highwater.torch.install(device={place.type!r})")
    if place.type == "cpu":
        return _native.client_pool(_allocators.CPU)
    return _native.client_pool(torch.cuda.current_device() if place.index is None else place.index)


@contextmanager
def tagged(tag: str, *, pausable: bool = False) -> Iterator[None]:
    """Counts tensors made in the block under `tag`: those of all threads, since `backward` has its own.

    A `pausable` tag has pages to itself, which `pool().pause(tag)` gives back. It takes only the tensors of this
    thread and of its `backward`.
    """
    _allocators.check("cuda", "cpu", call="highwater.torch.install()")
    with _allocators.tagged(tag, pausable):
        yield


def _check_cuda() -> None:
    import torch

    if torch.version.cuda is None:
        raise Error("this PyTorch is not built for CUDA: for its CPU tensors, call install(device='cpu')")
    if torch.cuda.is_initialized():
        raise Error(
            "PyTorch has initialised CUDA, so its allocator is fixed: call highwater.torch.install() "
            "before making any CUDA tensor or stream, or asking for a device's properties"
        )
    for prefix in ("TORCH_", ""):
        name = f"{prefix}NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
        if os.environ.get(name, "0").lower() in ("1", "y", "yes", "t", "true"):
            raise Error(f"NCCL cannot register pages that move: unset {name}, and register a torch.cuda.MemPool")


def _prepare_receivers() -> None:
    """PyTorch pickles a CUDA tensor as a call of this function, which in the receiver would not know our pages."""
    from torch.multiprocessing import reductions

    global _pytorchs_rebuild
    _pytorchs_rebuild, reductions.rebuild_cuda_tensor = reductions.rebuild_cuda_tensor, _rebuild_cuda_tensor


_pytorchs_rebuild: Any = None


def _rebuild_cuda_tensor(*arguments: object) -> object:
    import torch
    from torch.multiprocessing import reductions

    # A tensor of a private pool has PyTorch's own handle. Ours start as in `sharing.h`.
    if not any(isinstance(argument, bytes) and argument.startswith(b"hwater") for argument in arguments):
        return (_pytorchs_rebuild or reductions.rebuild_cuda_tensor)(*arguments)
    if "cuda" not in _allocators.installed and not torch.cuda.is_initialized():
        install()
    if _pytorchs_rebuild is None:
        raise Error(
            "this tensor is from a process whose allocator is highwater: call highwater.torch.install() "
            "here too, before using CUDA, or start the program with `highwater run`"
        )
    return _pytorchs_rebuild(*arguments)
