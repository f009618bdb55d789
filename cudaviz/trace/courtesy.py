"""Lets work on a live batch pause for the user's thread. capture/native/courtesy.h says why."""

from collections.abc import Callable

# Call it between short steps. The recorder puts its own function here.
yield_gil: Callable[[], None] = lambda: None  # noqa: E731
