"""`%load_ext highwater` and `%%highwater`, for IPython and Jupyter."""

import html
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from . import _native
from ._record import Watch
from ._records import Error

_FRAME = (
    '<iframe sandbox="allow-scripts" title="highwater" style="width:100%;height:44em;border:0" srcdoc="{}"></iframe>'
)

# Whether the recording is the notebook's own, and not that of `highwater record` around it.
_is_own = False


def load(shell: Any) -> None:  # noqa: ANN401
    """Recording starts now, so that a cell's page also names what earlier cells made."""
    global _is_own
    if sys.platform != "linux":
        raise Error("highwater can record only on Linux")
    if not _native.record_is_on():
        watch = Watch(cards=True, cpu=True, starts_late="torch" in sys.modules)
        _is_own = True
        import_module("atexit").register(_native.record_finish, False)
        watch.add_numpy()
        if find_spec("torch"):
            import_module("torch")
            watch.add_torch()

    def highwater(_line: str, cell: str) -> None:
        """Runs the cell, and shows what held its memory."""
        if _is_own:
            _native.record_restart()
        # IPython may have counted on to the next cell already, and names the code by its count.
        count = shell.execution_count
        shell.execution_count = getattr(shell.displayhook.exec_result, "execution_count", None) or count
        try:
            # It shows the cell's value or its error as usual.
            result = shell.run_cell(cell)
        finally:
            shell.execution_count = count
        shown = _native.record_show("this cell")
        page, report = shown or ("", "The cell made no tensor or array.")
        bundle = {"text/plain": report} | ({"text/html": _FRAME.format(html.escape(page))} if page else {})
        import_module("IPython.display").display(bundle, raw=True)
        if not result.success:
            raise _CellFailedError

    shell.register_magic_function(highwater, "cell")


class _CellFailedError(Exception):
    """Stops a run of all cells, as the cell's own error would have. That has been shown."""

    def _render_traceback_(self) -> list[str]:
        return []
