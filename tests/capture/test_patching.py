"""Two modes may redirect one call, and end in either order."""

import json
import pickle

import pytest

from cudaviz.capture.core.patching import redirect_attribute


@pytest.mark.parametrize("first", ["checks", "nans"])
def test_handlers_lie_around_each_other_and_leave_nothing(first):
    def plain(text, end=""):
        return text + end

    def marking(name):
        return lambda proceed, *call: f"{name}({proceed(*call)})"

    module = type("Module", (), {"call": plain})
    undo = {name: redirect_attribute(module, "call", marking(name)) for name in ("checks", "nans")}
    assert module.call("x", end="y") == "nans(checks(xy))"
    assert module.call(text="x") == "x"
    undo.pop(first)()
    ((other, last),) = undo.items()
    assert module.call("x") == f"{other}(x)"
    last()
    assert module.call is plain


def test_a_wrapper_can_be_pickled_and_does_nothing_once_it_is_undone():
    undo = redirect_attribute(json, "JSONDecodeError", lambda *_: "handled")
    kept = json.JSONDecodeError
    try:
        assert kept("", "", 0) == "handled" and pickle.loads(pickle.dumps(kept)) is kept
    finally:
        undo()
    assert isinstance(kept("", "", 0), ValueError)
