"""What is known of the machine, and the environment in which programs find its libraries."""

import ctypes
import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from . import bundle

#: The kinds that `highwater check` tells apart.
KINDS = {"hardware": "hardware", "software_driver": "a software driver", "test_double": "a test double"}


@dataclass(frozen=True)
class Device:
    id: str
    name: str | None
    kind: str
    uuid: str | None
    available_bytes: int | None

    @property
    def is_hardware(self) -> bool:
        return self.kind == "hardware"

    @property
    def is_double(self) -> bool:
        return self.kind == "test_double"

    @property
    def described(self) -> str:
        return KINDS.get(self.kind, "of an unknown kind")


class Machine:
    def __init__(self, *, may_exhaust: bool) -> None:
        self.manifest = bundle.Manifest.read()
        self.pytorch = bundle.installed_pytorch()
        self.may_exhaust = may_exhaust
        #: The one device of each backend that the checks use.
        self.devices: dict[str, Device] = {}
        self.carried_loaders = [name for name in bundle.LOADER_PACKAGES if not is_installed(name)]

        carried = [bundle.ROOT / bundle.LOADERS / name for name in self.carried_loaders]
        folders = [*carried, os.environ.get("LD_LIBRARY_PATH"), *wheel_libraries()]
        self.environment = os.environ | {
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, filter(None, folders))),
            "PATH": os.pathsep.join([str(bundle.ROOT / bundle.PROGRAMS), *os.get_exec_path()]),
            "HIGHWATER_EXHAUST": str(int(may_exhaust)),
            # The programs have no symbols, and a backtrace would only push a panic's message out of the report.
            "RUST_BACKTRACE": "0",
        }


def is_installed(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True


def wheel_libraries() -> list[Path]:
    """Where PyTorch's wheels keep its own libraries, the CUDA runtime, cuBLAS and NVRTC."""
    folders: list[Path] = []
    for package, pattern in [("torch", "lib"), ("nvidia", "*/lib")]:
        spec = find_spec(package)
        for root in (spec.submodule_search_locations if spec else None) or []:
            folders += sorted(Path(root).glob(pattern))
    return folders
