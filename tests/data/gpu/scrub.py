"""Turn recordings that tests/gpu kept into fixtures in this folder.

    KEEP_TRACES=kept pytest tests/gpu
    python tests/data/gpu/scrub.py kept/time_boolean_mask.cudaviz ...

Folders and host names go, and so does any source text from outside tests/gpu and its cells. So do
the whole texts of files, which would be most of each fixture.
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
    texts = [row for row in tables.stored("texts").to_pylist() if "<ipython-input-" in row["file"]]
    tables = tables.replace(sources=sources, texts=texts)
    save(without_folders(tables), Path(__file__).with_name(path.name))
