"""Turn recordings that tests/gpu kept into fixtures in this folder.

    KEEP_TRACES=kept pytest tests/gpu
    python tests/data/gpu/scrub.py kept/time_boolean_mask.cudaviz ...

Folders and host names go, and so does any source text from outside tests/gpu and its cells.
"""

import re
import sys
from pathlib import Path

import cudaviz
from cudaviz.formats.container import save
from cudaviz.trace.scrub import without_folders

for path in map(Path, sys.argv[1:]):
    tables = cudaviz.load(path)._tables.tables
    sources = tables.stored("sources").to_pylist()
    sources = [row for row in sources if re.search("tests/gpu/|<ipython-input-", row["file"])]
    save(without_folders(tables.replace(sources=sources)), Path(__file__).with_name(path.name))
