"""`python -m cudaviz`, the same as the `cudaviz` command."""

import sys

from cudaviz.frontends.cli import main

if __name__ == "__main__":
    sys.exit(main())
