"""The end of the process."""

import subprocess
import sys

import pytest

# Python ends a daemon thread when it next takes the GIL, so it must change hands often.
PROGRAM = """
import sys, threading, time
import numpy as np
import highwater

dev = highwater.device("cpu")
x = highwater.zeros(1 << 16, "uint8", dev.tagged("x"))

def poll():
    while True:
        {call}

sys.setswitchinterval(1e-6)
for _ in range(8):
    threading.Thread(target=poll, daemon=True).start()
time.sleep(0.1)
"""


@pytest.mark.parametrize(
    "call",
    [
        "dev.memory_stats()",
        "dev.tags()",
        "dev.memory()",
        "dev.will_fit([1])",
        "x.numpy()",
        "x.copyto(dev)",
        "x.memoryview()",
        "highwater.from_dlpack(np.zeros(4))",
    ],
)
def test_daemon_threads_in_our_calls_let_the_process_exit(call):
    child = subprocess.run([sys.executable, "-c", PROGRAM.format(call=call)], capture_output=True, timeout=60)
    assert (child.returncode, child.stderr) == (0, b"")


IN_CALLBACK = """
import sys, threading, time
import highwater

pool = highwater.Pool(highwater.Sim(1 << 30).device, limit=100 << 20)
held, inside = highwater.empty(80 << 20, "uint8", pool), threading.Semaphore(0)

def evict(missing_bytes):
    inside.release()
    while True:
        time.sleep(1e-4)

class Late:
    def __del__(self, empty=highwater._native.empty, pool=pool, sleep=time.sleep):
        # The daemon threads now wake in an interpreter that is shutting down.
        sleep(0.05)
        try:
            empty([30 << 20], "uint8", pool)
        except Exception:
            print("refused")

pool.on_pressure(evict)
for call in (lambda: highwater.empty(30 << 20, "uint8", pool), lambda: pool.growable(1 << 30).resize(30 << 20)):
    threading.Thread(target=call, daemon=True).start()
    inside.acquire()
sys.modules["late"] = Late()
"""


def test_daemon_threads_in_a_pressure_callback_let_the_process_exit():
    child = subprocess.run([sys.executable, "-c", IN_CALLBACK], capture_output=True, timeout=60)
    assert (child.returncode, child.stderr, child.stdout) == (0, b"", b"refused\n")
