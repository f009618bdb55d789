"""Terminal tables show users' text as it is, whatever the terminal."""

import pytest

from cudaviz.views.text.layout import grid, table

AS_TYPED = ["x[bold]y[/bold]", "a[/]", "b[:smile:]", r"c\[i]", "'text' 0x1f https://a.b", "{0} %s"]


@pytest.fixture(params=[{}, {"FORCE_COLOR": "1"}, {"TERM": "dumb", "FORCE_COLOR": "1"}])
def narrow(request, monkeypatch):
    for name, value in {"COLUMNS": "20", **request.param}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("text", AS_TYPED)
def test_text_is_never_markup(text, narrow):
    assert table([(text, text)], "<<") == f"  {text}  {text}"


def test_columns_align_by_their_width_on_the_screen(narrow):
    rows = [("", "1", "a"), ("大小", "200", ""), ("size", "30", "\x1b[2J")]
    assert table(rows, "<><", 0).split("\n") == ["        1  a", "大小  200", r"size   30  \x1b[2J"]


def test_nothing_is_cut_off(narrow):
    first, last = "name " * 40 + "x", "k" * 500
    lines = table([(first, last)], "<<").split("\n")
    assert lines[0].startswith(f"  {first}  k")
    assert "".join(line[len(first) + 4 :] for line in lines) == last


def test_code_in_a_grid_keeps_its_lines_and_their_indent(narrow):
    long = "    del " + "name." * 100
    assert grid([("1", f"if x:\n{long}")], "><") == f"1  if x:\n   {long}"
