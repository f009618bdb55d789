"""Which arrays each kernel was given, and which of them it was the first to be given."""

import math
import re
from collections import Counter

import numpy as np
import pandas as pd

from cudaviz._util.units import format_bytes, format_count
from cudaviz.analysis.memory.uses import Uses
from cudaviz.analysis.time.lookups import pick
from cudaviz.analysis.time.work import Work
from cudaviz.trace.arrays import SMALLEST_OPERAND, WORKSPACE, contents, lengths_in, rows_of_ids
from cudaviz.trace.columns import Ints, ints, is_label, label_codes
from cudaviz.trace.stacks import place

_MOST_KINDS = 3


def kernel_operands(uses: Uses, work: Work) -> pd.DataFrame:
    """A row for each array of each timed kernel, in the order of the launches.

    `item` is the kernel's in `work`, `block` the array's among the lifetimes, and `row` that of
    `operands`. `is_new` marks an array that had no use before, and so is the kernel's result.
    """
    lifetimes, operands = uses.lifetimes, uses.operands
    generations = work.join(ints(lifetimes.tables.stored("launches"), "generation", -1), -1)
    items = rows_of_ids(generations, ints(operands, "generation", -1))
    rows = np.flatnonzero(is_label(operands, "kind", "launch") & (items >= 0) & (uses.block >= 0))
    blocks = uses.block[rows]
    sources = lifetimes.columns.source[blocks]
    shapes, texts = label_codes(lifetimes.rows, "shape")
    dtypes, names = label_codes(lifetimes.rows, "dtype")
    counts = np.array([*(min(math.prod(lengths_in(text)), 2**62) for text in texts), 0])
    widths = np.array([*map(_item_bytes, names), 0])
    # A small block may have had uses that are not recorded.
    is_first = pick(items, uses.first[blocks]) == items[rows]
    is_first &= lifetimes.columns.bytes[blocks] >= SMALLEST_OPERAND
    frame = pd.DataFrame(
        dict(
            item=items[rows],
            block=blocks,
            row=rows,
            offset=ints(operands, "offset")[rows],
            bytes=lifetimes.columns.bytes[blocks],
            elements=counts[shapes[sources]],
            item_bytes=widths[dtypes[sources]],
            dtype=pd.Categorical.from_codes(dtypes[sources], pd.Index(names)),
            is_new=is_first & (lifetimes.columns.allocated[blocks] >= 0),
        )
    )
    return frame[frame["elements"] > 0].reset_index(drop=True)


def _item_bytes(dtype: str) -> int:
    bits = re.search(r"\d+", dtype)
    return max(int(bits[0]) // 8, 1) if bits else 1


def connected(count: int, ones: Ints, others: Ints) -> Ints:
    """For each of `count` nodes, the lowest one that these edges join it to."""
    lowest = np.arange(count)
    while (lowest[ones] != lowest[others]).any():
        roots = lowest[ones], lowest[others]
        np.minimum.at(lowest, np.maximum(*roots), np.minimum(*roots))
        while ((further := lowest[lowest]) != lowest).any():
            lowest = further
    return lowest


def array_in_words(uses: Uses, position: int, origin: bool = True) -> str:
    """As "(512, 64) float32 from train.py line 3"."""
    block = uses.lifetimes.frame(np.array([position])).iloc[0]
    words = f"{block['shape']} {block['dtype']}"
    if origin and pd.notna(block["file"]):
        words += f" from {place(uses.lifetimes.tables, block['file'], block['line'])}"
    return words


def listed_blocks(blocks: pd.DataFrame) -> str:
    """As "2 arrays of (512, 64) float32, 1 workspace of 8 MiB", the most bytes first."""
    large = blocks[blocks["bytes"] >= blocks["bytes"].max() / 100]
    kinds = Counter((row.bytes, contents(row)) for row in large.itertuples())
    said = []
    for (size, kind), count in sorted(kinds.items(), key=lambda each: -each[0][0] * each[1]):
        noun = {None: "block", WORKSPACE: WORKSPACE}.get(kind, "array")
        of = kind if noun == "array" else format_bytes(size)
        said.append(f"{format_count(count, noun)} of {of}")
    return ", ".join(said[:_MOST_KINDS]) + " and others" * (len(said) > _MOST_KINDS)
