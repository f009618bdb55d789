"""`holders()` as `%cudaviz holders` shows it. pandas would cut the paths and the fixes short."""

from types import SimpleNamespace
from typing import Any

import pandas as pd

from cudaviz._util.units import format_bytes, format_count
from cudaviz.capture.core import cells
from cudaviz.inspection.holders import UNFOLLOWED
from cudaviz.inspection.holders.own_results import UNFOLLOWED_BYTES
from cudaviz.trace.arrays import contents
from cudaviz.trace.columns import Row, conform
from cudaviz.trace.holders import containers, grouped
from cudaviz.trace.stacks import file_name
from cudaviz.trace.unfollowed import WHOSE
from cudaviz.views.text.layout import grid, paragraph, printable_path

_MOST_ROWS = 15
_NOTABLE_SHARE = 0.1


class HolderTable(pd.DataFrame):
    """The same frame. Whatever is derived from it is a plain one again."""

    def __init__(self, holders: pd.DataFrame) -> None:
        super().__init__(holders)  # type: ignore[call-arg]
        self.attrs = holders.attrs

    def __repr__(self) -> str:
        arrays = self[self["kind"] != UNFOLLOWED]
        lines = ["No array that cudaviz follows is live."]
        if len(arrays):
            blocks = conform("holders", arrays).to_pylist()
            rows, least = grouped(blocks), arrays["bytes"].sum() * _NOTABLE_SHARE
            sums = [each for each in containers(blocks) if each["bytes"] >= least]
            shown, rest = rows[:_MOST_ROWS], rows[_MOST_ROWS:]
            lines = [f"{_amount(rows)}."]
            lines += [
                f"{printable_path(each['path'])}, {format_bytes(each['bytes'])}." for each in sums
            ]
            files = {row["file"] for row in rows if row["file"]}
            lines.append(grid([_entry(row, files) for row in shown], "><"))
            if rest:
                lines.append(f"And {_amount(rest)} more, which cudaviz.holders() lists.")
        others: list[Any] = list(self[self["kind"] == UNFOLLOWED].itertuples())
        for row in others:
            lines.append(
                paragraph(
                    f"{format_bytes(row.bytes)} on GPU {row.device} is not listed. {row.detail}"
                )
            )
        if not others and not len(arrays) and (size := self.attrs.get(UNFOLLOWED_BYTES)):
            lines.append(f"{format_bytes(size)} of GPU memory belongs to {WHOSE}.")
        return "\n".join(lines)

    def _repr_html_(self) -> None:
        return None


def _amount(rows: list[Row]) -> str:
    size, blocks = (sum(row[column] for row in rows) for column in ("bytes", "blocks"))
    return f"{format_bytes(size)} in {format_count(blocks, 'block')}"


def _entry(columns: Row, files: set[str]) -> tuple[str, str]:
    row = SimpleNamespace(**columns | dict(shape=tuple(columns["shape"] or ())))
    about = row.kind + f", {format_count(row.blocks, 'block')}" * (row.blocks > 1)
    if row.file is not None:
        about += f", from {cells.label(row.file) or file_name(row.file, files)} line {row.line}"
    notes = [] if row.detail is None else row.detail.split("\n")
    fix = ("Fix: " + row.fix.replace("\n", "\n     ")).split("\n")
    lines = [f"{row.path or '?'}  ({about})  {contents(row) or ''}".rstrip(), *notes, *fix]
    return f"{format_bytes(row.bytes):>9}", "\n".join(map(printable_path, lines))
