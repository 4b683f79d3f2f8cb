"""Fixtures. Tests of CUDA and ROCm run on the test doubles, which must be on the library path."""

import ctypes
import os
import subprocess
import sys

import pytest
from support import Driver

import highwater


def open_double(id):
    if "HIGHWATER_TEST_DOUBLES" not in os.environ:
        pytest.skip("needs the test doubles: set HIGHWATER_TEST_DOUBLES, and add it to LD_LIBRARY_PATH")
    device = highwater.device(id)
    assert "test double" in device.device_name
    return device


@pytest.fixture(params=["cpu", "sim", "cuda:0", "rocm:0", "vulkan:0", "opencl:0"])
def device(request):
    backend = request.param.partition(":")[0]
    if backend == "sim":
        return highwater.Sim(1 << 30).device
    if backend in ("cuda", "rocm"):
        return open_double(request.param)
    if backend not in os.environ.get("HIGHWATER_REQUIRE", "") and (reason := highwater.unavailable().get(backend)):
        pytest.skip(reason)
    return highwater.device(request.param)


@pytest.fixture
def sim():
    return highwater.Sim(8 << 30)


@pytest.fixture
def cuda():
    return Driver(open_double("cuda:0"), ctypes.CDLL("libcuda.so.1"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a test marked `alone` in a process of its own, with the mark's keywords as variables."""
    mark = pyfuncitem.get_closest_marker("alone")
    if mark is None or "HIGHWATER_TEST_ALONE" in os.environ:
        return None
    environment = os.environ | mark.kwargs | {"HIGHWATER_TEST_ALONE": "1"}
    if "runtime_double" in pyfuncitem.funcargs:
        environment["LD_PRELOAD"] = str(pyfuncitem.funcargs["runtime_double"])
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{pyfuncitem.path}::{pyfuncitem.name}"]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stdout + child.stderr
    assert "1 passed" in child.stdout
    return True
