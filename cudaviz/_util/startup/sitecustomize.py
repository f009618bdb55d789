"""Any Python that a recorded program starts runs this, however old it is."""

import os
import sys

if __name__ == "sitecustomize":
    try:
        if sys.version_info >= (3, 8):  # noqa: UP036
            __import__("_cudaviz_child").on_start_up()
    finally:
        here = os.path.dirname(__file__)
        sys.path[:] = [folder for folder in sys.path if folder != here]
        # The one that this hid takes its place. If there is none, `site` expects the ImportError.
        this = sys.modules.pop(__name__)
        __import__("sitecustomize")
