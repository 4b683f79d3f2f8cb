"""What a bundle holds, and where."""

import json
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

NAME = "highwater-hardware"
#: The unpacked bundle. In the repository, this is `scripts/`.
ROOT = Path(__file__).resolve().parent.parent
PROGRAMS, LOADERS, TRACES, MANIFEST = "bin", "loaders", "traces", "manifest.json"
#: The Python package, and its subclass of PyTorch's allocator.
PACKAGE, CACHE = "python", "cache"

#: What containers often lack, and Debian's package of each. NVIDIA's Vulkan driver does not start without EGL.
LOADER_PACKAGES = {
    "libvulkan.so.1": "libvulkan1",
    "libOpenCL.so.1": "ocl-icd-libopencl1",
    "libGLdispatch.so.0": "libglvnd0",
    "libEGL.so.1": "libegl1",
}


class Refusal(Exception):
    """The command cannot do what was asked. The message names the cure."""


@dataclass(frozen=True)
class Manifest:
    commit: str
    is_optimised: bool
    #: The release that `replay_peers` and the subclass were compiled against, if the bundle has those.
    pytorch: str | None

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls) -> "Manifest":
        if not (ROOT / MANIFEST).exists():
            raise Refusal("this is no bundle: make one with `pack`, unpack it, and run the `hardware` in it")
        return cls(**json.loads((ROOT / MANIFEST).read_text()))


def installed_pytorch() -> str | None:
    """The release in this Python, without a suffix such as `+cu130`. Importing it would take many seconds."""
    try:
        return metadata.version("torch").partition("+")[0]
    except metadata.PackageNotFoundError:
        return None
