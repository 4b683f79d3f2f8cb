"""`highwater run`, on scripts that use NumPy, or a stand-in for PyTorch."""

import os
import re
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from support import finish, write

from highwater import _farewell

HIGHWATER = Path(sysconfig.get_path("scripts"), "highwater")
RUN = [HIGHWATER, "run", "--device", "cpu"]
ALLOCATE = "import numpy; kept = numpy.ones(8 << 20, 'uint8')\n"
EARLIER_PAGE = "<!DOCTYPE html><title>highwater</title>of an earlier run"
needs_doubles = pytest.mark.skipif("HIGHWATER_TEST_DOUBLES" not in os.environ, reason="needs the test doubles")


pytestmark = pytest.mark.usefixtures("in_own_folder")


def pages():
    return sorted(re.sub(r"pid\d+", "pid", path.name) for path in Path().glob("*.html"))


@pytest.mark.parametrize("target", [["job/show.py"], ["-m", "job.show"], ["job/show"]])
def test_a_script_sees_what_plain_python_shows_it(target):
    source = """
        import signal, sys
        print(sorted({"numpy", "highwater", "sitecustomize"} & sys.modules.keys()))
        print(sys.argv, sys.path, __name__, __file__, sorted(globals()), sys.flags, sys.stdin.read())
        print([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGTERM)])
        import numpy
        print(type(numpy.__loader__), type(numpy.__spec__.loader))
        sys.exit(7)
    """
    write("job/show.py", source)
    write("job/show", source)
    words = [*target, "--", "--limit", "-m", "", "two words", "--help", b"\xff"]
    plain, pooled = (finish(*start, *words, status=7, input="typed") for start in ([sys.executable], RUN))
    assert pooled.stdout == plain.stdout


def test_a_signal_reaches_the_script_itself():
    script = write("wait.py", "import os, time; print(os.getpid(), flush=True); time.sleep(60)")
    with subprocess.Popen([*RUN, script], stdout=subprocess.PIPE) as child:
        pid = int(child.stdout.readline())
        child.terminate()
        assert (pid, child.wait(10)) == (child.pid, -signal.SIGTERM)


def test_a_launcher_does_not_inherit_pythons_ignored_signals():
    finish(*RUN, "sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)


def test_pythons_options_reach_the_script():
    script = write("show.py", "import sys; print(sys.flags.optimize)")
    assert finish(sys.executable, "-O", "-m", "highwater", "run", script).stdout == "1\n"
    assert "-E" in finish(sys.executable, "-E", "-m", "highwater", "run", script, status=1).stderr


def test_the_peak_is_told_in_one_line():
    done = finish(*RUN, "--limit", "1GiB", write("job.py", ALLOCATE + "del kept"))
    assert re.fullmatch(r"highwater: cpu peaked at 8\.0 MiB in use .* limit of 1\.0 GiB\n", done.stderr)


def test_the_line_tells_the_time_of_moves_and_what_more_room_would_save():
    job = """
        import numpy, random
        random.seed(1)
        live = []
        for _ in range(2000):
            try:
                live.append(numpy.empty(random.randint(1 << 20, 8 << 20), "uint8"))
            except MemoryError:
                del live[random.randrange(len(live))]
    """
    done = finish(*RUN, "--limit", "64MiB", write("job.py", job))
    assert float(re.search(r"and spent (.*) s moving pages", done.stderr)[1]) > 0
    # The CPU's pool would stay as tight with more room, so only a card's has the second part.
    assert _farewell._moves(2 * 10**9, 10**9) == ", and spent 2.00 s moving pages, of which more room would save 1.00 s"


@pytest.mark.parametrize("first", ["numpy", "highwater", "highwater.numpy", "numpy.linalg"])
def test_the_limit_holds_whatever_is_imported_first(first):
    done = finish(*RUN, "--limit", "4MiB", write("job.py", f"import {first}\n{ALLOCATE}"), status=1)
    assert "MemoryError" in done.stderr


def test_a_script_may_install_the_pool_itself():
    script = write("job.py", "import highwater.numpy; highwater.numpy.install(limit=32 << 20)\n" + ALLOCATE)
    assert "limit of 32.0 MiB" in finish(*RUN, "--limit", "4MiB", script).stderr


def test_running_out_leaves_a_page_where_it_was_asked_for():
    source = """
        import os, numpy
        os.chdir("elsewhere")
        def load_the_weights():
            return numpy.ones(8 << 20, "uint8")
        kept = [load_the_weights() for _ in range(9)]
    """
    Path("elsewhere").mkdir()
    write("page.html", EARLIER_PAGE)
    done = finish(*RUN, "--limit", "32MiB", "--explain", "page.html", write("job.py", source), status=1)
    assert done.stderr.endswith(f"see {Path('page.html').absolute()}\n")
    assert "load_the_weights" in Path("page.html").read_text()


def test_a_process_that_allocated_nothing_leaves_no_trace():
    write("page.html", EARLIER_PAGE)
    assert finish(*RUN, "--explain", "page.html", write("job.py", "import numpy")).stderr == ""
    assert Path("page.html").read_text() == EARLIER_PAGE


def test_helpers_have_the_limit_and_leave_the_page_alone():
    source = """
        import multiprocessing, os, sys, numpy
        def help_out():
            kept = numpy.ones(1 << 20, "uint8")
            try:
                numpy.ones(64 << 20, "uint8")
            except MemoryError:
                print("limited")
        def lead():
            return numpy.ones(8 << 20, "uint8")
        if __name__ == "__main__":
            kept = lead()
            helper = multiprocessing.get_context("spawn").Process(target=help_out)
            helper.start()
            helper.join()
            if os.fork() == 0:
                kept = numpy.ones(1 << 20, "uint8")
                sys.exit()
            os.wait()
    """
    done = finish(*RUN, "--limit", "32MiB", "--explain", "page.html", write("job.py", source))
    assert (done.stdout, done.stderr.count("in use")) == ("limited\n", 2)
    assert pages() == ["page.html", "page.pid.html"]
    assert "help_out" not in Path("page.html").read_text()


def test_each_python_of_a_shell_script_has_its_own_page():
    write("job.py", ALLOCATE)
    finish(*RUN, "--explain", "page.html", "sh", "-c", 'RANK=0 "$0" job.py; RANK=1 "$0" job.py', sys.executable)
    assert pages() == ["page.rank0.html", "page.rank1.html"]
    finish(*RUN, "--explain", "twice.html", "sh", "-c", '"$0" job.py; "$0" job.py', sys.executable)
    assert pages()[2:] == ["twice.html", "twice.pid.html"]


@needs_doubles
def test_the_line_has_each_device_that_was_used():
    source = """
        import highwater
        pools = [highwater._native.client_pool(ordinal) for ordinal in (-1, 0, 1)]
        kept = [highwater.empty(1 << 20, "uint8", pool) for pool in pools[1:]]
    """
    assert re.fullmatch(r"highwater: cuda:0 [^;]*; cuda:1 [^;]*\n", finish(*RUN, write("job.py", source)).stderr)


def test_a_run_inside_a_run_has_its_own_settings():
    inner = [*RUN, "--limit", "1GiB", "--explain", "inner.html", write("job.py", ALLOCATE)]
    outer = write("outer.py", "import subprocess, sys; subprocess.run(sys.argv[1:], check=True)")
    assert finish(*RUN, "--limit", "4MiB", outer, *inner).stderr.count("in use") == 1
    assert pages() == ["inner.html"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["--explain", "missing/page.html", "job.py"], "cannot write"),
        (["--explain", ".", "job.py"], "not a regular file"),
        (["--explain", "./job.py", "job.py"], "would be overwritten"),
        (["--explain", "job.py", sys.executable, "-V"], "would be overwritten"),
        (["no-such-launcher", "job.py"], "no script or program"),
    ],
)
def test_a_mistake_is_refused_before_the_script_starts(words, complaint):
    write("job.py", "print('started')")
    done = finish(*RUN, *words, status=1)
    assert (done.stdout, complaint in done.stderr) == ("", True)


def test_another_sitecustomize_still_runs():
    write("site/sitecustomize.py", "mark = 'theirs'")
    script = write("job.py", "import sys; print(sys.modules['sitecustomize'].mark)\n" + ALLOCATE)
    done = finish(*RUN, script, PYTHONPATH="site")
    assert (done.stdout, "peaked" in done.stderr) == ("theirs\n", True)


def test_a_python_without_the_package_runs_unharmed():
    venv.create("bare", symlinks=True)
    write("job/numpy.py", "")
    write("job/torch.py", "")
    done = finish(*RUN, "--limit", "1MiB", "bare/bin/python", write("job/job.py", "import numpy, torch; print('done')"))
    assert done.stdout == "done\n"
    assert re.fullmatch("highwater: .* runs without highwater: .*\n", done.stderr)


def write_torch(cuda):
    """A PyTorch that no allocator can be installed in."""
    write("site/torch/version.py", f"cuda = {cuda!r}")
    spy = """
        import highwater
        def refuse(device, **_):
            raise highwater.Error(f"no {device} here")
        highwater.torch.install = refuse
    """
    write("site/torch/__init__.py", spy)


@needs_doubles
@pytest.mark.parametrize(
    ("cuda", "has_driver", "first_line", "device"),
    [
        ("13.0", True, "", "cuda"),
        (None, True, "", "cpu"),
        ("13.0", False, "", "cpu"),
        ("13.0", True, "import os; os.environ['CUDA_VISIBLE_DEVICES'] = ''", "cpu"),
    ],
)
def test_the_default_device_is_cuda_if_pytorch_can_use_it(cuda, has_driver, first_line, device):
    write_torch(cuda)
    script = write("job.py", f"{first_line}\nimport torch; print('libcuda' in open('/proc/self/maps').read())")
    drivers = Path(os.environ["HIGHWATER_TEST_DOUBLES"], "" if has_driver else "stub")
    done = finish(HIGHWATER, "run", script, PYTHONPATH="site", LD_LIBRARY_PATH=str(drivers))
    assert f"are only recorded: no {device} here" in done.stderr
    assert done.stdout == "False\n"


def test_a_script_does_not_go_on_without_its_limit():
    write_torch(None)
    script = write("job.py", "print('before')\ntry: import torch\nexcept BaseException: pass\nprint('after')")
    done = finish(HIGHWATER, "run", "--limit", "1GiB", script, status=1, PYTHONPATH="site")
    assert (done.stdout, "cannot keep the limit" in done.stderr) == ("before\n", True)


def test_the_pool_can_be_told_to_use_blocks():
    script = write("job.py", "import highwater.numpy; print(highwater.numpy.pool().memory_stats()['backing'])")
    assert finish(*RUN, "--pool", "blocks", script).stdout == "blocks\n"


def test_a_script_without_pytorch_is_told_that_cuda_pooled_nothing():
    assert "--device cpu" in finish(HIGHWATER, "run", "--device", "cuda", write("job.py", ALLOCATE)).stderr


def test_the_error_names_the_line_that_the_report_does():
    write("site-packages/loader.py", "import numpy\ndef load():\n    return numpy.ones(8 << 20, 'uint8')")
    script = write("job.py", "import loader\nkept = loader.load()\nloader.load()")
    log = finish(*RUN, "--limit", "12MiB", "-o", "job.html", script, status=1, PYTHONPATH="site-packages").stderr
    assert re.search(r"held by \S*job.py:2 in <module>, through \S*loader.py:3 in load: 8.0 MiB", log)
    assert re.search(r"Peak +8.0 MiB +\d+% +\S*job.py:2 in <module>", log)
