"""How labextension/lab/evaluate.ts calls a function: as an expression, whose repr it is sent."""

import json
from collections.abc import Callable


class Call:
    """Runs when it is shown. Until then the expression has a frame, recorded as the user's code."""

    def __init__(self, function: Callable[..., str | None], values_json: str) -> None:
        self._function, self._values = function, json.loads(values_json)

    def __repr__(self) -> str:
        try:
            outcome = {"answer": self._function(*self._values)}
        except Exception as error:
            outcome = {"error": str(error) or type(error).__name__}
        return json.dumps(outcome)
