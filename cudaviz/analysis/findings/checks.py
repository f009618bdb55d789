"""bad_argument, out_of_bounds and stream_race: what the opt-in checks caught while recording."""

from collections.abc import Iterator
from typing import Any

from cudaviz.analysis.finding import Finding
from cudaviz.trace.gpus import owner_of
from cudaviz.trace.stacks import place
from cudaviz.trace.tables import Tables


def find(tables: Tables) -> Iterator[Finding]:
    if not tables.stored("checks").num_rows:
        return
    rows = tables.arrow("checks").to_pylist()
    sites = _sites(tables)

    def name(stack_id: int | None) -> str:
        return place(tables, *sites.get(stack_id, (None, None)))

    causes: dict[object, list[dict[str, Any]]] = {}
    for row in rows:
        here = (row["file"], row["line"])
        if row["kind"] == "stream_race":
            # In a loop each of the two lines comes second in turn.
            where: object = frozenset((here, sites.get(row["related_stack_id"])))
        else:
            where = (here, row["kernel"], row["argument"])
        causes.setdefault(
            (row["kind"], row["cause"], row["severity"], row["device"], where), []
        ).append(row)

    for repeats in causes.values():
        worst = max(repeats, key=lambda row: row["bytes"] or 0)
        times = [row["time_ns"] for row in repeats if row["time_ns"] is not None]
        message = worst["message"] or ""
        if worst["kind"] == "stream_race":
            earlier, later = name(worst["related_stack_id"]), name(worst["stack_id"])
            message += f" The first to be queued is at {earlier}, the second at {later}."
        if worst["allocation_stack_id"] in sites:
            message += f" The array was allocated at {name(worst['allocation_stack_id'])}."
        elif worst["kind"] != "bad_argument":
            message += " Where the array was allocated was not recorded."
        yield Finding(
            kind=worst["kind"],
            severity=worst["severity"],
            file=worst["file"],
            line=worst["line"],
            bytes=worst["bytes"],
            occurrences=sum(row["occurrences"] or 1 for row in repeats),
            message=message,
            fix=worst["fix"],
            start_ns=min(times, default=None),
            end_ns=max(times, default=None),
            stack_id=worst["stack_id"],
            owners=tuple(set(map(owner_of, repeats))),
            # Files hold this fact in no other way.
            actionable=not (worst["fix"] or "").startswith("Nothing"),
        )


def _sites(tables: Tables) -> dict[int | None, tuple[str, int]]:
    """The user's innermost file and line, for each stack that a check names and that has one."""
    checks, stacks = tables["checks"], tables["stacks"].set_index("id")
    named = checks[["stack_id", "related_stack_id", "allocation_stack_id"]].melt()["value"]
    site_ids = stacks["site"].reindex(named.dropna().unique()).dropna()
    places = stacks.loc[site_ids, ["file", "line"]].itertuples(index=False, name=None)
    return dict(zip(site_ids.index, places, strict=True))
