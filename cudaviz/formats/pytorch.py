"""What PyTorch's two kinds of file share: frames from any machine, and unlisted resources."""

import re
import sys
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cudaviz.trace.columns import conform, ints, known, with_columns
from cudaviz.trace.stacks import StackBuilder, looks_like_user_file
from cudaviz.trace.tables import Tables

BUILT_IN = "<built-in>"

_OTHER_LIBRARY_PATH = re.compile(
    r"^(site|dist)-packages/|(python|conda|envs).*/[Ll]ib/(?P<module>\w+)", re.IGNORECASE
)
# The profiler cuts the entries of sys.path off its paths, so only the name tells a package.
_PACKAGES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "torchrec", "functorch", "triton", "numpy", "cupy"),
    *("transformers", "accelerate", "diffusers", "peft", "deepspeed", "apex", "timm", "einops"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "flash_attn", "xformers", "vllm"),
    *("IPython", "ipykernel", "ipykernel_launcher", "traitlets", "tornado", "zmq", "tqdm"),
    *("pandas", "scipy", "PIL", "hydra", "click", "pytest", "_pytest", "pluggy"),
}


def is_user_file(file: str, *, shortened: bool) -> bool:
    """`shortened` if the writer cut the folders of sys.path off."""
    path = file.replace("\\", "/")
    if not looks_like_user_file(path):
        return False
    if match := _OTHER_LIBRARY_PATH.search(path):
        return match["module"] is not None and match["module"] not in sys.stdlib_module_names
    return not shortened or path.partition("/")[0].removesuffix(".py") not in _PACKAGES


def stack_builder(*, shortened: bool) -> StackBuilder:
    return StackBuilder(cache(lambda file: is_user_file(file, shortened=shortened)))


def stacks_frame(builder: StackBuilder) -> pa.Table:
    """PyTorch writes 0 or -1 for a line that it does not know."""
    stacks = conform("stacks", builder.rows)
    lines = stacks["line"]
    return with_columns(stacks, line=pc.if_else(pc.greater(lines, 0), lines, None))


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
