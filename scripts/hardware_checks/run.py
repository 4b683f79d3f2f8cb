"""`hardware run`: every check in turn, within the time that the whole may take."""

import resource
import signal
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import devices, report
from .bundle import Refusal
from .checks import BACKENDS, CHECKS, Check
from .machine import Machine
from .report import Result, Status
from .trial import DYING_SECONDS, Failed, Skipped, Trial

#: Nine minutes, less the time to unpack, to start and to report.
BUDGET_SECONDS = 520
#: A check may take this many times its own time, while the later ones still have theirs.
STRETCH = 3


@dataclass(frozen=True)
class Search:
    """The step that finds a backend's device."""

    backend: str
    seconds: int = 15

    @property
    def name(self) -> str:
        return f"{self.backend}/find"


def run(path: Path, only: list[str], *, may_exhaust: bool) -> int:
    """Gives the exit status."""
    start, machine = time.monotonic(), Machine(may_exhaust=may_exhaust)
    for text in only:
        if not any(text in check.name for check in CHECKS):
            raise Refusal(f"no check has {text!r} in its name: they are {', '.join(check.name for check in CHECKS)}")
    checks = [check for check in CHECKS if any(text in check.name for text in only)]
    steps: list[Search | Check] = [*map(Search, BACKENDS), *checks]
    if kept_seconds(steps) > BUDGET_SECONDS:
        raise Refusal(f"the checks need {kept_seconds(steps)} s, and have {BUDGET_SECONDS}: shorten some")
    results: list[Result] = []

    def save() -> str:
        unfinished = [step.name for step in steps[len(results) :]]
        summary = report.summary(machine, results, time.monotonic() - start, unfinished)
        path.write_text(f"{summary}\n\n{report.logs(results)}\n", "utf-8")
        return summary

    # A crashed process that has a card mapped would take long to dump.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        for index, step in enumerate(steps):
            # So that a machine which is lost under this check leaves the report of those before it.
            save()
            left = BUDGET_SECONDS - (time.monotonic() - start) - kept_seconds(steps[index + 1 :])
            results.append(attempt(step, Trial(machine, min(left, STRETCH * step.seconds))))
            print(results[-1].headline, file=sys.stderr, flush=True)
    print(f"\n{save()}")
    print(f"The report, with each check's log, is in {path}", file=sys.stderr)

    if len(results) < len(steps) or any(result.status is Status.FAILED for result in results):
        return 1
    return 3 if all(result.status is Status.SKIPPED for result in results[len(BACKENDS) :]) else 0


def kept_seconds(steps: list[Search | Check]) -> int:
    return sum(step.seconds + DYING_SECONDS for step in steps)


def attempt(step: Search | Check, trial: Trial) -> Result:
    start, found = time.monotonic(), trial.machine.devices
    try:
        if isinstance(step, Search):
            devices.find(trial, step.backend)
        elif step.backend in found:
            step.body(trial, found[step.backend])
        else:
            raise Skipped(f"no {step.backend} device was found")
        status, reasons = Status.PARTIAL if trial.gaps else Status.PASSED, trial.gaps
    except Skipped as reason:
        status, reasons = Status.SKIPPED, [str(reason)]
    except Failed as reason:
        status, reasons = Status.FAILED, [str(reason)]
    except Exception as error:
        # Output that nobody foresaw must not cost the other checks.
        status, reasons = Status.FAILED, [f"the check itself broke: {error!r}"]
        trial.log.append(traceback.format_exc())
    seconds = time.monotonic() - start
    return Result(step.name, status, found.get(step.backend), seconds, reasons, trial.figures, trial.log)
