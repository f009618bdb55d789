"""How a recording in progress reaches live views, files and other processes."""

from collections.abc import Callable
from typing import Protocol, TypeAlias

from cudaviz.trace.tables import Tables

Listener: TypeAlias = Callable[[Tables], None]


class Feed(Protocol):
    def subscribe(self, listener: Listener) -> Callable[[], None]:
        """Call `listener` with everything so far, then with each batch of new rows.

        Batches come on a background thread, about ten a second, and `tables.concat` joins them.
        Each carries the latest `info`; the last one has `info.end_ns` set. A batch holds only the
        stacks that are new, so its `file` and `line` may be blank. Returns what unsubscribes.
        """
        ...

    def snapshot(self) -> Tables:
        """A consistent copy of everything so far."""
        ...
