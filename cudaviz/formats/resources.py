"""What a foreign file does not list, but its events imply."""

from typing import Any

import numpy as np

from cudaviz.trace.columns import ints, known
from cudaviz.trace.tables import Tables


def resources(tables: Tables, column: str, *owners: str) -> list[dict[str, Any]]:
    """A row for each id in `column`, with each of `owners` on which all its events agree."""
    seen: dict[int, dict[str, set[int]]] = {}
    for rows in tables.filled.values():
        if column not in rows.column_names:
            continue
        for id in rows[column].unique().drop_null().to_pylist():
            seen.setdefault(id, {owner: set() for owner in owners})
        for owner in set(owners).intersection(rows.column_names):
            both = known(rows, column) & known(rows, owner)
            ids, values = ints(rows, column)[both], ints(rows, owner)[both]
            for value in np.unique(values).tolist():
                for id in np.unique(ids[values == value]).tolist():
                    seen[id][owner].add(value)
    return [
        dict(id=id, process=0, **{key: min(ids) for key, ids in found.items() if len(ids) == 1})
        for id, found in sorted(seen.items())
    ]
