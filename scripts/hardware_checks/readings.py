"""Checks of the available figure and of the list of processes, beside `nvidia-smi`."""

import csv
import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .machine import Device
from .trial import Failed, Skipped, Trial

MIB = 1 << 20
#: `nvidia-smi` rounds to MiB, and a process that only starts the driver takes about 3 MB.
TOLERANCE_BYTES = 16 * MIB
ATTEMPTS = 3


@dataclass(frozen=True)
class Held:
    bytes: int
    available_before_bytes: int
    available_bytes: int


def without_context(trial: Trial, device: Device) -> None:
    """What `highwater info` reads, which is NVML's figure."""
    smi = NvidiaSmi(trial, device)

    def attempt() -> bool:
        before, entry = smi.free_bytes(), info(trial, device)
        if not agree(before, smi.free_bytes()):
            return False
        if not entry["memory"] or entry["memory"]["available_bytes"] is None:
            raise Failed(f"highwater has no available figure: {entry['error'] or 'no route knows it'}")
        compare(trial, f"available, by {entry['memory']['source']}", entry["memory"]["available_bytes"], before)
        return True

    when_still(attempt)


def while_holding(trial: Trial, device: Device) -> None:
    """What a process that uses the card reads, before and after it takes some memory."""
    smi = NvidiaSmi(trial, device)
    is_estimate = (info(trial, device)["memory"] or {}).get("is_estimate")
    falls: list[int] = []

    def attempt() -> bool:
        with holding(trial, device) as held:
            theirs = smi.free_bytes()
            if not agree(theirs, smi.free_bytes()):
                return False
        falls.append(held.available_before_bytes - held.available_bytes)
        is_right = agree(falls[-1], held.bytes) and (is_estimate or agree(held.available_bytes, theirs))
        # Another process may have moved the figure between the holder's readings and ours.
        if not is_right and len(falls) < 2:
            return False
        trial.show(f"holding {mib(held.bytes)} lowered the available figure by {mib(falls[-1])}")
        if is_estimate:
            trial.show(f"available, as an estimate: {mib(held.available_bytes)}; nvidia-smi: {mib(theirs)}")
        else:
            compare(trial, "available", held.available_bytes, theirs)
        if not agree(falls[-1], held.bytes):
            raise Failed("the available figure does not follow an allocation")
        return True

    when_still(attempt)


def processes(trial: Trial, device: Device) -> None:
    """`nvidia-smi` lists only the compute processes, so highwater may list more."""
    smi = NvidiaSmi(trial, device)

    def attempt() -> bool:
        theirs, seen = smi.processes(), info(trial, device)["processes"]
        if theirs != smi.processes():
            return False
        ours = {process["pid"]: process["bytes"] for process in seen["listed"] or []}
        if seen["why_incomplete"]:
            trial.show(f"highwater says of its list: {seen['why_incomplete']}")
        for pid, size in theirs.items():
            if pid not in ours:
                raise Failed(f"nvidia-smi lists process {pid}, and highwater does not")
            compare(trial, f"process {pid}", ours[pid], size)
        if not ours and not seen["why_incomplete"]:
            raise Failed(f"highwater says that nobody uses the card, while a process holds {mib(held.bytes)}")
        if not any(size is not None and size >= held.bytes for size in theirs.values()):
            raise Skipped(f"nvidia-smi does not show the process that holds {mib(held.bytes)} for this check")
        return True

    # A Vulkan program may count as a graphics process.
    cuda = trial.machine.devices.get("cuda")
    with holding(trial, cuda if cuda and cuda.uuid == device.uuid else device) as held:
        when_still(attempt)


class NvidiaSmi:
    """Its figures for one device's card."""

    def __init__(self, trial: Trial, device: Device) -> None:
        if device.kind == "software_driver":
            raise Skipped("a software driver has no card for nvidia-smi to read")
        if not shutil.which("nvidia-smi"):
            raise Skipped("nvidia-smi is not on the PATH")
        if not device.uuid:
            raise Skipped("the device has no UUID by which to find it in nvidia-smi")
        self._trial, self._uuid = trial, f"GPU-{device.uuid}"

    def free_bytes(self) -> int:
        rows = self._query("--query-gpu=uuid,memory.free")
        if not rows or (free := to_bytes(rows[0][0])) is None:
            raise Skipped(f"nvidia-smi gives no free figure for {self._uuid}")
        return free

    def processes(self) -> dict[int, int | None]:
        """Where a container hides pids, several rows share one, and highwater gives the largest."""
        rows = self._query("--query-compute-apps=gpu_uuid,pid,used_memory")
        sizes = [(int(pid), to_bytes(size)) for pid, size in rows if pid.isdigit()]
        return dict(sorted(sizes, key=lambda row: row[1] or 0))

    def _query(self, query: str) -> list[list[str]]:
        lines = self._trial.run("nvidia-smi", query, "--format=csv,noheader,nounits").out.splitlines()
        return [row[1:] for row in csv.reader(lines, skipinitialspace=True) if row and row[0] == self._uuid]


@contextmanager
def holding(trial: Trial, device: Device) -> Iterator[Held]:
    with trial.beside("hold_memory", device.id) as line:
        figures = re.search(r"holding (\d+) bytes, and available went from (\d+) to (\d+)", line)
        if not figures:
            raise Failed(f"hold_memory printed no figures: {line}")
        yield Held(*map(int, figures.groups()))


def info(trial: Trial, device: Device) -> Any:  # noqa: ANN401
    return json.loads(trial.run("highwater", "info", device.id, "--json").out)["devices"][0]


def when_still(attempt: Callable[[], bool]) -> None:
    """An attempt gives false if the figures moved under it."""
    if not any(attempt() for _ in range(ATTEMPTS)):
        raise Skipped("other processes keep moving the card's figures")


def compare(trial: Trial, what: str, ours: int | None, theirs: int | None) -> None:
    trial.show(f"{what}: {mib(ours)}; nvidia-smi: {mib(theirs)}")
    if not agree(ours, theirs):
        raise Failed(f"highwater and nvidia-smi disagree by more than {mib(TOLERANCE_BYTES)}")


def agree(one: int | None, other: int | None) -> bool:
    return one == other if one is None or other is None else abs(one - other) <= TOLERANCE_BYTES


def to_bytes(cell: str) -> int | None:
    """A cell holds MiB, or words such as `[N/A]`."""
    return int(cell) * MIB if cell.isdigit() else None


def mib(size: int | None) -> str:
    return "unknown" if size is None else f"{size / MIB:.0f} MiB"
