"""Where the tests' files are."""

from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
DATA = CHECKOUT / "tests" / "data"
PYTORCH = DATA / "pytorch"

# Every .cudaviz file in the repository.
ALL_RECORDINGS = sorted(
    path
    for folder in (DATA, CHECKOUT / "notebooks" / "recordings", CHECKOUT / "cudaviz" / "data")
    for path in folder.rglob("*.cudaviz")
)
