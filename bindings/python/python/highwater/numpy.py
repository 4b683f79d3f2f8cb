"""NumPy's arrays in highwater's pool on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

from . import _allocators, _native
from ._native import Pool
from ._records import Size

__all__ = ["install", "pool", "tagged"]


def install(
    *,
    limit: Size | None = None,
    limit_fraction: float | None = None,
    backing: str | None = None,
    unit_bytes: Size | None = None,
) -> None:
    """Makes highwater the allocator of NumPy's new arrays, on every thread and for good.

    The settings are those of `Pool`. PyTorch's CPU tensors share the pool, and so its limit.
    """
    is_new = _allocators.is_new("numpy", "NumPy's allocator")
    _allocators.configure("numpy", limit, limit_fraction, backing, unit_bytes)
    if is_new:
        module = _allocators.numpy_module("_multiarray_umath")
        _native.client_hook_numpy(module._ARRAY_API, module._get_madvise_hugepage())
        _add_report(_allocators.numpy_module("_exceptions")._ArrayMemoryError)
        _allocators.add("numpy")


def pool() -> Pool:
    """The pool that holds the arrays."""
    _allocators.check("numpy", call="highwater.numpy.install()")
    return _native.client_pool(_allocators.CPU)


@contextmanager
def tagged(tag: str, *, pausable: bool = False) -> Iterator[None]:
    """Counts arrays and tensors that any thread makes in the block under `tag`.

    A `pausable` tag takes only this thread's, and `pool().pause(tag)` gives their memory back.
    """
    _allocators.check("numpy", call="highwater.numpy.install()")
    with _allocators.tagged(tag, pausable):
        yield


def _add_report(error_class: type[MemoryError]) -> None:
    """The hook can only return null, for which NumPy raises an error of its own. Our report becomes a note on it."""
    initialise = error_class.__init__

    def initialise_with_report(error: MemoryError, *arguments: object) -> None:
        initialise(error, *arguments)
        if report := _native.client_take_failure():
            error.add_note(report)

    error_class.__init__ = initialise_with_report  # type: ignore[assignment]
