"""Pure functions from a trace's tables to frames."""
