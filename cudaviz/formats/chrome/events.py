"""The events of a Chrome trace, a batch at a time, so that the whole text is never in memory."""

import codecs
import re
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from cudaviz.formats.chrome.repair import repair
from cudaviz.formats.file_errors import corrupt, cut_short, empty, not_a_trace, too_deep
from cudaviz.formats.source import BLOCK_BYTES, Source

T = TypeVar("T")

# No event, and nothing around the events, comes near this. It bounds the text that is held.
LONGEST_TEXT = 1 << 26

_EVENTS_START = re.compile(rb'"traceEvents"\s*:\s*\[')
_BETWEEN_EVENTS = re.compile(rb'.*\}(?=\s*+,\s*+\{\s*+")', re.DOTALL)
_SEPARATOR = re.compile(rb"\s*+,")
# The bits that the four brackets share, as do only four other bytes.
_BRACKET_BITS = 0b11011001
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1


class Event(msgspec.Struct, gc=False):
    """`ts` stays text because a float rounds microseconds since the epoch to a quarter."""

    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: msgspec.Raw = msgspec.Raw(b"null")
    dur: float | None = None
    args: msgspec.Raw = msgspec.Raw(b"{}")
    # Only in what cudaviz exported: the frame of which `args` is a row.
    frame: str | None = None


# Not strict, as tools that rewrite traces give 7.0 or "7" for 7.
_decode_events = msgspec.json.Decoder(list[Event], strict=False).decode


def args_text(events: list[Event]) -> bytes:
    return b"[%b]" % b",".join([event.args for event in events])


def decode_args(events: list[Event], kind: type[T]) -> list[T]:
    """The `args` of many events at once. Some writers give numbers as text."""
    list_of: Any = list
    decoded: list[T] = msgspec.json.decode(args_text(events), type=list_of[kind], strict=False)
    return decoded


class EventStream:
    """Iterate for the batches. After that, `envelope` is the JSON around the events."""

    def __init__(self, source: Source) -> None:
        self.envelope = b"{}"
        self.repairs = 0
        self._source = source
        self._blocks = _utf8_blocks(source)
        self._text = b""
        self._depth = 2
        self._count = 0

    def __iter__(self) -> Iterator[list[Event]]:
        # Once glibc has seen a large buffer freed, it keeps each batch's memory for the next,
        # and does not fault it in anew. That saves an eighth of the time.
        np.empty(8 * BLOCK_BYTES, np.uint8)
        try:
            head = self._read_head()
            yield from self._read_events()
            self._read_envelope(head)
        except RecursionError:
            self._check_depth(self._text, self._depth)
            raise corrupt(self._source.name, "it is nested deeper than Python can follow") from None

    def _read_more(self, at_least: int = 1) -> bool:
        """Whether there was more."""
        if len(self._text) > LONGEST_TEXT:
            self._check_depth(self._text, 0)
            raise corrupt(self._source.name, f"no event ends within {LONGEST_TEXT >> 20} MiB")
        blocks, size = [], 0
        for block in self._blocks:
            blocks.append(block)
            if (size := size + len(block)) >= at_least:
                break
        self._text = b"".join((self._text, *blocks))
        return size > 0

    def _read_head(self) -> bytes | None:
        """The text up to the first event, or None if the trace is a bare list."""
        while not self._text.strip():
            if not self._read_more():
                raise empty(self._source.name)
        self._text = self._text.lstrip()
        if self._text.startswith(b"["):
            self._text, self._depth = self._text[1:], 1
            return None
        while not (start := _EVENTS_START.search(self._text)):
            if len(self._text) > LONGEST_TEXT or not self._read_more(len(self._text)):
                self._check_depth(self._text, 0)
                if len(self._text) <= LONGEST_TEXT and _depths(self._text)[-1:].any():
                    raise cut_short(self._source.name)
                raise not_a_trace(self._source.name, "it is JSON without a list of traceEvents")
        head, self._text = self._text[: start.end()], self._text[start.end() :]
        return head

    def _read_events(self) -> Iterator[list[Event]]:
        """Leaves the text from the list's closing bracket on."""
        more, ended = True, False
        while not ended:
            waiting = len(self._text)
            guess = _BETWEEN_EVENTS.match(self._text) if more else None
            if guess or not more:
                events, ended = self._take(guess.end() if guess else waiting)
                self._count += len(events)
                yield events
            if not (ended or more):
                raise cut_short(self._source.name)
            # Doubling keeps the retries on one huge event linear.
            more = ended or self._read_more(waiting if len(self._text) >= waiting else 1)

    def _take(self, end: int) -> tuple[list[Event], bool]:
        """The whole events in the text up to `end`, and whether their list ends there."""
        separator = _SEPARATOR.match(self._text) if self._count else None
        start = separator.end() if separator else 0
        listed = b"".join((b"[", memoryview(self._text)[start:end], b"]"))
        try:
            # A piece that decodes was cut between two events, so the guess proves itself.
            events = _decode_events(listed if listed.isascii() else listed.decode())
        except (msgspec.DecodeError, ValueError):
            return self._take_with_care(start, end)
        self._check_depth(listed, self._depth - 1)
        self._text = self._text[end:]
        return events, False

    def _take_with_care(self, start: int, end: int) -> tuple[list[Event], bool]:
        piece, repairs = repair(self._text[start:end])
        whole, ended = _whole_events(piece)
        if not (whole or ended):
            self._check_depth(piece, self._depth)
            return [], False
        self.repairs += repairs
        self._text, piece = piece[whole:] + self._text[end:], piece[:whole]
        self._check_depth(piece, self._depth)
        return self._decode(piece), ended

    def _decode(self, piece: bytes) -> list[Event]:
        try:
            return _decode_events(b"[%b]" % piece)
        except msgspec.ValidationError as error:
            if self._depth == 1 and not self._count:
                raise not_a_trace(self._source.name, "it is a JSON list, not of events") from None
            cause = re.sub(r"\$\[(\d+)\]", lambda m: f"event {self._count + int(m[1])}", str(error))
            raise corrupt(self._source.name, cause) from None
        except (msgspec.DecodeError, ValueError) as error:
            raise corrupt(self._source.name, _in_context(error, b"[" + piece)) from None

    def _read_envelope(self, head: bytes | None) -> None:
        while self._read_more(len(self._text)):
            pass
        if head is None:
            if self._text[1:].strip():
                raise corrupt(self._source.name, "there is text after its list of events")
            return
        self.envelope, repairs = repair(head + self._text)
        self.repairs += repairs
        self._check_depth(self.envelope, 0)
        if _depths(self.envelope)[-1] > 0:
            raise cut_short(self._source.name)

    def _check_depth(self, text: bytes, outside: int) -> None:
        allowed = self._source.max_depth - outside
        # Taking brackets in strings for nesting is quick, and nearly always settles it.
        codes = np.frombuffer(text, np.uint8)
        bits = codes & _BRACKET_BITS
        brackets = np.equal(bits, ord("[") & _BRACKET_BITS, out=bits.view(bool))
        steps = _STEPS.take(codes.take(np.flatnonzero(brackets)))
        if steps.cumsum(dtype=np.int32).max(initial=0) > allowed and (
            _depths(text).max(initial=0) > allowed
        ):
            raise too_deep(self._source.name, self._source.max_depth)


def _utf8_blocks(source: Source) -> Iterator[bytes]:
    blocks = source.blocks()
    if not (encoding := source.encoding()).startswith("utf-8"):
        blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, "replace"))
    for index, block in enumerate(blocks):
        if len(block) == BLOCK_BYTES and block.isspace():
            yield b" "
        elif block := block.removeprefix(b"" if index else codecs.BOM_UTF8):
            yield block


def _without_escapes(text: bytes) -> bytes:
    """Of the same length."""
    return text.replace(b"\\\\", b"__").replace(b'\\"', b"__") if b"\\" in text else text


def _depths(text: bytes) -> NDArray[np.int32]:
    """How many brackets are open after each byte of text that starts outside any string."""
    codes = np.frombuffer(_without_escapes(text), np.uint8)
    steps = _STEPS[codes]
    steps[np.logical_xor.accumulate(codes == ord('"'))] = 0
    return np.cumsum(steps, dtype=np.int32)


def _whole_events(piece: bytes) -> tuple[int, bool]:
    """How long the whole events at the start of a piece are, and whether their list ends there."""
    depths = _depths(piece)
    if (past_end := depths < 0).any():
        return int(past_end.argmax()), True
    ends = np.flatnonzero((depths[1:] == 0) & (depths[:-1] == 1))
    return (int(ends[-1]) + 2 if len(ends) else 0), False


def _in_context(error: Exception, text: bytes) -> str:
    """The decoder counts bytes from the batch's start, which means nothing to the user."""
    cause, _, offset = str(error).removesuffix(")").partition(" (byte ")
    if not offset.isdigit():
        return cause
    near = text[max(int(offset) - 60, 0) : int(offset) + 20].decode(errors="replace")
    return f"{cause} near `{' '.join(near.split())}`"
