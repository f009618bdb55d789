"""`holders()` as `%cudaviz holders` shows it. pandas would cut the paths and the fixes short."""

from pathlib import PurePath
from typing import Any

import pandas as pd

from cudaviz._util.units import format_bytes, format_count
from cudaviz.capture.core import cells
from cudaviz.views.text.layout import grid, printable_path

_MOST_ROWS = 15


class HolderTable(pd.DataFrame):
    """The same frame. Whatever is derived from it is a plain one again."""

    def __repr__(self) -> str:
        if self.empty:
            return "No array is live."
        lines = [f"{_amount(self)}.", grid([*map(_entry, self[:_MOST_ROWS].itertuples())], "><")]
        if len(rest := self.iloc[_MOST_ROWS:]):
            lines.append(f"And {_amount(rest)} more, which cudaviz.holders() lists.")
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
    lines = [f"{path}  ({about})", *notes, *fix]
    return f"{format_bytes(row.bytes):>9}", "\n".join(map(printable_path, lines))
