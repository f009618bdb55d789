"""Which launch failed: assertions, faults, checks and the launch registry."""
