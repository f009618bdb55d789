"""For a pool that gives no events: its own counters, read now and then, as inferred rows."""

from cudaviz.capture import _native


class Counter:
    """The bytes of one pool at one level."""

    def __init__(self, pool: int, level: _native.Level) -> None:
        self._pool, self._level = pool, level
        self._peaks: dict[int, int] = {}

    def set(self, device: int, size: int, peak: int) -> None:
        """A `peak` that has risen was reached since the last reading. The first may be older."""
        if peak > self._peaks.get(device, peak):
            _native.set_total(self._pool, device, self._level, peak)
        self._peaks[device] = peak
        _native.set_total(self._pool, device, self._level, size)

    def start_from_nothing(self, device: int) -> None:
        """For a pool that is younger than the recording."""
        self._peaks.setdefault(device, 0)
