"""Which work on the GPU is certain to run before which: vector clocks over streams.

Ticks come from one counter for the process. Work is known by its stream and by a tick taken
before it was queued, so an event or a synchronisation covers every tick drawn so far.
"""

import itertools
from collections import OrderedDict
from typing import TypeAlias

# Beyond these, the least recently used are forgotten, and their work counts as finished.
MAX_STREAMS = 1024
MAX_EVENTS = 16384

# For each stream, the tick up to which its work comes first.
Clock: TypeAlias = dict["Stream", int]


class Stream:
    """`kind` is "legacy", "blocking" (which takes turns with the legacy one) or "non_blocking"."""

    __slots__ = ("context", "finished", "follows", "id", "kind")

    def __init__(self, stream_id: int, context: int, kind: str) -> None:
        self.id = stream_id
        self.context = context
        self.kind = kind
        self.follows: Clock = {}
        # The host has seen its work up to this tick end, which orders it for every thread.
        self.finished = 0


class StreamOrder:
    """The order that streams, events and the host's waits have set so far. Not thread-safe."""

    def __init__(self) -> None:
        self._ticks = itertools.count(1)
        self._streams: OrderedDict[int, Stream] = OrderedDict()
        self._events: OrderedDict[int, Clock] = OrderedDict()
        self._legacy: dict[int, Stream] = {}
        # By context, the blocking streams used since its legacy stream last was.
        self._blocking: dict[int, set[Stream]] = {}

    def tick(self) -> int:
        return next(self._ticks)

    def known(self, stream_id: int) -> Stream | None:
        if stream := self._streams.get(stream_id):
            self._streams.move_to_end(stream_id)
        return stream

    def add(self, stream_id: int, context: int, kind: str) -> Stream:
        stream = self._streams[stream_id] = Stream(stream_id, context, kind)
        if kind == "legacy":
            self._legacy[context] = stream
        if len(self._streams) > MAX_STREAMS:
            _, oldest = self._streams.popitem(last=False)
            self._finish(self._clock(oldest))
            self._blocking.get(oldest.context, set()).discard(oldest)
        return stream

    @staticmethod
    def precedes(earlier: Stream, tick: int, stream: Stream) -> bool:
        """Whether the work of `earlier` at `tick` ends before the latest of `stream` starts."""
        return earlier is stream or tick <= max(earlier.finished, stream.follows.get(earlier, 0))

    def enqueue(self, stream: Stream) -> None:
        """Something is queued on `stream`, with the waits that the legacy stream implies."""
        if stream.kind == "legacy":
            for other in self._blocking.pop(stream.context, ()):
                _join(stream, self._clock(other))
        elif stream.kind == "blocking":
            self._blocking.setdefault(stream.context, set()).add(stream)
            if legacy := self._legacy.get(stream.context):
                _join(stream, self._clock(legacy))

    def record(self, event: int, stream: Stream) -> None:
        self.enqueue(stream)
        self._events[event] = self._clock(stream)
        self._events.move_to_end(event)
        if len(self._events) > MAX_EVENTS:
            self._finish(self._events.popitem(last=False)[1])

    def wait(self, stream: Stream, event: int) -> None:
        self.enqueue(stream)
        _join(stream, self._events.get(event, {}))

    def event_finished(self, event: int) -> None:
        self._finish(self._events.pop(event, {}))

    def stream_finished(self, stream: Stream) -> None:
        self.enqueue(stream)
        self._finish(self._clock(stream))
        stream.follows = {}

    def context_finished(self, context: int) -> None:
        for stream in list(self._streams.values()):
            if stream.context == context:
                self._finish(self._clock(stream))
                stream.follows = {}
        self._blocking.pop(context, None)

    def _clock(self, stream: Stream) -> Clock:
        stream.follows = {other: at for other, at in stream.follows.items() if at > other.finished}
        return {**stream.follows, stream: self.tick()}

    @staticmethod
    def _finish(clock: Clock) -> None:
        for stream, tick in clock.items():
            stream.finished = max(stream.finished, tick)


def _join(stream: Stream, clock: Clock) -> None:
    for other, tick in clock.items():
        if other is not stream and tick > stream.follows.get(other, 0):
            stream.follows[other] = tick
