"""Running Python and the cudaviz command as a user would: in a process of their own."""

import os
import subprocess
import sys

from support.paths import DATA

PYTORCH = DATA / "pytorch"


def python(*arguments, env=(), **options):
    """Runs in the current folder, with any GPU hidden, so that NumPy is what is recorded."""
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "COLUMNS": "120", **dict(env)},
        **dict(capture_output=True, text=True, timeout=300) | options,
    )


def command(*arguments, **options):
    return python("-m", "cudaviz", *arguments, **options)
