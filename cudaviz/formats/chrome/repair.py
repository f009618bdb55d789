"""Mending the invalid JSON that PyTorch's profiler writes. Valid JSON stays as it is.

Kineto pastes names into its output without escaping them, and prints numbers that JSON lacks.
The repairs go by JSON's grammar, never by layout, which differs between its writers.
"""

import json
import re

_ESCAPE = (
    r"\\(?:[\"\\/bfnrt]|u(?![dD][89a-fA-F])[0-9a-fA-F]{4}"
    r"|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})"
)
_STRING = rf'"(?:[^"\\\x00-\x1f]++|{_ESCAPE})*+"'
# What follows the quote that really ends a string.
_AFTER_MEMBER = rf"\s*+(?:,\s*+(?:{_STRING}\s*+:|\}})|\}}\s*+(?:[,\]}}]|\Z))"
_AFTER_ITEM = r'\s*+(?:,\s*+(?:["\[{]|-?\d|true|false|null)|\]\s*+[,\]}])'

_VALID_RUN = re.compile(
    rf"""(?:
        [^":,NnIi-]++
        | :\s*+(?:{_STRING}(?={_AFTER_MEMBER})|(?=[^",}}]))
        | ,(?!\s*+[\]}}])
        | {_STRING}(?=\s*+[:,\]])
        | null | -(?=\d)
    )*+""",
    re.VERBOSE,
)
_NOT_A_NUMBER = re.compile(r"-?(?:N/A|nan(?:\(\w*\))?|inf(?:inity)?|None)", re.IGNORECASE)
_KEY = re.compile(r'"([^"]*+)"(?=\s*+:)')
_VALUE_START = re.compile(r':\s*+"')
_MEMBER_END, _ITEM_END = (re.compile(f'"(?={after})') for after in (_AFTER_MEMBER, _AFTER_ITEM))
_WELL_ESCAPED = re.compile(rf"(?:[^\\]++|{_ESCAPE})*+")
_ESCAPE_OR_UNSAFE = re.compile(r'(\\.)|["\x00-\x1f]', re.DOTALL)
# Damage, not a name: a string that swallowed the next event's fields, or a hole in the file.
_SWALLOWED = re.compile(r'"(?:ph|ts|dur|pid|tid|cat)"\s*:|\x00{4}')
_LONGEST_NAME = 1 << 20


def repair(raw: bytes) -> tuple[bytes, int]:
    """A stretch of JSON that starts outside any string, mended, and how many places needed it.

    What cannot be mended is left for the decoder to refuse.
    """
    text = raw.decode(errors="replace")
    repairs = int(text.encode() != raw)
    pieces, at = [], 0
    while match := _VALID_RUN.match(text, at):
        pieces.append(match[0])
        at = match.end()
        if (mended := _mend(text, at)) is None:
            break
        pieces.append(mended[0])
        at, repairs = mended[1], repairs + 1
    return "".join((*pieces, text[at:])).encode(), repairs


def _mend(text: str, at: int) -> tuple[str, int] | None:
    """What replaces the flaw at `at`, and where the flaw ends."""
    if value := _VALUE_START.match(text, at):
        string = _mend_string(text, value.end(), _MEMBER_END)
        return string and (":" + string[0], string[1])
    if key := _KEY.match(text, at):
        return _quoted(key[1]), key.end()
    if text.startswith('"', at):
        return _mend_string(text, at + 1, _ITEM_END)
    if number := _NOT_A_NUMBER.match(text, at):
        return "null", number.end()
    if text.startswith(":", at) and at + 1 < len(text):
        return ":null", at + 1
    return ("", at + 1) if text.startswith(",", at) else None


def _mend_string(text: str, start: int, closing_quote: re.Pattern[str]) -> tuple[str, int] | None:
    ends = []
    for quote in closing_quote.finditer(text, start, start + _LONGEST_NAME):
        content = text[start : quote.start()]
        if _SWALLOWED.search(content):
            break
        ends.append(quote.start())
        # A name that is itself JSON seems to end early, with its brackets still open.
        if '"' not in content or not _has_open_bracket(content):
            ends = [quote.start()]
            break
    return (_quoted(text[start : ends[0]]), ends[0] + 1) if ends else None


def _has_open_bracket(content: str) -> bool:
    return content.count("{") > content.count("}") or content.count("[") > content.count("]")


def _quoted(content: str) -> str:
    if not _WELL_ESCAPED.fullmatch(content):
        # One backslash that is no escape shows that none is: this is a Windows path.
        return json.dumps(content)
    return '"' + _ESCAPE_OR_UNSAFE.sub(lambda m: m[1] or json.dumps(m[0])[1:-1], content) + '"'
