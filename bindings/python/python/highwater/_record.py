"""Setting the recorder to watch PyTorch and NumPy. Nothing here may raise into the job."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

from . import _allocators, _native
from ._records import Error

# Any number that a node does not hold by chance.
_NODE_NUMBER = 0x68_69_67_68_77_61
# From here on, setting a card's memory fraction is known to make no context on it.
_FRACTION_NEEDS_NO_CONTEXT = (2, 11)

# Each is told every optimizer that has stepped, and the number of the job's step, from 1, if that ended one.
step_observers: list[Callable[[object, int | None], object]] = []


class Watch:
    """The one recording of this process."""

    def __init__(
        self,
        *,
        cards: bool,
        cpu: bool,
        cpu_limit: int | None = None,
        destination: object = None,
        starts_late: bool = False,
    ) -> None:
        """PyTorch's and NumPy's own allocators are held to `cpu_limit`."""
        self._wants_cards, self._wants_cpu, self._cpu_limit = cards, cpu, cpu_limit
        self._card_limit: int | None = None
        self.watched: set[str] = set()
        if not _native.record_start(cards, cpu, destination):
            version = ".".join(map(str, sys.version_info[:2]))
            _native.record_note(
                f"highwater cannot read the frames of this build of Python {version}, so no line is named."
            )
        if cpu:
            total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            _native.record_device(_allocators.CPU, total_bytes=total, limit_bytes=cpu_limit, starts_late=starts_late)
        if _allocators.installed:
            _native.record_on_pool()

    def add_numpy(self) -> None:
        if self._wants_cpu and "numpy" not in self.watched:
            self.watched.add("numpy")
            with _noting("NumPy's arrays are not recorded"):
                _native.record_hook_numpy(_allocators.numpy_module("_multiarray_umath")._ARRAY_API)

    def add_torch(self, card_limit: int | None = None) -> None:
        """Raises if a limit cannot be kept."""
        if "torch" in self.watched:
            return
        self.watched.add("torch")
        torch, self._card_limit = sys.modules["torch"], card_limit
        limits_cpu = self._cpu_limit is not None and "cpu" not in _allocators.installed
        heard = _native.record_hook_torch(limits_cpu)
        if limits_cpu and not (heard["cpu"] and heard["cpu_limit"]):
            raise Error("this build of PyTorch does not take its CPU tensors from the C library")
        if self._wants_cpu and not heard["cpu"]:
            _native.record_note("This build of PyTorch does not show its CPU tensors, so they are not recorded.")
        with _noting("Modules and steps are not recorded"):
            _native.record_module_calls(torch.nn.Module._wrapped_call_impl.__code__)
            import_module("torch.optim.optimizer").register_optimizer_step_post_hook(_after_step)
        with _noting("The backward pass is not put down to forward lines"):
            if not heard["backward"]:
                raise Error("this build of PyTorch does not show its autograd engine")
            _find_node_number(torch)
        if self._wants_cards:
            with _noting("Cards are not described"):
                torch.cuda._lazy_call(lambda: self._add_cards(torch, heard["cards"]))

    def _add_cards(self, torch: Any, is_heard: bool) -> None:  # noqa: ANN401
        """As PyTorch initialises CUDA. It makes no context."""
        backend = None
        with _noting("Cards are not described"):
            backend = torch.cuda.get_allocator_backend()
            for index in range(torch.cuda.device_count()):
                card, is_amd = torch.cuda.get_device_properties(index), torch.version.hip is not None
                _native.record_device(
                    index, name=card.name, total_bytes=card.total_memory, limit_bytes=self._card_limit, is_amd=is_amd
                )
        if "cuda" not in _allocators.installed and (backend not in ("native", None) or not is_heard):
            _native.record_note(
                f"Tensors on the card are not recorded, since the allocator ({backend}) does not report them. "
                "Use PyTorch's native one."
            )
        elif os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0":
            _native.record_note("Tensors on the card are not recorded under PYTORCH_NO_CUDA_MEMORY_CACHING.")
        else:
            with _noting("A failure's cause is not recorded"):
                torch._C._cuda_attach_out_of_memory_observer(_native.Uncompiled(_on_failure))
        if self._card_limit is not None and "cuda" not in _allocators.installed:
            _limit_cards(torch, self._card_limit)


@contextmanager
def _noting(lack: str) -> Iterator[None]:
    """PyTorch's private calls may differ in a release that we have not met."""
    try:
        yield
    except Exception as error:
        _native.record_note(f"{lack}: {error}.")


def _find_node_number(torch: Any) -> None:  # noqa: ANN401
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.empty(0, device="cpu", dtype=torch.float32, requires_grad=True).clone().grad_fn
    node._set_sequence_nr(_NODE_NUMBER)
    _native.record_find_node_number(node, _NODE_NUMBER)


def _after_step(optimizer: object, _arguments: object, _keywords: object) -> None:
    # The compiler follows this function if a job compiles its optimizer's step, and must find nothing to do.
    if not sys.modules["torch"].compiler.is_compiling():
        number = _native.record_step(optimizer)
        for observe in step_observers:
            observe(optimizer, number)


def _limit_cards(torch: Any, limit: int) -> None:  # noqa: ANN401
    """Through PyTorch's memory fraction."""
    indices = range(torch.cuda.device_count())
    rank = os.environ.get("LOCAL_RANK", "")
    # A context takes hundreds of MiB, which the other ranks' cards cannot spare.
    if rank.isdecimal() and indices and tuple(map(int, torch.__version__.split(".")[:2])) < _FRACTION_NEEDS_NO_CONTEXT:
        indices = indices[int(rank) % len(indices) :][:1]
    for index in indices:
        fraction = min(1.0, (limit + 0.5) / torch.cuda.get_device_properties(index).total_memory)
        current = torch.cuda.current_device()
        torch.cuda.set_per_process_memory_fraction(fraction, index)
        if torch.cuda.current_device() != current:
            torch.cuda._maybe_exchange_device(current)

    def within_limit(index: int, free_bytes: int, total_bytes: int) -> tuple[int, int]:
        return min(free_bytes, max(0, limit - torch.cuda.memory_reserved(index))), min(total_bytes, limit)

    _allocators.show_limit(within_limit)


def _on_failure(index: int, _asked_bytes: int, allowed_bytes: int, free_bytes: int) -> None:
    """PyTorch calls it with no lock held, just before it raises its error."""
    torch, idle, is_expandable, limit = sys.modules["torch"], None, None, None
    # Any other error is from one of the job's own handlers of signals.
    with suppress(RuntimeError, LookupError, TypeError, AttributeError):
        # It gives the card's total unless a fraction or a limit is less.
        if allowed_bytes < torch.cuda.get_device_properties(index).total_memory * 0.99:
            limit = allowed_bytes
        if "cuda" not in _allocators.installed:
            segments = [segment for segment in torch.cuda.memory_snapshot() if segment["device"] == index]
            is_expandable = any(segment.get("is_expandable") for segment in segments)
            idle = _idle(segments, torch.cuda.current_stream(index).cuda_stream)
    _native.record_failure(index, free_bytes, limit, idle, is_expandable)


def _idle(segments: list[dict[str, Any]], stream: int) -> tuple[int, int, int]:
    """The largest piece that a request on `stream` could use, and what other streams and private pools keep."""
    largest = other_streams = private_pools = 0
    for segment in segments:
        pieces = [block["size"] for block in segment["blocks"] if block["state"] == "inactive"]
        if any(segment.get("segment_pool_id", ())):
            private_pools += sum(pieces)
        elif segment["stream"] != stream:
            other_streams += sum(pieces)
        else:
            largest = max([largest, *pieces])
    return largest, other_streams, private_pools
