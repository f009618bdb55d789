"""Ways to hold an array, for NumPy and CuPy alike. `make()` allocates one block of SIZE bytes."""

from support.shells import run

import cudaviz

SIZE = 1_234_944
PRELUDE = """
import collections, dataclasses, functools, threading, types
class Box:
    def __init__(self, w=None): self.w = w
    def go(self): pass
"""
# The path that must be reported, and the cell that leads to it.
VARIABLES = {
    "plain": "plain = make()",
    "first": "first = second = make()",
    'model.cache["a"][3]': "model = Box(); model.cache = {'a': [0, 1, 2, make()]}",
    "opened.w": "opened = Box(); vars(opened)['w'] = make()",
    "reshaped": "reshaped = make().reshape(2, -1)",
    "base": "base = make(); head = base[:2]",
    "rows[0]": "rows = list(make().reshape(64, -1))",
    "nest[1][1]": "nest = (1, (2, make()))",
    'by_pair[(1, "a")]': "by_pair = {(1, 'a'): make()}",
    "quoted['a\"{b}\\n']": "quoted = {'a\"{b}\\n': make()}",
    "list(by_box.values())[1]": "by_box = {0: 0, Box(): make()}",
    "list(members)[0].w": "members = {Box(make())}",
    "queue[1]": "queue = collections.deque([0, make()])",
    'ordered["k"]': "ordered = collections.OrderedDict(k=make())",
    "point[1]": "point = collections.namedtuple('P', 'a b')(1, make())",
    "space.w": "space = types.SimpleNamespace(w=make())",
    "slim.w": "class Slim:\n __slots__ = ('w', 'unset')\nslim = Slim(); slim.w = make()",
    "ice.w": "@dataclasses.dataclass(frozen=True)\nclass Ice:\n w: object\nice = Ice(make())",
    "Shared.table": "class Shared:\n table = make()",
    "closed.__closure__[0].cell_contents": "closed = (lambda w: lambda: w)(make())",
    "default.__defaults__[0]": "def default(w=make()): pass",
    "go.__self__.w": "go = Box(make()).go",
    "bound.args[0]": "bound = functools.partial(print, make())",
    "recent": "@functools.lru_cache(4)\ndef recent(n): return make()\nrecent(1);",
    "memo": "@functools.cache\ndef memo(n): return make()\nmemo(1);",
    'it.gi_frame.f_locals["w"]': "def steps():\n w = make()\n yield\nit = steps(); next(it)",
    "local": "local = threading.local(); local.w = make()",
    "ring.w": "ring = Box(make()); ring.me = ring",
    "knot": "knot = threading.local(); knot.me = knot; knot.w = make()",
    "tied": "tied = make(); users = [Box(tied) for i in range(99)]",
    "chain" + "[0]" * 119: "chain = make()\nfor i in range(3000): chain = [chain]",
    "crowd[0].w": "crowd = dict(enumerate(map(Box, [make()] * 60_000)))",
    "repeats[0]": "repeats = [make()] * 30",
    "rope" + "[0]" * 119: "rope = make()\nfor i in range(30_000): rope = [rope]",
    "_": "_ = make()",
    "kept": "kept = make(); junk = [kept]; junk.append(junk); del junk",
}
HOST_VARIABLES = {
    "grid[1, 0]": "import numpy; grid = numpy.empty((2, 2), object); grid[1, 0] = make()",
    "table": "import pandas; table = pandas.DataFrame({'a': make()}, copy=False)",
    "buffer": "buffer = memoryview(make())",
}


def check_variables(shell, cases, live_blocks):
    """Each case is reported by its path, and its fix frees its block and no other."""
    run(shell, "\n".join([*cases.values(), "pass"]))
    frame = cudaviz.holders()
    frame = frame[frame["bytes"] == SIZE]
    assert sorted(frame["path"]) == sorted(cases), set(frame["path"]) ^ set(cases)
    assert set(frame["kind"]) == {"variable"}
    for row in frame.itertuples():
        assert shell.ev(f"({row.path}) is not None")
        before = live_blocks()
        run(shell, row.fix)
        assert live_blocks() == before - 1, (row.path, row.fix)
