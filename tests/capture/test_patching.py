"""Two modes may redirect one call, and end in either order."""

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
