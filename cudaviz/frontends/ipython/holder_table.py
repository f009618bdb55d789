"""`holders()` as `%cudaviz holders` shows it. pandas would cut the paths and the fixes short."""

from pathlib import PurePath
from typing import Any

import pandas as pd

from cudaviz._util.units import format_bytes, format_count
from cudaviz.capture.core import cells
from cudaviz.inspection.holders import UNFOLLOWED
from cudaviz.trace.arrays import contents
from cudaviz.trace.unfollowed import WHOSE
from cudaviz.views.text.layout import grid, paragraph, printable_path

_MOST_ROWS = 15


class HolderTable(pd.DataFrame):
    """The same frame. Whatever is derived from it is a plain one again."""

    def __init__(self, holders: pd.DataFrame) -> None:
        super().__init__(holders)  # type: ignore[call-arg]
        self.attrs = holders.attrs

    def __repr__(self) -> str:
        arrays = self[self["kind"] != UNFOLLOWED]
        lines = ["No array that cudaviz follows is live."]
        if len(arrays):
            shown = arrays[:_MOST_ROWS].itertuples()
            lines = [f"{_amount(arrays)}.", grid([*map(_entry, shown)], "><")]
        if len(rest := arrays.iloc[_MOST_ROWS:]):
            lines.append(f"And {_amount(rest)} more, which cudaviz.holders() lists.")
        others: list[Any] = list(self[self["kind"] == UNFOLLOWED].itertuples())
        for row in others:
            lines.append(
                paragraph(
                    f"{format_bytes(row.bytes)} on GPU {row.device} is not listed. {row.detail}"
                )
            )
        if not others and not len(arrays) and (size := self.attrs.get("unfollowed_bytes")):
            lines.append(f"{format_bytes(size)} of GPU memory belongs to {WHOSE}.")
        return "\n".join(lines)

    def _repr_html_(self) -> None:
        return None


def _amount(rows: pd.DataFrame) -> str:
    return f"{format_bytes(rows['bytes'].sum())} in {format_count(len(rows), 'block')}"


def _entry(row: Any) -> tuple[str, str]:
    about = row.kind
    if pd.notna(row.file):
        about += f", from {cells.label(row.file) or PurePath(row.file).name} line {row.line}"
    path = "?" if pd.isna(row.path) else row.path
    notes = [] if pd.isna(row.detail) else row.detail.split("\n")
    fix = ("Fix: " + row.fix.replace("\n", "\n     ")).split("\n")
    lines = [f"{path}  ({about})  {contents(row) or ''}".rstrip(), *notes, *fix]
    return f"{format_bytes(row.bytes):>9}", "\n".join(map(printable_path, lines))
