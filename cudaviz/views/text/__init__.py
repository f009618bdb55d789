"""Traces and comparisons for a terminal."""
