"""Chrome trace JSON for Perfetto. Each row travels as an event's `args`, so it reads back whole."""

from cudaviz.formats.perfetto.writing import write_perfetto

__all__ = ["write_perfetto"]
