"""Where time went: GPU work, host waits and what they cost each line."""
