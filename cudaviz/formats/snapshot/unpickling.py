"""Loading a pickle of plain data without running code.

Refusing globals is not enough for a damaged file: one wrong byte can make the unpickler ask for
64 GB, or overflow the C stack. So the opcodes are checked first, by a regular expression, which
is quick enough for files of gigabytes.
"""

import gc
import pickle
import pickletools
import re
from collections.abc import Iterator
from functools import cache
from itertools import compress
from typing import Any, NoReturn

from cudaviz.errors import TraceFormatError
from cudaviz.formats.file_errors import corrupt, cut_short, too_deep
from cudaviz.formats.source import Source

_OPCODES = {ord(opcode.code): opcode for opcode in pickletools.opcodes}
_RUN_CODE = {
    *("GLOBAL", "STACK_GLOBAL", "INST", "OBJ", "REDUCE", "BUILD", "NEWOBJ", "NEWOBJ_EX"),
    *("EXT1", "EXT2", "EXT4", "PERSID", "BINPERSID"),
}
_TUPLES = {"TUPLE", "TUPLE1", "TUPLE2", "TUPLE3", "FROZENSET"}
_OPENERS = {"MARK", "EMPTY_LIST", "EMPTY_DICT"}
_CHECKED_ONE_BY_ONE = _RUN_CODE | _TUPLES | _OPENERS | {"STOP", "PUT", "LONG_BINPUT", "FRAME"}
_LENGTH_BYTES = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}
# Hashing a tuple recurses in C without a guard. A snapshot's only tuples are pairs of integers.
_MOST_OTHER_TUPLES = 10_000
_LONGEST_LINE = 1 << 16
_CONTAINERS = {dict, list, tuple, set, frozenset}
_CONTAINERS_AT_ONCE = 1024


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("it names a global")


def load_plain_data(source: Source) -> Any:
    _OpcodeCheck(source).run()
    try:
        data = _DataUnpickler(source.rewound()).load()
    except (
        pickle.UnpicklingError,
        *(ValueError, TypeError, AttributeError, LookupError, OverflowError, RecursionError),
    ) as error:
        raise corrupt(source.name, f"it cannot be unpickled ({error})") from None
    if _is_deeper(data, source.max_depth):
        raise too_deep(source.name, source.max_depth)
    return data


@cache
def _harmless_opcodes() -> re.Pattern[bytes]:
    """Matches a run of opcodes that need no closer look."""
    by_width: dict[int, bytes] = {}
    for code, opcode in _OPCODES.items():
        if opcode.name not in _CHECKED_ONE_BY_ONE:
            width = opcode.arg.n if opcode.arg else 0
            by_width[width] = by_width.get(width, b"") + re.escape(bytes([code]))

    def counted(padding: bytes) -> bytes:
        sizes = (re.escape(bytes([size])) + padding + b".{%d}" % size for size in range(256))
        return b"(?:%b)" % b"|".join(sizes)

    integer = rb"(?:K.|M..|J....|[IL]\d+L?\n)"
    choices = [
        rb"h.|j....|\x94",  # the commonest, first
        rb"%b%b\x86|\(%b%bt" % ((integer,) * 4),
        *(b"[%b].{%d}" % (codes, width) for width, codes in by_width.items() if width >= 0),
        # An endless run of empty containers costs 60 times its size.
        rb"[\]}(](?![\]}(\x94]{4096})",
        rb"r..[\x00-\x0f]\x00|p\d{1,6}\n",
        b"[%b]%b" % (by_width[pickletools.TAKEN_FROM_ARGUMENT1], counted(b"")),
        b"X" + counted(rb"\x00\x00\x00"),
        rb"[%b][^\n]*+\n" % by_width[pickletools.UP_TO_NEWLINE],
    ]
    return re.compile(b"(?:%b)*+" % b"|".join(choices), re.DOTALL)


class _OpcodeCheck:
    """One pass over a pickle, in bounded memory."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._blocks: Iterator[bytes] = source.blocks()
        self._buffer = b""
        self._at = 0
        self._dropped = 0
        self._promised_size = 0
        self._other_tuples = 0

    def run(self) -> None:
        harmless = _harmless_opcodes()
        while True:
            if match := harmless.match(self._buffer, self._at):
                self._at = match.end()
            if len(self._buffer) - self._at < _LONGEST_LINE and self._refill():
                continue
            if self._check_next() == "STOP":
                break
        if self._at < len(self._buffer) or self._refill():
            raise corrupt(self._source.name, "there is data after the pickle's end")
        if self._promised_size > self._dropped + self._at:
            raise corrupt(self._source.name, "a frame of the pickle is longer than the file")

    def _refill(self) -> bool:
        block = next(self._blocks, b"")
        if block:
            self._dropped += self._at
            self._buffer, self._at = self._buffer[self._at :] + block, 0
        return bool(block)

    def _skip(self, count: int) -> None:
        while count > len(self._buffer) - self._at:
            count -= len(self._buffer) - self._at
            self._at = len(self._buffer)
            if not self._refill():
                raise cut_short(self._source.name)
        self._at += count

    def _number(self, width: int) -> int:
        number = int.from_bytes(self._buffer[self._at : self._at + width], "little")
        self._skip(width)
        return number

    def _check_next(self) -> str:
        name, offset = self._source.name, self._dropped + self._at
        opcode = _OPCODES.get(self._number(1))
        if opcode is None:
            raise corrupt(name, f"byte {offset:,} is no pickle opcode")
        if opcode.name in _RUN_CODE:
            raise TraceFormatError(
                f"{name} is a pickle that names a global, so loading it could run code. A memory "
                "snapshot holds plain data only: write one with torch.cuda.memory._dump_snapshot."
            )
        self._other_tuples += opcode.name in _TUPLES
        if opcode.name in _OPENERS or self._other_tuples > _MOST_OTHER_TUPLES:
            raise corrupt(name, "it is nested, or holds tuples, far beyond any memory snapshot")
        width = opcode.arg.n if opcode.arg else 0
        if width in _LENGTH_BYTES:
            self._skip(self._number(_LENGTH_BYTES[width]))
            return opcode.name
        number = self._number(width) if width >= 0 else self._decimal_line()
        if opcode.name == "FRAME":
            self._promised_size = max(self._promised_size, offset + number)
        elif opcode.name in ("PUT", "LONG_BINPUT") and number > offset:
            raise corrupt(name, f"the pickle's memo index at byte {offset:,} is impossible")
        return opcode.name

    def _decimal_line(self) -> int:
        end = self._buffer.find(b"\n", self._at)
        if end < 0:
            raise cut_short(self._source.name)
        digits, self._at = self._buffer[self._at : end], end + 1
        if not digits.isdigit() or len(digits) > 20:
            raise corrupt(self._source.name, "the pickle has a memo index that is no number")
        return int(digits)


def _is_deeper(data: Any, max_depth: int) -> bool:
    level = [data]
    for _ in range(max_depth):
        # Frames are shared by thousands of stacks, so visit each container once a level.
        inner: dict[int, Any] = {}
        for first in range(0, len(level), _CONTAINERS_AT_ONCE):
            items = gc.get_referents(*level[first : first + _CONTAINERS_AT_ONCE])
            items = list(compress(items, map(_CONTAINERS.__contains__, map(type, items))))
            inner.update(zip(map(id, items), items, strict=True))
        if not inner:
            return False
        level = list(inner.values())
    return True
