"""Allocator events written out by hand, for rules that need exact byte counts."""

from cudaviz import Trace
from cudaviz.trace.info import TraceInfo
from cudaviz.trace.tables import Tables

_STACKS = [dict(id=n, file="a.py", line=n, function="f", site=n) for n in range(1, 50)]


class Events:
    """Sizes and addresses are in MiB. A stack's id is its line in a.py."""

    def __init__(self):
        self.frames = {"allocator": [], "ooms": [], "stacks": _STACKS}

    def add(self, action, addr, size, line=1, **columns):
        rows = self.frames["allocator"]
        row = dict(time_ns=len(rows), pool="cupy", stream=7, device=0, process=0, stack_id=line)
        rows.append(row | dict(action=action, addr=addr << 20, bytes=int(size * 2**20)) | columns)
        return self

    def grow(self, addr, size, line=1, **columns):
        """A new segment, and a block that fills it."""
        self.add("segment_alloc", addr, size, line, **columns)
        return self.add("alloc", addr, size, line, **columns)

    def cache(self, addr, size, line=1, **columns):
        """A new segment, whose block is freed at once."""
        self.grow(addr, size, line, **columns)
        return self.add("free_completed", addr, size, line, **columns)

    def refuse(self, size, line=9, **figures):
        row = dict(self.add("oom", 0, size, line).frames["allocator"][-1])
        del row["action"], row["addr"]
        self.frames["ooms"].append(row | {f"{k}_bytes": v << 20 for k, v in figures.items()})
        return self

    @property
    def tables(self):
        return Tables(self.frames, TraceInfo(start_ns=0))

    @property
    def trace(self):
        return Trace(self.tables)
