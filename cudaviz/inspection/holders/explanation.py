"""One block's row: the kind of holder, its path, and the code that frees the block."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from cudaviz._util.heap_scan import is_a, of_class
from cudaviz._util.units import format_bytes, format_count
from cudaviz.inspection.census import Block
from cudaviz.inspection.holders.fixes import COLLECT, as_code, statements
from cudaviz.inspection.holders.graph import Graph
from cudaviz.inspection.holders.keepers import Keepers
from cudaviz.inspection.holders.paths import (
    MOST_REFERENCES,
    Holding,
    Paths,
    Place,
    plainness,
    preference,
)
from cudaviz.inspection.holders.steps import steps_from
from cudaviz.inspection.library import Library
from cudaviz.trace.holders import GRAPH, short_name

# Views are to blame when together they show no more than this part of their block.
_SMALL_VIEW = 0.5
_MOST_OTHER_PATHS = 4
_MOST_WAYS = 64
_MOST_STRAY_STEPS = 4


class Explanation(NamedTuple):
    kind: str
    path: str | None
    fix: str | None
    detail: str | None
    # False for what only a library or native code holds.
    is_users: bool = True
    # The array whose autograd graph keeps the block.
    keeper: int | None = None


UNEXPLAINED = Explanation(
    "unknown",
    None,
    "# Close whatever library or graph was given this array, or restart Python.",
    "No Python object leads to it: native code holds it.",
    is_users=False,
)


def unexplained(library: Library | None) -> Explanation:
    if library is None or library.unseen is None:
        return UNEXPLAINED
    return UNEXPLAINED._replace(detail=library.unseen[0], fix=library.unseen[1])


def explain_all(blocks: list[Block], graph: Graph, paths: Paths) -> list[Explanation]:
    keepers = Keepers(graph, paths)
    found = [_explain(block, graph, paths, keepers) for block in blocks]
    sizes = Counter[int | None]()
    for block, why in zip(blocks, found, strict=True):
        sizes[why.keeper] += block.bytes
    summed = {
        why: _with_sum(why, sizes[why.keeper], keepers) for why in set(found) if why.kind == GRAPH
    }
    return [summed.get(why, why) for why in found]


def _with_sum(why: Explanation, size: int, keepers: Keepers) -> Explanation:
    assert why.keeper is not None and why.path is not None
    name, fix = short_name(why.path), why.fix
    sentence = f"`{name}` holds {format_bytes(size)} of activations through its graph"
    if instead := keepers.instead(why.keeper):
        sentence += f"; use `{instead}`"
        fix = f"{fix}\n# From now on, keep its {instead} instead."
    return why._replace(fix=fix, detail=f"{sentence}. {why.detail or ''}".rstrip())


def _explain_kept(block: Block, keeping: list[int], paths: Paths, keepers: Keepers) -> Explanation:
    best, *others = map(paths.place, keeping)
    shared = _listed("Also kept by the graph of", [place.path for place in others])
    detail = " ".join(filter(None, [*_remarks(best, []), shared])) or None
    fix = as_code(
        keepers.statements(block.nodes) + [COLLECT] * keepers.awaits_collection(block.nodes)
    )
    # What the failed call of a library had made so far is no graph that the user kept.
    kind = "traceback" if best.in_traceback and best.inside else GRAPH
    return Explanation(kind, best.path, fix, detail, not best.scope.library, keeping[0])


def _explain(block: Block, graph: Graph, paths: Paths, keepers: Keepers) -> Explanation:
    keeping = keepers.of(block.nodes)
    if not any(map(paths.is_reached, block.nodes)):
        if keeping:
            return _explain_kept(block, keeping, paths, keepers)
        if (garbage := keepers.garbage_of(block.nodes)) is not None:
            edge = (graph.parents(garbage).item(0), garbage)
            return _as_cycle(paths.holding_above([garbage]), edge, graph)
    edges, holding = _references_to(block, graph, paths)
    reached = [(parent, node) for parent, node in edges if paths.is_reached(parent)]
    if not reached:
        if not edges or any(map(graph.is_held_unseen, holding.strays | _in_use(block, graph))):
            return unexplained(block.library)
        return _as_cycle(holding, edges[0], graph)

    held = {node for _, node in reached}
    views = {node: each for node in held if (each := block.nodes[node]) and each.is_view}
    shown = {node: views[node].bytes if node in views else None for node in held}
    small = {
        n for n, size in shown.items() if size is not None and size <= block.bytes * _SMALL_VIEW
    }
    exposed = sum(size or 0 for size in shown.values())
    only_views = small == held and exposed <= block.bytes * _SMALL_VIEW

    # The search found the best way to each array. Other ways only serve to be listed.
    ways = [(paths.place(node), node) for node in held] if len(reached) > _MOST_WAYS else []
    ways += [
        (place, node)
        for parent, node in reached[:_MOST_WAYS]
        for place in paths.places_through(parent, node)
    ]
    ways.sort(key=lambda way: (*preference(way[0]), way[1] in small, *plainness(way[0])))
    best = ways[0][0]
    # A tensor whose graph saves it is that block's holder either way.
    keeping = [node for node in keeping if node not in held]
    is_kept = bool(keeping) and preference(paths.place(keeping[0])) < preference(best)
    kind = best.scope.kind
    if kind == "variable":
        kind = "traceback" if best.in_traceback else "view" if only_views else kind

    # A path that ended early names a container, whose `copy` is absent or may keep the view.
    copies = {
        place.path: call
        for place, node in ways
        if only_views and not place.inside and (call := views[node].copy)
    }
    lines = keepers.statements(block.nodes, but=() if copies else held)
    fix = as_code([*lines, *statements(holding, copies)])
    if is_kept:
        return _explain_kept(block, keeping, paths, keepers)._replace(fix=fix)
    remarks = [
        f"Kept by {format_count(len(held), 'view')} of {format_bytes(exposed)} in all."
        if only_views
        else None,
        *_remarks(best, [place for place, _ in ways]),
        _listed("Also kept by the graph of", [paths.place(node).path for node in keeping]),
    ]
    detail = " ".join(filter(None, remarks)) or None
    return Explanation(kind, best.path, fix, detail, not best.scope.library)


def _references_to(
    block: Block, graph: Graph, paths: Paths
) -> tuple[list[tuple[int, int]], Holding]:
    """The edges into the block from outside, and all that must let go of it."""
    parents = {node: graph.parents(node) for node in sorted(block.nodes)}
    is_crowded = sum(map(len, parents.values())) > MOST_REFERENCES
    if is_crowded:
        # The best way to each array has to stand for all.
        parents = {
            node: paths.came_from(node) if paths.is_reached(node) else each[:1]
            for node, each in parents.items()
        }
    edges = [
        (parent, node)
        for node, each in parents.items()
        for parent in each.tolist()
        if parent not in block.nodes
    ]
    if is_crowded:
        return edges, paths.holding_above(block.nodes)
    named, above = paths.split(edges)
    return edges, Holding(tuple(named)) | paths.holding_above(above)


def _in_use(block: Block, graph: Graph) -> set[int]:
    """Without such objects as a tensor's storage, which last only as long as the arrays do."""
    return {node for node, shown in block.nodes.items() if shown or len(graph.parents(node))}


def _as_cycle(holding: Holding, edge: tuple[int, int], graph: Graph) -> Explanation:
    types = {of_class(type(graph.objects[node]), "__name__") for node in holding.strays}
    detail = f"Unreachable objects that refer to each other: {', '.join(sorted(types)[:6])}."
    return Explanation("cycle", _stray_path(*edge, graph), COLLECT, detail)


def _stray_path(parent: int, child: int, graph: Graph) -> str:
    """Such as `<Node>.cache["a"]`. Nothing can name garbage, so it starts at a type."""
    way, passed = "", set()
    for _ in range(_MOST_STRAY_STEPS):
        owner = graph.objects[parent]
        passed.add(parent)
        steps = (step for _, step in steps_from(owner, {id(graph.objects[child])}))
        way = next((step.suffix or "" for step in steps if not step.opening), "") + way
        above = [node for node in graph.parents(parent)[:8].tolist() if node not in passed]
        if not is_a(owner, list, tuple, dict) or not above:
            break
        parent, child = above[0], parent
    return f"<{of_class(type(owner), '__name__')}>{way}"


def _remarks(best: Place, places: Iterable[Place]) -> list[str | None]:
    others = dict.fromkeys(
        place.path
        for place in places
        if place.path != best.path
        and not (place.inside and best.path.startswith(f"{place.path}."))
        and not (place.scope.release and "get_ipython()" in place.path)
    )
    return [
        best.scope.remark,
        f"Inside that {best.inside}." if best.inside and best.scope.kind != "fft_plan" else None,
        best.function and f"A finished call of {best.function} still has it.",
        _listed("Also held by", list(others)),
    ]


def _listed(opening: str, paths: list[str]) -> str | None:
    more = " and more" * (len(paths) > _MOST_OTHER_PATHS)
    return f"{opening} {', '.join(paths[:_MOST_OTHER_PATHS])}{more}." if paths else None
