"""What the extension module takes and returns, and its exceptions."""

from typing import NamedTuple, Protocol, SupportsFloat, SupportsIndex, TypeAlias, TypedDict

# Bytes, as in 1 << 30, 24e9 or "20GiB".
Size: TypeAlias = SupportsIndex | SupportsFloat | str


class TorchDevice(Protocol):
    """A `torch.device`, for annotations that need no PyTorch."""

    @property
    def type(self) -> str: ...
    @property
    def index(self) -> int | None: ...


class TorchDType(Protocol):
    """A `torch.dtype`, for annotations that need no PyTorch."""

    @property
    def is_floating_point(self) -> bool: ...
    @property
    def is_signed(self) -> bool: ...


class Reading(NamedTuple):
    """How much memory a device has and can still give, and where those figures came from."""

    total_bytes: int
    available_bytes: int | None
    source: str
    borrowed_from: str | None
    is_estimate: bool
    is_host_memory: bool


class Process(NamedTuple):
    """A process that holds some of a device's memory. What cannot be seen is `None`."""

    pid: int
    name: str | None
    bytes: int | None


class Processes(NamedTuple):
    """Who holds a device's memory. An empty list means nobody only if `why_incomplete` is `None`."""

    listed: list[Process]
    source: str
    why_incomplete: str | None


class Fit(NamedTuple):
    """Whether buffers would fit, or `None` if nothing says. It is true only if they do."""

    fits: bool | None
    shortfall_bytes: int | None
    cause: str | None

    def __bool__(self) -> bool:
        return self.fits is True


class ByKind(NamedTuple):
    """Bytes for each kind of memory."""

    device: int
    host: int
    pinned_host: int
    unified: int


class TagStats(NamedTuple):
    """The bytes of one tag."""

    allocated_bytes: int
    peak_allocated_bytes: int


class SiteStats(NamedTuple):
    """The live buffers that one line asked for."""

    allocated_bytes: int
    buffers: int


class Stats(TypedDict):
    """A device's totals at one instant, over direct and pooled memory alike."""

    requested_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    idle_bytes: int
    awaiting_bytes: int
    peak_requested_bytes: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    allocated_by_kind: ByKind
    reserved_by_kind: ByKind
    external_by_kind: ByKind
    allocations: int
    frees: int
    driver_calls: int
    retries: int
    failures: int
    pages_moved: int
    move_ns: int
    forced_move_ns: int
    eagerly_freed_bytes: int
    leaked_bytes: int


class BlockStats(TypedDict):
    """A driver allocation of a pool, or a run of adjacent pages."""

    size_bytes: int
    allocated_bytes: int
    stream: int | None


class PartStats(TypedDict):
    """The common or the persistent part of a pool."""

    block_unit_bytes: int
    allocated_bytes: int
    reserved_bytes: int
    blocks: list[BlockStats]


class PoolStats(TypedDict):
    """One pool at one instant."""

    backing: str
    limit_bytes: int | None
    allocated_bytes: int
    reserved_bytes: int
    idle_bytes: int
    awaiting_bytes: int
    stranded_bytes: int
    largest_free_bytes: int
    pages_moved: int
    eagerly_freed_bytes: int
    growable_bytes: int
    paused_bytes: int
    common: PartStats
    persistent: PartStats


class Error(RuntimeError):
    """A backend is missing, lacks what the call needs, or its driver failed, or a pool cannot get under a new limit."""

    __module__ = "highwater"


class DeviceLostError(Error):
    """A kernel crashed or timed out, or the card failed. Its memory is gone, and the process must restart."""

    __module__ = "highwater"


class PausedError(Error):
    """The tag of an array, a buffer or a pool's handle is paused."""

    __module__ = "highwater"


class OutOfMemoryError(MemoryError):
    """The memory is not there now. The message is a report of what holds it."""

    __module__ = "highwater"

    device: str
    requested_bytes: int
    cause: str
    shortfall_bytes: int | None
    stats: Stats
    largest_tags: dict[str, TagStats]
    largest_sites: dict[str, SiteStats]
    reading: Reading | None
