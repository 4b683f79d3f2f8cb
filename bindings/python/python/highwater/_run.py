"""`highwater run`, inside each of the script's processes: installs the allocators."""

import atexit
import json
import os
import sys
from contextlib import suppress
from typing import NamedTuple

from . import _allocators, _native, numpy, torch
from ._farewell import Farewell, say
from ._records import Error

SETTINGS = "HIGHWATER_RUN"


class Settings(NamedTuple):
    limit: int | None
    device: str
    is_default_device: bool
    page: str | None
    title: str
    started: float


# The allocators that this process has installed, or tried to.
_tried: set[str] = set()


def install(imported: set[str], encoded_settings: str, rank: str | None, is_owner: bool) -> None:
    """Installs what the `imported` modules need, and has not been installed."""
    settings = Settings(**json.loads(encoded_settings))
    if not _allocators.is_run:
        _begin(settings, rank, is_owner)
    hides_cuda = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if settings.device == "cuda" and not (settings.is_default_device and hides_cuda):
        needs = {"cuda": "torch"}
    else:
        needs = {"numpy": "numpy", "cpu": "torch"}
    for allocator, module in needs.items():
        if module in imported and allocator not in _tried | _allocators.installed:
            _tried.add(allocator)
            _install(allocator, settings)


def _begin(settings: Settings, rank: str | None, is_owner: bool) -> None:
    _allocators.is_run = True
    if settings.page is not None:
        _native.client_record(None)
    atexit.register(Farewell(settings.page, settings.title, settings.started, rank, is_owner, os.getpid()).bid)
    if is_owner and settings.device == "cuda":
        atexit.register(_mention_idle_pool)


def _install(allocator: str, settings: Settings) -> None:
    # The CPU's pool is shared, and the script may have changed its limit since.
    has_settings = allocator != "cuda" and bool({"cpu", "numpy"} & _allocators.installed)
    limit = None if has_settings else settings.limit
    try:
        if allocator == "numpy":
            numpy.install(limit=limit)
        else:
            torch.install(device="cuda" if allocator == "cuda" else "cpu", limit=limit)
    except (Error, ValueError) as error:
        what = "NumPy's arrays" if allocator == "numpy" else f"PyTorch's {allocator.upper()} tensors"
        is_cuda_asked_for = allocator == "cuda" and not settings.is_default_device
        if settings.limit is None and settings.page is None and not is_cuda_asked_for:
            say(f"{what} stay outside the pool: {error}")
            return
        say(f"cannot put {what} in the pool: {error}")
        with suppress(Exception):
            sys.stdout.flush()
        # Scripts catch what an import raises, and would go on with no limit.
        os._exit(1)


def _mention_idle_pool() -> None:
    if not _tried:
        say("nothing was pooled, since the script did not import PyTorch: for NumPy's arrays, pass --device cpu")
