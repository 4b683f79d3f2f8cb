"""Finding the device of a backend that the checks use."""

import json
from pathlib import Path

from .machine import Device
from .trial import Failed, Skipped, Trial

#: `highwater check` says which devices are hardware, but only along with a case. This one is quick.
QUICK_CASE = "attributes_have_their_types"
COULD_NOT_START = 2

#: A container often has NVIDIA's libraries without the files that name them to the loaders. These stand in.
REGISTRATIONS = Path(__file__).with_name("registrations")
EGL = {"__EGL_VENDOR_LIBRARY_FILENAMES": str(REGISTRATIONS / "egl.json")}
SECOND_TRIES = {
    # The second library needs no X11.
    "vulkan": [
        EGL | dict.fromkeys(["VK_DRIVER_FILES", "VK_ICD_FILENAMES"], str(REGISTRATIONS / name))
        for name in ("vulkan-glx.json", "vulkan-egl.json")
    ],
    "opencl": [{"OCL_ICD_VENDORS": f"{REGISTRATIONS}/"}],
}


def find(trial: Trial, backend: str) -> Device:
    """Prefers hardware, and then CUDA's card. Later checks get the variables with which it was found."""
    machine, cuda = trial.machine, trial.machine.devices.get("cuda")

    def merit(device: Device) -> tuple[bool, bool]:
        return device.is_hardware, cuda is not None and device.uuid == cuda.uuid

    best: Device | None = None
    complaints: list[Exception] = []
    for variables in [{}, *SECOND_TRIES.get(backend, [])]:
        try:
            found = max(look(trial, backend, variables), key=merit)
        except (Failed, Skipped) as complaint:
            complaints.append(complaint)
            continue
        if best is None or merit(found) > merit(best):
            best, machine.devices[backend] = found, found
            machine.environment |= variables
        if best.is_hardware:
            break
    # A driver that crashed is a fault, even if another one serves the later checks.
    if failures := [one for one in complaints if isinstance(one, Failed)]:
        raise failures[0]
    if best is None:
        raise complaints[0]
    if cuda and cuda.is_hardware and not best.is_hardware:
        trial.gaps.append(f"the card of {cuda.id} was not found through {backend}")
    return best


def look(trial: Trial, backend: str, variables: dict[str, str]) -> list[Device]:
    # The Vulkan loader then logs why it passed a driver over.
    variables = {"VK_LOADER_DEBUG": "error,warn"} | variables if backend == "vulkan" else variables
    listed = trial.run("highwater", "info", backend, "--json", accept=(0, 1), **variables)
    uuids = {one["id"]: one["attributes"]["uuid"] for one in json.loads(listed.out or "{}").get("devices", [])}
    checked = trial.run("highwater", "check", backend, "--only", QUICK_CASE, "--json", accept=range(4), **variables)
    if checked.status == COULD_NOT_START:
        message = checked.err.strip().removeprefix("highwater: ")
        raise (Skipped if " is unavailable: " in message else Failed)(message)
    devices = [
        Device(one["id"], facts["name"], facts["kind"], uuids.get(one["id"]), facts["available_bytes"])
        for one in json.loads(checked.out)["devices"]
        if (facts := one["device"])
    ]
    if not devices:
        raise Failed(f"no device of {backend} could be described")
    return devices
