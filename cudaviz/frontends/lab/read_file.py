"""Run by the server extension: writes a trace file to standard output as the viewer takes it."""

import sys
from pathlib import Path

from cudaviz.analysis.analysis import Analysis
from cudaviz.errors import CudavizError
from cudaviz.formats.reader import read_trace
from cudaviz.views.viewer.messages import encode_trace


def main(path: str) -> None:
    try:
        tables = read_trace(path)
    except (CudavizError, OSError) as error:
        sys.exit(" ".join(str(error).replace(path, Path(path).name).split()))
    sys.stdout.buffer.write(encode_trace(Analysis(tables)))


if __name__ == "__main__":
    main(sys.argv[1])
