"""`highwater fit`, in every Python of its job: noting the workers that fail, though the job may go on and end well.

The virtual card sees how each process that has used it ends. It does not see threads, a failure before that use, or
who sent a signal.
"""

import ctypes
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from traceback import walk_tb
from types import TracebackType

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGHUP)


def watch(note: Callable[..., None]) -> None:
    kill, kill_group, report_thread, report = os.kill, os.killpg, threading.excepthook, sys.excepthook
    run_worker = BaseProcess._bootstrap  # type: ignore[attr-defined]

    def dismiss(pids: list[int], number: int) -> None:
        """A process that the job ends on purpose has not failed, unless it had died already."""
        for pid in pids:
            if number in _ENDING_SIGNALS and pid != os.getpid() and os.path.exists(f"/proc/{pid}/exe"):
                note(dismissed=pid)

    def note_and_kill(pid: int, number: int, /) -> None:
        dismiss([pid], number)
        kill(pid, number)

    def note_and_kill_group(group: int, number: int, /) -> None:
        dismiss(_members(group), number)
        kill_group(group, number)

    def note_thread(failure: threading.ExceptHookArgs) -> None:
        # A helper may fail for want of a network, as the one does with which Transformers asks for a conversion.
        is_helper = (failure.thread is not None and failure.thread.daemon) or _is_a_librarys(failure.exc_traceback)
        if not (is_helper and _is_of_a_link(failure.exc_value)) and failure.exc_type is not SystemExit:
            note(has_lost_thread=True)
        report_thread(failure)

    def note_script(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        # A command may only have asked whether a package is there.
        if "torch" in sys.modules and sys.argv[:1] != ["-c"]:
            note(has_failed=True)
        report(kind, error, traceback)

    def note_worker(*arguments: object, **keywords: object) -> object:
        if status := run_worker(*arguments, **keywords):
            note(has_failed=True)
        return status

    os.kill, os.killpg, threading.excepthook, sys.excepthook = (
        note_and_kill,
        note_and_kill_group,
        note_thread,
        note_script,
    )
    BaseProcess._bootstrap = note_worker  # type: ignore[attr-defined]
    # `fit/ending.rs` ends a shell's command this way, so that the shell goes on.
    signal.signal(signal.SIGPWR, lambda *_: os._exit(0))
    if sys.argv[:1] != ["-c"] and _is_a_shells():
        ctypes.CDLL("libcuda.so.1").highwater_card_follow()


def _is_a_shells() -> bool:
    try:
        return os.readlink(f"/proc/{os.getppid()}/exe").endswith("sh")
    except OSError:
        return False


def _members(group: int) -> list[int]:
    members = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with suppress(OSError):
            if os.getpgid(pid) == group:
                members.append(pid)
    return members


def _is_a_librarys(traceback: TracebackType | None) -> bool:
    files = (frame.f_code.co_filename for frame, _ in walk_tb(traceback))
    return all("-packages/" in file or file.startswith(os.path.dirname(os.__file__)) for file in files)


def _is_of_a_link(error: BaseException | None) -> bool:
    return error is not None and (isinstance(error, OSError | EOFError) or _is_of_a_link(error.__context__))
