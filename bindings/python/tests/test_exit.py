"""The end of the process."""

import subprocess
import sys

import pytest

# Python ends a daemon thread when it next takes the GIL, so it must change hands often.
PROGRAM = """
import sys, threading, time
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
    "call", ["dev.memory_stats()", "dev.tags()", "dev.memory()", "dev.will_fit([1])", "x.numpy()", "x.copyto(dev)"]
)
def test_daemon_threads_in_our_calls_let_the_process_exit(call):
    child = subprocess.run([sys.executable, "-c", PROGRAM.format(call=call)], capture_output=True, timeout=60)
    assert (child.returncode, child.stderr) == (0, b"")
