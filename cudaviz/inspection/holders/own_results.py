"""The arrays inside what cudaviz itself has returned, such as an earlier table of holders."""

from itertools import islice

import pandas as pd

from cudaviz._util.heap_scan import attributes_of, is_a, of_class
from cudaviz.inspection.census import Block
from cudaviz.inspection.holders.graph import Graph
from cudaviz.inspection.holders.paths import Paths

# In the `attrs` of a frame of holders, and so of all that pandas derives from it.
UNFOLLOWED_BYTES = "unfollowed_bytes"
_DEEPEST = 24


def is_in_own_result(block: Block, graph: Graph, paths: Paths, is_old_output: bool) -> bool:
    """Our other frames bear no mark, so any frame that is only an old output counts as one."""

    def is_ours(value: object) -> bool:
        if is_a(value, pd.DataFrame, pd.Series):
            return is_old_output or UNFOLLOWED_BYTES in attributes_of(value).get("_attrs", ())
        module = of_class(type(value), "__dict__").get("__module__")
        return type(module) is str and module.partition(".")[0] == "cudaviz"

    # Of one block's arrays, the user may hold another.
    reached = [node for node in block.nodes if paths.is_reached(node)]
    return bool(reached) and all(
        any(is_ours(graph.objects[above]) for above in islice(paths.way_up(node), _DEEPEST))
        for node in reached
    )
