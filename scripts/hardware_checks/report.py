"""The report: each check's result and figures, the verdict, and the logs."""

import platform
from collections import Counter
from dataclasses import dataclass
from enum import Enum
from textwrap import indent

from .machine import Device, Machine


class Status(Enum):
    PASSED = "passed"
    PARTIAL = "partial"
    SKIPPED = "skipped"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    device: Device | None
    seconds: float
    #: Why it did not simply pass.
    reasons: list[str]
    figures: list[str]
    log: list[str]

    @property
    def headline(self) -> str:
        place = ""
        if self.device:
            place = f"  on {self.device.id}" + ("" if self.device.is_hardware else ", not hardware")
        return f"{self.status.value:8} {self.name:28} {self.seconds:5.1f} s{place}"


def summary(machine: Machine, results: list[Result], seconds: float, unfinished: list[str]) -> str:
    """The verdict comes last, where a terminal leaves it in sight."""
    manifest = machine.manifest
    build = "" if manifest.is_optimised else " (not optimised, so its times mean nothing)"
    lines = [
        f"highwater {manifest.commit}{build} on {platform.platform()}",
        f"Python {platform.python_version()}, PyTorch {machine.pytorch or 'absent'}",
        *(f"{name} is the bundle's, since the machine has none" for name in machine.carried_loaders),
        "",
    ]
    for result in results:
        lines.append(result.headline)
        lines += [indent(text.rstrip(), "    ") for text in [*result.reasons, *result.figures]]
    lines.append("")
    for device in machine.devices.values():
        kind = device.described + ("" if device.is_hardware else ", not hardware")
        lines.append(f"{device.id} is {kind}: {device.name or 'unnamed'}")
    if not any(device.is_hardware for device in machine.devices.values()):
        lines.append("No hardware was checked.")
    counts = Counter(result.status for result in results)
    tally = ", ".join(f"{counts[status]} {status.value.lower()}" for status in Status)
    lines.append(f"{tally}, in {seconds:.0f} s.")
    if failed := [result.name for result in results if result.status is Status.FAILED]:
        lines.append(f"FAILED: {', '.join(failed)}")
    if unfinished:
        lines.append(f"UNFINISHED: {', '.join(unfinished)}")
    return "\n".join(lines)


def logs(results: list[Result]) -> str:
    return "\n\n".join("\n".join([f"=== {result.name}", *result.log]) for result in results if result.log)
