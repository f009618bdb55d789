"""Holders through references that only a library knows, with a small library of autograd.

Its arrays are NumPy's. The search does not enter its graphs, as it cannot enter PyTorch's.
"""

import gc
import weakref

import numpy as np
import pytest
from support.shells import fresh_shell, run, run_failing

import cudaviz
from cudaviz import _recording
from cudaviz.frontends.ipython.holder_table import HolderTable
from cudaviz.inspection.libraries import LIBRARIES
from cudaviz.inspection.library import Keeper, Library, Link, References
from cudaviz.inspection.release import release
from cudaviz.trace.holders import grouped

pytestmark = pytest.mark.slow

SIZE = 2**20 + 64


class Node:
    def __init__(self, *kept):
        self.kept = kept


class Result:
    def __init__(self, *kept):
        self.node = Node(*(each.node if type(each) is Result else each for each in kept))

    def detach_(self):
        self.node = None

    def detach(self):
        return Result()


class View(Result):
    pass


class Optimizer:
    def __init__(self, *parameters, state=None):
        self.parameters, self.state = list(parameters), {0: {"mean": state}}


class Autograd(Library):
    name = title = "autograd"

    def references(self, scan):
        found = References()
        for result in scan.of_type(Result):
            found.kept += [(result, result.node)] * bool(result.node)
            found.muted.append(vars(result))
        for node in scan.of_type(Node):
            found.kept += [(node, each) for each in node.kept]
            found.muted += [vars(node), node.kept]
        for each in scan.of_type(Optimizer):
            found.muted += [each.parameters, each.state]
            found.links += [
                Link(each, p, ".parameters[0]", is_detour=True) for p in each.parameters
            ]
            found.links += [
                Link(each, state, ".state[0]", "{parent}.state.clear()", seals=True)
                for state in each.state.values()
            ]
        return found

    def graph_keeper(self, value):
        if isinstance(value, Result):
            return Keeper(".item()", ".detach()", None if type(value) is View else ".detach_()")
        return None


@pytest.fixture
def shell():
    made = []

    def make():
        array = np.ones(SIZE, np.uint8)
        made.append(weakref.ref(array))
        return array

    gc.collect()
    gc.disable()
    LIBRARIES.append(Autograd())
    with fresh_shell() as shell:
        shell.push(dict(make=make, Result=Result, View=View, Optimizer=Optimizer))
        shell.live = lambda: sum(ref() is not None for ref in made)
        yield shell
    LIBRARIES.pop()
    gc.enable()


def holders():
    frame = cudaviz.holders()
    return frame[frame["bytes"] == SIZE]


RECURRENT = (
    "losses = [Result(make())]\nfor _ in range(19): losses.append(Result(losses[-1], make()))"
)
CASES = {
    "losses = [Result(Result(make()), make())]": [("graph", "losses[0]")] * 2,
    "pair = (View(make()),); same = pair[0]": [("graph", "same")],
    "loss = Result([{'packed': make()}])": [("graph", "loss")],
    "weight = make(); loss = Result(weight)": [("variable", "weight")],
    "weight = make(); losses = [Result(weight) for _ in range(9)]": [("variable", "weight")],
    "w = make(); by_name = {str(n): View(w) for n in range(9)}": [("variable", "w")],
    "ring = [Result(make())]; ring.append(ring); del ring": [("cycle", "<list>[0]")],
    "junk = [make()]; junk.append(junk); loss = Result(junk[0]); del junk": [("graph", "loss")],
    RECURRENT: [("graph", f"losses[{n}]") for n in range(20)],
    "net = [[[make()]]]; adam = Optimizer(net[0][0][0])": [("variable", "net[0][0][0]")],
    "adam = Optimizer(make())": [("variable", "adam.parameters[0]")],
    "adam = Optimizer(state=make())": [("variable", 'adam.state[0]["mean"]')],
}


@pytest.mark.parametrize("cell", CASES)
def test_each_block_is_named_and_its_fix_frees_it(shell, cell):
    run(shell, cell)
    rows = holders()
    assert sorted(zip(rows["kind"], rows["path"], strict=True)) == sorted(CASES[cell])
    # The first step of a recurrent model is kept by every loss.
    first = rows.sort_values("path", key=lambda paths: paths != "losses[0]").iloc[0]
    run(shell, first["fix"])
    assert shell.live() == 0, first["fix"]


def test_tables_show_the_sum_and_one_fix(shell):
    run(shell, "losses = [Result(make(), make()) for _ in range(13)]")
    rows = holders()
    assert set(rows["detail"][rows["path"] == "losses[0]"]) == {
        "`losses[0]` holds 2 MiB of activations through its graph; use `.item()`."
    }
    text = repr(HolderTable(rows))
    assert text.splitlines()[1] == "losses: 13 items, 26 MiB."
    assert text.count("Fix: ") == 1
    stored = _recording.with_live_objects(cudaviz.demo()._tables).stored("holders").to_pylist()
    (row,) = [row for row in grouped(stored) if row["kind"] == "graph"]
    assert (row["path"], row["bytes"], row["blocks"]) == ("losses: 13 items", 26 * SIZE, 26)
    run(shell, row["fix"])
    assert shell.live() == 0


def test_a_variables_graph_comes_before_an_old_output(shell):
    run(shell, "saved = make(); loss = Result(saved)", "saved", "del saved")
    assert list(holders()["path"]) == ["loss"]


def test_the_graphs_of_a_failed_call_go_with_release(shell):
    run(shell, "def validate():\n    losses = [Result(make())]\n    raise MemoryError")
    run_failing(shell, "validate()")
    (row,) = holders().itertuples()
    assert row.kind == "graph" and row.path.endswith('.f_locals["losses"][0]')
    assert row.detail.startswith("`losses[0]` holds 1 MiB")
    assert "1 MiB from the autograd graphs" in release(shell)
    assert shell.live() == 0
