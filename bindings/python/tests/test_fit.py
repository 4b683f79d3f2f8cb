"""`highwater fit` with no PyTorch: its statuses, and that a job harms nothing."""

import ctypes
import http.server
import os
import platform
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path
from textwrap import dedent

import pytest
from support import FIT, finish, said, write

pytestmark = [
    pytest.mark.usefixtures("in_own_folder"),
    pytest.mark.skipif(sys.platform != "linux", reason="fit works only on Linux"),
]

USES_CARD = """
import ctypes as c, os, sys
cuda, context = c.CDLL("libcuda.so.1"), c.c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0) == cuda.cuCtxSetCurrent(context) == 0
def take(gib):
    assert cuda.cuMemAlloc_v2(c.byref(c.c_uint64()), c.c_size_t(gib << 30)) == 0
"""
UNSHARE = {"x86_64": 272, "aarch64": 97}.get(platform.machine())
CREATE_RULESET = 444


def job(text):
    return write("job.py", USES_CARD + dedent(text))


def forbidding(*calls):
    """Returns what makes those system calls fail in a child, as a container does."""

    def forbid():
        load, equals, give = 0x20, 0x15, 0x06
        steps = [(load, 0, 0, 0), *((equals, len(calls) - place, 0, call) for place, call in enumerate(calls))]
        steps += [(give, 0, 0, 0x7FFF_0000), (give, 0, 0, 0x0005_0001)]
        code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
        libc, program = ctypes.CDLL(None), struct.pack("HP", len(steps), ctypes.addressof(code))
        assert libc.prctl(38, 1, 0, 0, 0) == libc.prctl(22, 2, program, 0, 0) == 0

    return forbid


@pytest.fixture(params=["namespaces", "landlock"])
def fit(request):
    """Runs job.py, confined in each way."""

    def run():
        forbid = forbidding(UNSHARE) if request.param == "landlock" else forbidding(CREATE_RULESET)
        done = subprocess.run([*FIT, "t4", "job.py"], capture_output=True, text=True, preexec_fn=forbid, timeout=60)
        if "fit cannot keep" in done.stderr:
            pytest.skip(f"this machine does not allow {request.param}")
        return done

    return run


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("take(10)", 0, "job.py fits one T4, with 4.4 GiB to spare"),
        ("take(10); take(10); take(10)", 1, "does not fit one T4. It needs 15.6 GiB more"),
        ("take(20); sys.exit(3)", 1, "It needs at least 5.6 GiB more"),
        ("take(1); sys.exit(3)", 2, "The job failed with status 3"),
        ("cuda.cuMemAllocManaged()", 2, "The job called cuMemAllocManaged, which the virtual card lacks"),
    ],
)
def test_the_status_is_the_answer(text, status, words):
    assert words in said(finish(*FIT, "t4", job(text), status=status))


def test_a_job_that_uses_no_card_or_never_ends_is_not_said_to_fit():
    assert "never used a card" in said(finish(*FIT, "t4", write("idle.py", "print(1)"), status=2))
    waits = job("import time; time.sleep(600)")
    assert "neither ended nor settled after 2 s" in said(finish(*FIT, "t4", "--timeout=2", waits, status=2))


WORKER = """
import multiprocessing, os, threading, time
def work():
    import job
    job.take(1)
    ready.set()
    {ending}
multiprocessing.set_start_method("fork")
ready = multiprocessing.Event()
worker = {kind}(target=work)
worker.start()
assert ready.wait(30)
{then}
"""
AWAIT_END = "os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)"
DAEMON = "(lambda target: threading.Thread(target=target, daemon=True))"


@pytest.mark.parametrize(
    ("kind", "ending", "then", "status"),
    [
        ("multiprocessing.Process", "pass", "worker.join()", 0),
        ("multiprocessing.Process", "time.sleep(60)", "worker.terminate()", 0),
        ("multiprocessing.Process", "time.sleep(60)", "os.setpgid(worker.pid, 0); os.killpg(worker.pid, 15)", 0),
        ("multiprocessing.Process", "1 / 0", "worker.join()", 2),
        ("multiprocessing.Process", "1 / 0", f"{AWAIT_END}; worker.terminate()", 2),
        ("multiprocessing.Process", "pass", "multiprocessing.Process(target=exit, args=[1]).start()", 2),
        ("multiprocessing.Process", "os.abort()", "worker.join()", 2),
        ("multiprocessing.Process", "time.sleep(60)", "os._exit(0)", 2),
        ("threading.Thread", "pass", "worker.join()", 0),
        ("threading.Thread", "1 / 0", "worker.join()", 2),
        ("threading.Thread", "raise ConnectionError", "worker.join()", 2),
        ("threading.Thread", "pass", "threading.Thread(target=os.stat, args=['missing']).start()", 0),
        (DAEMON, "1 / 0", "worker.join()", 2),
        (DAEMON, "raise ConnectionError", "worker.join()", 0),
    ],
)
def test_a_worker_that_was_not_seen_to_its_end_leaves_no_verdict(kind, ending, then, status):
    job("")
    script = write("main.py", WORKER.format(kind=kind, ending=ending, then=then))
    report = said(finish(*FIT, "t4", script, status=status))
    assert ("Part of the job did not come to its end" in report) == (status == 2)
    assert ("ran to its end" in report) == (status == 0)


def test_a_script_that_fails_before_it_uses_a_card_leaves_its_sweep_no_verdict():
    job("take(1)")
    write("first.py", "raise SystemExit(2)")
    sweep = f"{sys.executable} first.py; {sys.executable} job.py"
    assert "Part of the job did not come to its end" in said(finish(*FIT, "t4", "sh", "-c", sweep, status=2))


def test_processes_share_a_card_only_while_they_live():
    script = job("""
        import subprocess
        take(6)
        if len(sys.argv) == 1:
            for _ in range(3):
                subprocess.run([sys.executable, __file__, "child"])
    """)
    assert "the job takes 12.3 GiB" in said(finish(*FIT, "t4", script))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["rtx9999", "job.py"], "rtx4090"),
        (["mi300x", "job.py"], "is CUDA's"),
        (["t4", "--largest", "job.py"], "needs {} in the script's arguments"),
        (["t4", "-o", "job.py", "job.py"], "end its name in .html"),
        (["t4", "--baseline", "none.pickle", "job.py"], "none.pickle"),
    ],
)
def test_a_bad_question_is_refused_before_the_job_starts(arguments, words):
    write("job.py", "print('started')")
    done = finish(*FIT, *arguments, status=2)
    assert (words in done.stderr, done.stdout) == (True, "")


def test_the_job_sees_its_own_changes_and_the_users_files_stay_as_they_were(fit, tmp_path_factory):
    elsewhere = write(tmp_path_factory.mktemp("elsewhere") / "weights", "good")
    write("out/weights", "good"), write("old/log", "good")
    job(f"""
        import contextlib, pathlib, shutil
        assert pathlib.Path({os.path.relpath(elsewhere)!r}).read_text() == "good"
        with contextlib.suppress(PermissionError):
            pathlib.Path({str(elsewhere)!r}).write_text("false")
        pathlib.Path("out/weights").write_text("false")
        shutil.rmtree("old")
        os.system("mkdir new && echo false > new/log")
        print(open("out/weights").read(), os.path.exists("old"), open("new/log").read())
    """)
    done = fit()
    assert (done.returncode, done.stdout) == (0, "false False false\n\n"), done.stderr
    assert [Path(it).read_text() for it in (elsewhere, "out/weights", "old/log")] == ["good"] * 3
    assert not Path("new").exists()


def test_downloads_fill_the_cache_and_nothing_is_sent(fit, tmp_path_factory, monkeypatch):
    requests, cache = [], tmp_path_factory.mktemp("cache")

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.command)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\nweights")

        do_POST = do_GET

    # Below the ports on which ranks meet.
    hub = http.server.HTTPServer(("127.0.0.1", 20_000 + os.getpid() % 9000), Hub)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    job(f"""
        import subprocess, urllib.request
        address = "http://127.0.0.1:{hub.server_port}/"
        urllib.request.urlretrieve(address, os.environ["HF_HUB_CACHE"] + "/model")
        post = f"import urllib.request as it; it.urlopen({{address!r}}, b'loss=1')"
        print([subprocess.run([sys.executable, *flags, "-c", post]).returncode for flags in ([], ["-I"])])
    """)
    done = fit()
    hub.shutdown(), hub.server_close()
    assert (done.stdout, requests, (cache / "model").read_text()) == ("[1, 1]\n", ["GET"], "weights"), done.stderr
    assert "tried to send something to 127.0.0.1" in said(done)


def test_a_server_of_the_users_hears_nothing_on_a_socket_or_a_high_port(fit):
    with socket.socket(socket.AF_UNIX) as database, socket.create_server(("127.0.0.1", 0)) as tracker:
        database.bind("socket"), database.listen()
        job(f"""
            import socket
            for family, address in [("AF_UNIX", {os.path.abspath("socket")!r}), ("AF_INET", {tracker.getsockname()})]:
                try:
                    (connection := socket.socket(getattr(socket, family))).connect(address)
                    connection.sendall(b"POST /loss HTTP/1.1")
                except OSError:
                    print("refused")
        """)
        assert fit().stdout == "refused\n" * 2


def test_a_cache_that_has_other_things_in_it_is_not_written(fit, tmp_path_factory, monkeypatch):
    weights = write(tmp_path_factory.mktemp("mixed") / "weights", "good")
    monkeypatch.setenv("HF_HUB_CACHE", str(weights.parent))
    job(f"os.system('echo false > {weights}')")
    assert (fit().returncode, weights.read_text()) == (0, "good")


def test_the_shells_own_children_are_spared():
    finish("bash", "-c", 'exec "$@" 2> >(cat > log)', "bash", *FIT, "t4", job("take(1)"))
    assert "fits one T4" in Path("log").read_text()


def test_where_it_cannot_confine_the_job_it_refuses_unless_told_otherwise():
    job("open('result', 'w')")
    for options, status in ([], 2), (["--unconfined"], 0):
        forbid = forbidding(UNSHARE, CREATE_RULESET)
        done = subprocess.run([*FIT, "t4", *options, "job.py"], capture_output=True, text=True, preexec_fn=forbid)
        assert (done.returncode, Path("result").exists()) == (status, status == 0)
        assert ("pass --unconfined" in done.stderr) == (status == 2)


def test_an_interrupt_leaves_no_process_and_no_file(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("t")
    script = job("""
        import subprocess, time
        print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
        time.sleep(600)
    """)
    running = subprocess.Popen([*FIT, "t4", script], stdout=subprocess.PIPE, env=os.environ | {"TMPDIR": str(scratch)})
    sleeper = int(running.stdout.readline())
    time.sleep(0.1)
    running.send_signal(signal.SIGTERM)
    assert (running.wait(30), Path(f"/proc/{sleeper}").exists(), list(scratch.iterdir())) == (2, False, [])
