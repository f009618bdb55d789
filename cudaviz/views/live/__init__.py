"""The viewer in a notebook, following a recording or a replay."""
