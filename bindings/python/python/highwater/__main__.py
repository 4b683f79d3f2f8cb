"""The `highwater` program, as `python -m highwater` and as the console script."""

import signal
import sys

from . import _native
from ._launch import launch


def main() -> int:
    _restore_signals()
    outcome = _native.program(sys.argv[1:], sys.executable)
    return outcome if isinstance(outcome, int) else launch(**outcome)


def _restore_signals() -> None:
    """Undoes what Python did at its start. SIGPIPE stays ignored, as in every Rust program."""
    # Python's handler only sets a flag, which Rust never reads.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)


if __name__ == "__main__":
    sys.exit(main())
