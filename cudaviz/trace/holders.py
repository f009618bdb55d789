"""The rows of `holders()` as tables show them, with the sums of graphs and of containers."""

import re
from collections.abc import Iterable, Sequence

from cudaviz._util.units import format_count
from cudaviz.trace.columns import Row

GRAPH = "graph"
# A container with more items than this gets a sum.
_MOST_ITEMS = 3
_ITEM = re.compile(r"(\[[^\[\]]*\])")
_INDEX = re.compile(r"\[\d+\]")
# A traceback's path is long, and its last variable says the most.
_LOCAL = re.compile(r'^.*\.tb_frame\.f_locals\["(\w+)"\]')
_SHARED_COLUMNS = (("file", "line"), ("pool",), ("device",), ("shape", "dtype"), ("workspace",))


def short_name(path: str) -> str:
    return _LOCAL.sub(r"\1", path)


def family_of(path: str) -> str:
    """What the paths of one container's items have in common."""
    return _ITEM.sub("[*]", path)


def as_loop(paths: Sequence[str], call: str) -> str | None:
    """A statement that makes the call on each path of a family, if only one index differs."""
    columns = list(zip(*map(_ITEM.split, paths), strict=True))
    varying = [column for column in columns if len(set(column)) > 1]
    if len(varying) != 1 or not all(map(_INDEX.fullmatch, varying[0])):
        return None
    indices = sorted(int(index[1:-1]) for index in varying[0])
    is_range = indices == list(range(indices[0], indices[-1] + 1))
    over = f"range({indices[0]}, {indices[-1] + 1})" if is_range else str(indices)
    path = "".join("[_i]" if column is varying[0] else column[0] for column in columns)
    return f"[{path}{call} for _i in {over}];"


def grouped(rows: Iterable[Row]) -> list[Row]:
    """Largest first, with one row for an autograd graph, or for a container of many.

    Each row gains `blocks`. A sum keeps the `detail` of its largest item.
    """
    rows = list(rows)
    found = [dict(row, blocks=1) for row in rows if row.get("kind") != GRAPH]
    for items in _families(row for row in rows if row.get("kind") == GRAPH):
        found += [_container(items)] if len(items) > _MOST_ITEMS else items
    return sorted(found, key=lambda row: -(row.get("bytes") or 0))


def containers(rows: Iterable[Row]) -> list[Row]:
    """The sum of each container of many arrays, with their graphs, largest first."""
    families = _families(row for row in rows if row.get("kind") in ("variable", "view", GRAPH))
    found = [_container(items) for items in families if len(items) > _MOST_ITEMS]
    return sorted(found, key=lambda row: -row["bytes"])


def _families(rows: Iterable[Row]) -> list[list[Row]]:
    """The sum for each path, by family and device."""
    families: dict[object, dict[str, list[Row]]] = {}
    for row in rows:
        path = row.get("path") or ""
        family = families.setdefault((row.get("device"), family_of(path)), {})
        family.setdefault(path, []).append(row)
    return [[*map(_sum, family.values())] for family in families.values()]


def _sum(rows: list[Row]) -> Row:
    total = dict(max(rows, key=lambda row: row.get("bytes") or 0))
    total["blocks"] = sum(row.get("blocks", 1) for row in rows)
    if len(rows) > 1:
        total |= dict(bytes=sum(row.get("bytes") or 0 for row in rows), addr=None)
        for columns in _SHARED_COLUMNS:
            if any(row.get(name) != total.get(name) for row in rows for name in columns):
                total |= dict.fromkeys(columns)
    return total


def _container(items: list[Row]) -> Row:
    items.sort(key=lambda item: (len(item["path"]), item["path"]))
    total = _sum(items)
    columns = zip(*(_ITEM.split(item["path"]) for item in items), strict=True)
    path = "".join(each[0] if len(set(each)) == 1 else "[*]" for each in columns)
    name = re.sub(r"(\[\*\])+$", "", path)
    return total | dict(path=f"{name}: {format_count(len(items), 'item')}", fix=_fix_of_all(items))


def _fix_of_all(items: list[Row]) -> str | None:
    fixes = [item.get("fix") or "" for item in items]
    if len(set(fixes)) == 1:
        return items[0].get("fix")
    rests = {fix.removeprefix(item["path"]) for item, fix in zip(items, fixes, strict=True)}
    call, semicolon, remarks = next(iter(rests)).partition(";")
    if len(rests) == 1 and semicolon and (loop := as_loop([each["path"] for each in items], call)):
        return loop + remarks
    return f"{fixes[0]}\n# The other items have their own, in holders()."
