"""`highwater run`, as a process exits: its pages, and the line with its peaks."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from . import _native


class Farewell(NamedTuple):
    page: str | None
    title: str
    # When the run began, as `time.time()`.
    started: float
    rank: str | None
    # False in a process that the script, or its rank, started.
    is_owner: bool
    pid: int

    def bid(self) -> None:
        if os.getpid() != self.pid or _is_data_loader_worker():
            return
        histories = {device.id: history for device, history in _native.client_histories()}
        parts: list[str] = []
        for pool in sorted(_native.client_pools(), key=lambda pool: (pool.device.backend == "cpu", pool.device.id)):
            device, stats = pool.device.id, pool.device.memory_stats()
            if stats["peak_reserved_bytes"] == 0:
                continue
            part = f"{device} peaked at {_size(stats['peak_requested_bytes'])} in use"
            part += f" and {_size(stats['peak_reserved_bytes'])} reserved"
            if (limit := pool.memory_stats()["limit_bytes"]) is not None:
                part += f", under a limit of {_size(limit)}"
            part += _moves(stats["move_ns"], stats["forced_move_ns"])
            if self.page is not None and device in histories:
                part += self._write(Path(self.page), histories[device], device, is_first=not parts)
            parts.append(part)
        if parts:
            who = [] if self.rank is None else [f"rank {self.rank}"]
            who += [] if self.is_owner else [f"process {self.pid}"]
            say(": ".join([*who, "; ".join(parts)]))

    def _write(self, page: Path, history: _native.History, device: str, is_first: bool) -> str:
        """Returns the words that tell of it."""
        rank = "" if self.rank is None else f".rank{self.rank}"
        further = "" if is_first else "." + device.replace(":", "")
        path = page.with_name(f"{page.stem}{rank}{further}{page.suffix}")
        try:
            # A shell script may start several Pythons, and each is the first of its line.
            if not self.is_owner or (path.exists() and path.stat().st_mtime > self.started):
                path = page.with_name(f"{page.stem}{rank}.pid{self.pid}{further}{page.suffix}")
            history._write_page(str(path), self.title.encode(errors="replace").decode())
        except (OSError, ValueError) as error:
            return f", but its page was not written: {error}"
        return f", see {path}"


def say(message: str) -> None:
    """Writes a line to standard error in one piece, since ranks share that."""
    with suppress(Exception):
        sys.stderr.flush()
    with suppress(OSError):
        os.write(2, f"highwater: {message}\n".encode(errors="surrogateescape"))


def _is_data_loader_worker() -> bool:
    """By what the process was started to run, since `get_worker_info` has forgotten by now."""
    processes = sys.modules.get("multiprocessing")
    target = getattr(processes.current_process(), "_target", None) if processes else None
    return str(getattr(target, "__module__", "")).startswith("torch.utils.data.")


def _moves(move_ns: int, forced_move_ns: int) -> str:
    """The words for the time that went into moves, unless it rounds to nothing."""
    total, forced = (round(ns / 1e9, 2) for ns in (move_ns, forced_move_ns))
    words = f", and spent {total:.2f} s moving pages" if total else ""
    return words + (f", of which more room would save {forced:.2f} s" if forced else "")


def _size(nbytes: int) -> str:
    power = min(max(nbytes.bit_length() - 1, 0) // 10, 4)
    return f"{nbytes / 1024**power:.1f} {' KMGT'[power]}iB" if power else f"{nbytes} B"
