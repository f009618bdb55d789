"""The live objects and the machine, which need no recording."""
