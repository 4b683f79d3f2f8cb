"""The `highwater` program that the package brings. The tests in `cli/` cover each command in depth."""

import json
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import highwater

SCRIPT = [Path(sysconfig.get_path("scripts"), "highwater")]


@pytest.fixture(params=[SCRIPT, [sys.executable, "-m", "highwater"]], ids=["script", "module"])
def program(request):
    return request.param


def finish(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def test_output_and_exit_status_are_the_programs(program):
    assert finish(*program, "--version").stdout == f"highwater {highwater.__version__}\n"
    assert json.loads(finish(*program, "info", "cpu", "--json").stdout)["devices"][0]["id"] == "cpu"
    assert finish(*program, "info", "abacus").returncode == 1
    misused = finish(*program, "--abacus")
    assert misused.returncode == 2
    assert "Usage: highwater" in misused.stderr


def test_check_starts_its_worker_whatever_the_directory_holds(tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit(9)")
    checked = finish(*SCRIPT, "check", "cpu", "--only", "copy_rates", "--json", cwd=tmp_path)
    assert checked.returncode == 0, checked.stdout + checked.stderr


@pytest.fixture
def watch():
    command = [*SCRIPT, "watch", "cpu", "-n", "0.05"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, preexec_fn=heed_ctrl_c) as child:
        child.stdout.readline()
        yield child
        child.kill()


def heed_ctrl_c():
    """A shell starts a background job with it ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_ctrl_c_ends_it_with_no_traceback(watch):
    watch.send_signal(signal.SIGINT)
    assert (watch.wait(10), watch.stderr.read()) == (-signal.SIGINT, b"")


def test_a_closed_pipe_is_no_failure(watch):
    watch.stdout.close()
    assert (watch.wait(10), watch.stderr.read()) == (0, b"")
