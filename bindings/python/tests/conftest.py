"""Fixtures. Tests of CUDA and ROCm run on the test doubles, which must be on the library path."""

import ctypes
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
from support import Driver, on_doubles, run_with_variables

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
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def sim():
    return highwater.Sim(8 << 30)


@pytest.fixture
def cuda():
    return Driver(open_double("cuda:0"), ctypes.CDLL("libcuda.so.1"))


def run_forked(item, variables):
    """Forks from a server that has imported PyTorch on the doubles, which takes seconds, and has done nothing else."""
    server = multiprocessing.get_context("forkserver")
    server.set_forkserver_preload(["torch", "pytest"])
    arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    with mock.patch.dict(os.environ, on_doubles()), ProcessPoolExecutor(1, server) as child:
        child.submit(run_with_variables, item.obj, arguments, variables).result()
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """Runs a test marked `alone` or `forked` in a process of its own, with the mark's keywords as variables."""
    if mark := pyfuncitem.get_closest_marker("forked"):
        return run_forked(pyfuncitem, mark.kwargs)
    mark = pyfuncitem.get_closest_marker("alone")
    if mark is None or "HIGHWATER_TEST_ALONE" in os.environ:
        return None
    environment = os.environ | mark.kwargs | {"HIGHWATER_TEST_ALONE": "1"}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{pyfuncitem.path}::{pyfuncitem.name}"]
    child = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert child.returncode == 0, child.stdout + child.stderr
    assert "1 passed" in child.stdout
    return True
