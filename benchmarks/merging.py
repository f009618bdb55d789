"""`cudaviz merge` on 64 files of 100,000 events, from start to written file. Fails above 10 s.

    python benchmarks/merging.py [RECORDING]

Each file is a real recording, repeated. The floor beside it is Arrow alone: reading the same
tables from compressed files, joining them as they are, and writing them.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
from pyarrow import feather
from repeated import count_events, repeated

import cudaviz
from cudaviz.trace.tables import Tables

SAMPLE = Path(__file__).parents[1] / "tests" / "data" / "pytorch" / "profile.json.gz"
TRACES, EVENTS, TARGET_SECONDS = 64, 100_000, 10


def merge_seconds(tables: Tables, folder: Path) -> tuple[float, float]:
    """The whole command, and `cudaviz.merge` alone."""
    paths = [folder / f"{rank}.cudaviz" for rank in range(TRACES)]
    for rank, path in enumerate(paths):
        cudaviz.Trace(tables.replace(tables.info.replace(rank=rank))).save(path)
    start = time.perf_counter()
    command = [sys.executable, "-m", "cudaviz", "merge", *paths, "-o", folder / "all.cudaviz"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    whole = time.perf_counter() - start
    traces = [cudaviz.load(path) for path in paths]
    start = time.perf_counter()
    merged = cudaviz.merge(traces)
    alone = time.perf_counter() - start
    if count_events(merged._tables) != TRACES * count_events(tables):
        sys.exit("The merged trace lost events.")
    return whole, alone


def floor_seconds(tables: Tables, folder: Path) -> float:
    for name, table in tables.filled.items():
        feather.write_feather(table.unify_dictionaries(), folder / name, compression="zstd")
    start = time.perf_counter()
    for name in tables.filled:
        joined = pa.concat_tables(feather.read_table(folder / name) for _ in range(TRACES))
        feather.write_feather(joined, folder / f"all-{name}", compression="zstd")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("recording", nargs="?", type=Path, default=SAMPLE)
    tables = repeated(cudaviz.load(parser.parse_args().recording)._tables, EVENTS)
    with tempfile.TemporaryDirectory() as folder:
        whole, alone = merge_seconds(tables, Path(folder))
        floor = floor_seconds(tables, Path(folder))
    print(f"{TRACES} traces of {count_events(tables):,} events")
    print(f"cudaviz.merge(traces)  {alone:5.1f} s")
    print(f"cudaviz merge FILES    {whole:5.1f} s, {whole / floor:.1f} times Arrow's {floor:.1f} s")
    if whole > TARGET_SECONDS:
        sys.exit(f"That is over the target of {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main()
