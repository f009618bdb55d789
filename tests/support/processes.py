"""Running Python and the cudaviz command as a user would, and waiting for what runs elsewhere."""

import os
import subprocess
import sys
import textwrap
import time

from support.internal_errors import watched


def python(*arguments, gpu=False, env=(), **options):
    """Any GPU is hidden unless asked for, so that NumPy is what is recorded."""
    hidden = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
    env = os.environ | {"COLUMNS": "120", **hidden, **dict(env)}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=watched(env),
        **dict(capture_output=True, text=True, timeout=300) | options,
    )


def command(*arguments, **options):
    return python("-m", "cudaviz", *arguments, **options)


def run_program(source, folder, **options):
    script = folder / "program.py"
    script.write_text(textwrap.dedent(source))
    return python(script, **dict(cwd=folder, timeout=80) | options)


def output_of(source, folder, **options):
    done = run_program(source, folder, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Warning" not in done.stderr, done.stderr
    return done.stdout


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"still false after {timeout_s} s"
        time.sleep(0.01)
