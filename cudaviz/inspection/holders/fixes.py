"""The statements that let go of a block."""

from collections.abc import Iterable, Mapping

from cudaviz.inspection.holders.paths import Holding, Place, plainness

COLLECT = "import gc; gc.collect();"


def statements(holding: Holding, replacements: Mapping[str, str]) -> list[str]:
    """`replacements` has, by path, the call whose result can stand in for what is there.

    Deeper statements go first, as the others may remove the way to them.
    """
    own = sorted((p for p in holding.places if not p.scope.release), key=lambda p: -p.depth)
    lines = [_statement(place, replacements) for place in own if place.drop]
    lines += [place.scope.release for place in holding.places if place.scope.release]
    if holding.strays or (own and holding.has_cycle):
        lines.append(COLLECT)
    if beyond := [place for place in own if not place.drop]:
        nearest = min(beyond, key=lambda place: (place.rank, *plainness(place)))
        holder = nearest.scope.library or "Python"
        lines.append(f"# {holder} holds it through {nearest.path}, and only it can let go.")
    return list(dict.fromkeys(lines))


def as_code(lines: Iterable[str]) -> str:
    """Variables go last but for the collector, as they may be the way to what others name."""
    unique = dict.fromkeys(lines)
    return "\n".join(sorted(unique, key=lambda line: (_is_last(line), _drops_a_variable(line))))


def _is_last(line: str) -> bool:
    return line == COLLECT or line.startswith("#")


def _drops_a_variable(line: str) -> bool:
    return line.startswith("del ") and line.removeprefix("del ").isidentifier()


def _statement(place: Place, replacements: Mapping[str, str]) -> str:
    assert place.drop is not None
    is_assignable = place.drop in (f"del {place.path}", f"{place.path} = None")
    if is_assignable and place.path in replacements:
        return f"{place.path} = {place.path}{replacements[place.path]}"
    return place.drop
