"""`hardware pack`: builds the programs, and archives them with all that they need."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from . import bundle
from .bundle import Manifest, Refusal
from .checks import CHECKS

REPOSITORY = bundle.ROOT.parent
MAX_BYTES = 45 << 20


def pack(output: Path | None, *, is_optimised: bool, with_pytorch: bool) -> None:
    if (bundle.ROOT / bundle.MANIFEST).exists():
        raise Refusal("this is a bundle already: `pack` works in the repository")
    pytorch = bundle.installed_pytorch() if with_pytorch else None
    if with_pytorch and not pytorch:
        raise Refusal("this Python has no PyTorch: install the other machine's release, or add --without-pytorch")
    output = output or REPOSITORY / "target" / f"{bundle.NAME}.tar.gz"
    output.parent.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, bundle.NAME)
        shutil.copytree(Path(__file__).parent, folder / __package__, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(bundle.ROOT / "hardware", folder)
        shutil.copytree(REPOSITORY / "benchmarks/traces", folder / bundle.TRACES)
        add_loaders(folder / bundle.LOADERS)
        programs = folder / bundle.PROGRAMS
        programs.mkdir()
        if pytorch:
            call("benchmarks/peers/build", "replay", programs / "replay_peers", PYTHON=sys.executable)
            add_package(folder, is_optimised)
        for name, path in build(is_optimised).items():
            call("strip", "--strip-all", "-o", programs / name, path)
        commit = call("git", "describe", "--always", "--dirty").strip()
        Manifest(commit, is_optimised, pytorch).write(folder)

        packed = Path(scratch, "bundle.tar.gz")
        with tarfile.open(packed, "w:gz", compresslevel=6) as archive:
            archive.add(folder, bundle.NAME)
        size = packed.stat().st_size
        if size >= MAX_BYTES:
            raise Refusal(f"the bundle has {size / 2**20:.1f} MiB, and must be under {MAX_BYTES >> 20}: carry less")
        shutil.move(packed, output)
    print(f"{output}: {size / 2**20:.1f} MiB")


def build(is_optimised: bool) -> dict[str, str]:
    """The path of each Rust program, by name."""
    names = {"highwater", *(check.example for check in CHECKS if check.example)}
    # With the whole workspace's features, so that what `cargo test --workspace` has built serves again.
    command = ["cargo", "build", "--locked", "--workspace", "--message-format=json-render-diagnostics"]
    command += ["--test=conformance", *(f"--bin={name}" for name in sorted(names))]
    # cudarc takes its libraries' names and calls from the `nvcc` at hand, and the other machine has CUDA 13.0.
    messages = call(*command, "--release", CUDARC_CUDA_VERSION="13000") if is_optimised else call(*command)
    built = [message for message in map(json.loads, messages.splitlines()) if message.get("executable")]
    return {message["target"]["name"]: message["executable"] for message in built}


def add_package(folder: Path, is_optimised: bool) -> None:
    package = folder / bundle.PACKAGE / "highwater"
    ignored = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(REPOSITORY / "bindings/python/python/highwater", package, ignore=ignored)
    command = ["cargo", "build", "--locked", "--manifest-path=bindings/python/Cargo.toml"]
    command += ["--message-format=json-render-diagnostics", *(["--release"] if is_optimised else [])]
    messages = map(json.loads, call(*command, PYO3_BUILD_EXTENSION_MODULE="1").splitlines())
    library = next(
        it["filenames"][0] for it in messages if it.get("target", {}).get("name") == "_native" and "filenames" in it
    )
    call("strip", "--strip-all", "-o", package / "_native.abi3.so", library)
    places = {"PYTHONPATH": str(package.parent), "XDG_CACHE_HOME": str(folder / bundle.CACHE)}
    call(sys.executable, "-B", "-c", "from highwater import _subclass; _subclass.build('cuda')", **places)


def add_loaders(folder: Path) -> None:
    """Each has a folder of its own, so that a machine takes only those that it lacks."""
    for name, package in bundle.LOADER_PACKAGES.items():
        try:
            ctypes.CDLL(name)
        except OSError as error:
            raise Refusal(f"the bundle carries {name}: install {package}, as Debian calls it ({error})") from error
        mapped = (Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines())
        (folder / name).mkdir(parents=True)
        shutil.copy(next(path for path in mapped if path.name.startswith(name)), folder / name / name)


def call(*command: str | Path, **variables: str) -> str:
    done = subprocess.run(command, cwd=REPOSITORY, env=os.environ | variables, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        raise Refusal(f"{command[0]} failed, for the reason above")
    return done.stdout
