"""Running a program in an interpreter of its own."""

import subprocess
import sys
import textwrap


def run_python(source, folder, *, timeout=80, **options):
    script = folder / "program.py"
    script.write_text(textwrap.dedent(source))
    return subprocess.run(
        [sys.executable, script],
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )


def output_of(source, folder, **options):
    done = run_python(source, folder, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Warning" not in done.stderr, done.stderr
    return done.stdout
