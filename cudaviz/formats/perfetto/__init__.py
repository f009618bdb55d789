"""Chrome trace JSON for Perfetto. Each row travels as an event's `args`, so it reads back whole."""
