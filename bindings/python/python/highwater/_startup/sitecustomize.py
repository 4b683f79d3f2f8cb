"""Python imports this at its start, since `highwater run` puts the folder on `PYTHONPATH`.

Any Python that the script starts comes here too, so this file keeps to what every version understands.
"""

import os
import sys

# Tools that walk the package import it under another name.
if __name__ == "sitecustomize":
    try:
        if sys.version_info >= (3, 11):  # noqa: UP036
            __import__("_highwater_watch").start()
    finally:
        _folder = os.path.dirname(__file__)
        sys.path[:] = [entry for entry in sys.path if entry != _folder]
        # Makes way for the module that this one hides. `site` expects the error if there is none. Python 2 would
        # clear the globals of a module that nothing holds.
        _this = sys.modules.pop("sitecustomize")
        __import__("sitecustomize")
