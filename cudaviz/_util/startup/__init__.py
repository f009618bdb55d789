"""The folder that a recording puts on its children's PYTHONPATH. Keep other names out of it."""
