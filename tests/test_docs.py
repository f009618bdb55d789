"""The manual's examples run, and its links lead somewhere. docs/development.md has the rules."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from support.paths import CHECKOUT, PYTORCH
from support.processes import command, python

import cudaviz
from cudaviz.trace.schema import FRAMES

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run\b.*\n+)?^```(\w*)\n((?s:.*?))^```$", re.MULTILINE)
USES_CUPY = re.compile(r"\b(import cupy|from cupy|cupyx?\.|cp\.)")
SHELLS = ("sh", "bash", "shell", "console")
SAMPLE_SCRIPT = "import numpy\nkept = numpy.ones(1 << 20)\n"
NOTEBOOK = """
import json, sys
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in ["import cudaviz, numpy as np; trace = cudaviz.demo()", *json.load(sys.stdin)]:
    if not shell.run_cell(cell, store_history=True).success:
        sys.exit(f"This example failed:\\n{cell}")
"""


def examples(page):
    """The page's Python cells, and its cudaviz commands."""
    cells, commands = [], []
    for is_left_out, language, code in BLOCK.findall(page.read_text()):
        if is_left_out or USES_CUPY.search(code):
            continue
        if language in ("python", "ipython"):
            cells.append(code)
        elif language in SHELLS:
            lines = re.findall(r"^(?:\$ )?cudaviz (.*)", code, re.MULTILINE)
            commands += [shlex.split(line, comments=True) for line in lines]
    return cells, commands


def write_samples(text):
    """A file for each name in `text` that an example may read."""
    for name in set(re.findall(r"[\w*.-]+\.(?:cudaviz|pickle|json\.gz|json|py)\b(?![.(])", text)):
        if name.endswith(".cudaviz"):
            cudaviz.demo().save(name)
        elif name.endswith(".py"):
            Path(name).write_text(SAMPLE_SCRIPT)
        else:
            shutil.copy(PYTORCH / ("leak.pickle" if "pickle" in name else "profile.json.gz"), name)


@pytest.mark.parametrize("page", [p for p in PAGES if any(examples(p))], ids=lambda p: p.stem)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells, commands = examples(page)
    write_samples(" ".join([*cells, *(word for words in commands for word in words)]))
    if cells:
        notebook = python("-c", NOTEBOOK, input=json.dumps(cells), env={"IPYTHONDIR": "ipython"})
        assert notebook.returncode == 0, notebook.stdout + notebook.stderr
    for words in commands:
        done = command(*words)
        # A sample need not keep an example's budgets.
        missed_a_budget = words[0] == "summary" and done.returncode == 1 and not done.stderr
        assert done.returncode == 0 or missed_a_budget, done


def headings(page):
    titles = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!\w+:)([^) ]+)\)", BLOCK.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in headings(target), link


def test_the_pages_that_the_code_names_exist():
    code = "".join(file.read_text() for file in CHECKOUT.glob("cudaviz/**/*.py"))
    named = set(re.findall(r"docs/[\w-]+\.md", code))
    assert named
    assert not {name for name in named if not (CHECKOUT / name).exists()}


def test_every_column_and_summary_key_is_described():
    manual = "".join((CHECKOUT / f"docs/{name}.md").read_text() for name in ("frames", "checks"))
    trace = cudaviz.demo()
    frames = [name for name in FRAMES if hasattr(trace, name)]
    names = {*frames, *trace.summary(), *(c for name in frames for c in FRAMES[name].columns)}
    assert {name for name in names if f"`{name}`" not in manual} == set()


def test_the_readme_leads_to_every_page():
    readme, *pages = PAGES
    assert [page.name for page in pages if f"(docs/{page.name})" not in readme.read_text()] == []


def test_the_api_page_has_every_public_name():
    page = (CHECKOUT / "docs/api.md").read_text()
    methods = [name for name, value in vars(cudaviz.Trace).items() if callable(value)]
    names = [name for name in (*cudaviz.__all__, *methods) if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"`{name}[`(]", page)] == []


def test_every_finding_in_the_table_has_an_example_and_a_fix():
    page = (CHECKOUT / "docs/findings.md").read_text()
    table, *sections = re.split(r"^### ", page, flags=re.MULTILINE)
    texts = {each.partition("\n")[0].lower().replace(" ", "-"): each for each in sections}
    rows = re.findall(r"\| \[`(\w+)`\]\(#([\w-]+)\) \|", table)
    assert rows
    for kind, anchor in rows:
        assert kind in texts[anchor] and "```" in texts[anchor] and "Fix" in texts[anchor], kind
