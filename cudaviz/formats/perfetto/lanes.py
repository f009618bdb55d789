"""Numbers and names for the tracks of an export."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from cudaviz.trace.tables import Tables

Row = dict[str, Any]


class Lane(NamedTuple):
    pid: int
    tid: int


class Lanes:
    """A Chrome process for each host process and each of its GPUs, a thread for each lane."""

    def __init__(self, tables: Tables) -> None:
        def names(frame: str) -> dict[tuple[int, int | None], str | None]:
            rows = tables.stored(frame).to_pylist()
            return {(row.get("process") or 0, row["id"]): row["name"] for row in rows}

        self._streams, self._threads = names("streams"), names("threads")
        self._processes = {id: name for (_, id), name in names("processes").items()}
        self._pids: dict[tuple[int, str], int] = {}
        self._lanes: dict[tuple[int, str, int], Lane] = {}
        self._open_ends: dict[Lane, list[int]] = {}

    def group(self, row: Row, *, gpu: bool) -> int:
        device = row.get("device")
        title = "Host" if not gpu else "GPU" if device is None else f"GPU {device}"
        return self._pids.setdefault((row.get("process", 0), title), len(self._pids) + 1)

    def thread(self, row: Row, purpose: str = "") -> Lane:
        thread = row.get("thread")
        name = self._threads.get((row.get("process", 0), thread))
        title = "unknown thread" if thread is None else f"thread {thread}"
        return self._lane(self.group(row, gpu=False), _joined(title, name, purpose), 0)

    def stream(self, row: Row, start_ns: int, end_ns: int) -> Lane:
        """Perfetto drops slices that overlap in one track, so those get further tracks."""
        stream, pid = row.get("stream"), self.group(row, gpu=True)
        name = self._streams.get((row.get("process", 0), stream))
        title = _joined("unknown stream" if stream is None else f"stream {stream}", name)
        ends = self._open_ends.setdefault(self._lane(pid, title, 0), [])
        level = next((level for level, end in enumerate(ends) if end <= start_ns), len(ends))
        ends[level : level + 1] = [end_ns]
        return self._lane(pid, title, level)

    def _lane(self, pid: int, title: str, level: int) -> Lane:
        key = (pid, title, level)
        if key not in self._lanes:
            # Perfetto takes a thread whose tid equals its pid for the process itself.
            self._lanes[key] = Lane(pid, 1_000_000 + len(self._lanes))
        return self._lanes[key]

    def metadata(self) -> Iterator[Row]:
        for (process, title), pid in self._pids.items():
            args = {"name": _joined(title, self._processes.get(process))}
            yield dict(ph="M", name="process_name", pid=pid, tid=0, args=args)
        for (_, title, level), lane in self._lanes.items():
            args = {"name": _joined(title, "overlapping" if level else None)}
            yield dict(ph="M", name="thread_name", **lane._asdict(), args=args)


def _joined(*parts: str | None) -> str:
    return ", ".join(filter(None, parts))
