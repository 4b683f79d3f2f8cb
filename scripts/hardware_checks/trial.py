"""One check at work: its commands, its time limit, its log and what it found."""

import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .machine import Machine

#: Of each output, the log keeps this much of the start and of the end.
KEPT_CHARS = 40_000
#: A process that is stuck in the kernel outlives SIGKILL, and is left behind after this long.
DYING_SECONDS = 1


class Failed(Exception):
    """The check found a fault."""


class Skipped(Exception):
    """The check cannot be judged on this machine."""


class Process:
    """Its output goes to files, since a pipe would block for as long as any of its children lives."""

    def __init__(self, command: list[str], environment: dict[str, str], folder: Path) -> None:
        self.name, self._folder = command[0], folder
        with (folder / "out").open("w") as out, (folder / "err").open("w") as err:
            self.popen = subprocess.Popen(
                command, env=environment, stdin=subprocess.PIPE, stdout=out, stderr=err, start_new_session=True
            )

    def read(self) -> "Output":
        out, err = ((self._folder / name).read_text("utf-8", "replace") for name in ("out", "err"))
        return Output(self.popen.poll(), out, err)

    def end(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(DYING_SECONDS)


@dataclass(frozen=True)
class Output:
    #: None while the process runs.
    status: int | None
    out: str
    err: str

    @property
    def ending(self) -> str:
        if self.status is None:
            return "was stopped"
        return f"crashed ({signal.strsignal(-self.status)})" if self.status < 0 else f"exited with {self.status}"

    @property
    def last_words(self) -> str:
        return "\n".join((self.err.strip() or self.out.strip()).splitlines()[-6:])


class Trial:
    def __init__(self, machine: Machine, limit_seconds: float) -> None:
        self.machine, self._limit_seconds = machine, limit_seconds
        self._deadline = time.monotonic() + limit_seconds
        #: Lines for the report.
        self.figures: list[str] = []
        #: What the check had to leave out. With any, it has passed only in part.
        self.gaps: list[str] = []
        self.log: list[str] = []

    def show(self, text: str) -> None:
        self.figures += text.strip("\n").splitlines()

    def run(self, *command: str | Path, accept: Container[int] = (0,), **variables: str) -> Output:
        """Runs a program of the bundle or of the machine, which must end with an accepted status."""
        with self._start(command, variables) as process:
            self._await(process, lambda: False)
            output = process.read()
        if output.status not in accept:
            raise Failed(f"{process.name} {output.ending}\n{output.last_words}")
        return output

    @contextmanager
    def beside(self, *command: str | Path) -> Iterator[str]:
        """Keeps a program running for the length of the block, which starts with the first line that it prints."""
        with self._start(command, {}) as process:
            self._await(process, lambda: "\n" in process.read().out)
            yield alive(process).out.partition("\n")[0]
            alive(process)

    def _await(self, process: Process, is_ready: Callable[[], bool]) -> None:
        while process.popen.poll() is None and not is_ready():
            if time.monotonic() > self._deadline:
                limit = f"the check's limit of {self._limit_seconds:.0f} s"
                raise Failed(f"{process.name} was still running at {limit}\n{process.read().last_words}")
            time.sleep(0.02)

    @contextmanager
    def _start(self, command: tuple[str | Path, ...], variables: dict[str, str]) -> Iterator[Process]:
        words = list(map(str, command))
        with tempfile.TemporaryDirectory() as folder:
            process, start = Process(words, self.machine.environment | variables, Path(folder)), time.monotonic()
            try:
                yield process
            finally:
                output = process.read()
                process.end()
                line = shlex.join([*(f"{name}={value}" for name, value in variables.items()), *words])
                self.log += [f"$ {line}", *(shortened(text) for text in (output.out, output.err) if text)]
                self.log.append(f"[{output.ending} after {time.monotonic() - start:.1f} s]")


def alive(process: Process) -> Output:
    output = process.read()
    if output.status is not None:
        raise Failed(f"{process.name} {output.ending} too soon\n{output.last_words}")
    return output


def shortened(text: str) -> str:
    left_out = len(text) - 2 * KEPT_CHARS
    if left_out > 0:
        text = f"{text[:KEPT_CHARS]}\n[{left_out} characters are left out]\n{text[-KEPT_CHARS:]}"
    return text.rstrip()
