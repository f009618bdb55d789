"""A cubin's machine code, and the lines that each instruction came from.

CUPTI gives only the innermost line, which for `x[i]` or a complex product is in CuPy's headers.
NVIDIA's extension of DWARF's line table also has the lines that it was inlined into.
"""

import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from io import BytesIO
from typing import NamedTuple

_SECTION, _SYMBOL = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ")
_COPY, _ADVANCE_ADDRESS, _ADVANCE_LINE, _SET_FILE, _CONSTANT_ADVANCE, _FIXED_ADVANCE = (
    1,
    2,
    3,
    4,
    8,
    9,
)
_END_SEQUENCE, _SET_ADDRESS, _INLINED_AT = 1, 2, 144


class _Row(NamedTuple):
    offset: int
    # Files and lines, innermost first.
    lines: tuple[tuple[str, int], ...]


class Cubin:
    def __init__(self, image: bytes) -> None:
        (first,) = struct.unpack_from("<Q", image, 0x28)
        size, count, names_at = struct.unpack_from("<HHH", image, 0x3A)
        headers = [_SECTION.unpack_from(image, first + index * size) for index in range(count)]
        contents = [image[start : start + length] for _, _, _, _, start, length, *_ in headers]
        names = [_text(contents[names_at], header[0]) for header in headers]
        self._sections = dict(zip(names, contents, strict=True))
        # By the number of the section that has the code.
        self._rows: defaultdict[int, list[_Row]] = defaultdict(list)
        self._numbers = {name: number for number, name in enumerate(names)}
        self._read_lines()

    def code(self, symbol: str) -> bytes | None:
        return self._sections.get(f".text.{symbol}")

    def lines_at(self, symbol: str, offset: int) -> tuple[tuple[str, int], ...]:
        """The files and lines of an instruction, innermost first."""
        rows = self._rows[self._numbers.get(f".text.{symbol}", -1)]
        index = bisect_right(rows, offset, key=lambda row: row.offset)
        return rows[index - 1].lines if index else ()

    def all_lines(self, symbol: str) -> set[tuple[str, int]]:
        rows = self._rows[self._numbers.get(f".text.{symbol}", -1)]
        return {line for row in rows for line in row.lines}

    def _starts(self) -> Iterator[tuple[int, tuple[int, int]]]:
        """Each place in the line table that holds an address, with its section and offset."""
        symbols = list(_SYMBOL.iter_unpack(self._sections[".symtab"]))
        for name, layout in ((".rel.debug_line", "<QII"), (".rela.debug_line", "<QIIq")):
            for place, _, symbol, *addend in struct.iter_unpack(
                layout, self._sections.get(name, b"")
            ):
                yield place, (symbols[symbol][3], symbols[symbol][4] + sum(addend))

    def _read_lines(self) -> None:
        table, starts = self._sections.get(".debug_line", b""), dict(self._starts())
        data = BytesIO(table)
        while data.tell() < len(table):
            for section, row in _unit(data, starts):
                self._rows[section].append(row)
        for rows in self._rows.values():
            rows.sort(key=lambda row: row.offset)


def _unit(data: BytesIO, starts: dict[int, tuple[int, int]]) -> Iterator[tuple[int, _Row]]:
    """Runs one line program of DWARF 2."""
    origin = data.tell()
    length, _, header, unit, _, line_base, line_range, first_special = struct.unpack(
        "<IHIBBbBB", data.read(15)
    )
    argument_counts = data.read(first_special - 1)
    while _string(data):
        pass
    files = [""]
    while name := _string(data):
        files.append(name)
        for _ in range(3):
            _number(data)
    data.seek(origin + 10 + header)

    rows: list[_Row] = []
    section, offset, file, line, caller = -1, 0, 1, 1, 0
    while data.tell() < origin + 4 + length:
        opcode = data.read(1)[0]
        if opcode >= first_special:
            steps, lines = divmod(opcode - first_special, line_range)
            offset, line = offset + steps * unit, line + line_base + lines
        elif opcode == _ADVANCE_ADDRESS:
            offset += _number(data) * unit
        elif opcode == _ADVANCE_LINE:
            line += _number(data, is_signed=True)
        elif opcode == _SET_FILE:
            file = _number(data)
        elif opcode == _CONSTANT_ADVANCE:
            offset += (255 - first_special) // line_range * unit
        elif opcode == _FIXED_ADVANCE:
            offset += int.from_bytes(data.read(2), "little")
        elif opcode:
            for _ in range(argument_counts[opcode - 1]):
                _number(data)
        else:
            end = _number(data) + data.tell()
            extended = data.read(1)[0]
            if extended == _SET_ADDRESS:
                section, offset = starts.get(data.tell(), (-1, 0))
            elif extended == _INLINED_AT:
                caller = _number(data)
            elif extended == _END_SEQUENCE:
                rows, file, line, caller = [], 1, 1, 0
            data.seek(end)
        if opcode == _COPY or opcode >= first_special:
            outer = rows[caller - 1].lines if 0 < caller <= len(rows) else ()
            rows.append(_Row(offset, ((files[file], line), *outer)))
            yield section, rows[-1]


def _number(data: BytesIO, is_signed: bool = False) -> int:
    """In LEB128."""
    value = shift = 0
    while True:
        byte = data.read(1)[0]
        value, shift = value | (byte & 0x7F) << shift, shift + 7
        if byte < 0x80:
            return value - (1 << shift) * (is_signed and byte >= 0x40)


def _string(data: BytesIO) -> str:
    return b"".join(iter(lambda: data.read(1).strip(b"\0"), b"")).decode(errors="replace")


def _text(strings: bytes, start: int) -> str:
    return strings[start : strings.index(0, start)].decode(errors="replace")
